package plugin_test

import (
	"encoding/json"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("An attachment", func(backend lab.Backend) {
	var node *lab.Node
	network := Pods(backend, Exempting)
	BeforeEach(func() { node = NewNode(backend) })

	flowsFrom := func(address string) string { return Must(node.Run("conntrack", "--dump", "--orig-src", address)) }

	It("has every address translated, and DEL of one interface spares the others", func() {
		twoSubnets := lab.NewNetwork("pods", lab.PTP(SubnetV4, "10.244.2.0/24", SubnetV6), backend.Plugin(Exempting))
		withoutRoutes := func(network lab.Network) lab.Network {
			network.Plugins[0]["ipam"].(lab.Config)["routes"] = nil
			return network
		}
		sameAgain := withoutRoutes(lab.NewNetwork("pods", lab.Bridge("cni0", "10.244.3.0/24"), backend.Plugin(Exempting)))
		other := withoutRoutes(OtherPods(backend, `{"snat": [{"to": "192.0.2.9"}]}`))

		eth0 := Must(node.RunContainer("web", twoSubnets))
		eth1, eth2 := eth0.Interface("eth1"), eth0.Interface("eth2")
		Expect(eth1.Add(sameAgain)).To(Succeed())
		Expect(eth2.Add(other)).To(Succeed())
		seenFrom := func(source string) (string, error) { return eth0.SeenAs(lab.Flow{To: ElsewhereV4, From: source}) }
		for _, source := range []string{PodV4, "10.244.2.2", "10.244.3.2"} {
			Expect(seenFrom(source)).To(Equal(lab.NodeV4), source)
		}
		Expect(seenFrom("10.245.1.2")).To(Equal("192.0.2.9"))

		Expect(node.Plugin(eth1.Call("DEL", sameAgain)).Err()).To(Succeed())
		Expect(seenFrom("10.244.3.2")).To(Equal("10.244.3.2"))
		Expect(seenFrom("10.244.2.2")).To(Equal(lab.NodeV4))
		Expect(node.Plugin(eth0.Call("DEL", twoSubnets)).Err()).To(Succeed())
		Expect(seenFrom("10.244.2.2")).To(Equal("10.244.2.2"))
		Expect(seenFrom("10.245.1.2")).To(Equal("192.0.2.9"))
		Expect(eth2.Del(other)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("owns the addresses on its sandbox interface or on none, and passes prevResult through", func() {
		web, bystander := StartWithout(node, "web", network), StartWithout(node, "bystander", network)
		prevResult := `{"cniVersion": "1.1.0",
			"interfaces": [{"name": "cni0"}, {"name": "eth0", "sandbox": "` + web.NetNS + `", "mtu": 1400},
				{"name": "lo", "sandbox": "` + web.NetNS + `"}, {"name": "eth1", "sandbox": "` + web.NetNS + `"}],
			"ips": [{"address": "10.244.1.1/24", "interface": 0}, {"address": "10.244.1.2/24", "interface": 1, "gateway": "10.244.1.1"},
				{"address": "fd00:244:1::2/64"}, {"address": "127.0.0.1/8", "interface": 2}, {"address": "::1/128"},
				{"address": "10.244.1.3/24", "interface": 3}],
			"routes": [{"dst": "0.0.0.0/0", "priority": 7}], "dns": {"nameservers": ["10.96.0.10"]}}`
		call := web.Call("ADD", network)
		call.Input["prevResult"] = json.RawMessage(prevResult)
		result := node.Plugin(call)
		Expect(result.Err()).To(Succeed())
		Expect(result.Stdout).To(MatchJSON(prevResult))

		ExpectExempting(web)
		ExpectUntranslated(bystander)
		Expect(node.SeenAs(lab.Flow{To: ElsewhereV4, From: GatewayV4})).To(Equal(GatewayV4))
		Expect(node.Rules()).NotTo(MatchRegexp(`127\.0\.0\.1| ::1\b`))
	})

	It("is the same after 20 repeated ADDs", func() {
		web := Must(node.RunContainer("web", network))
		first := Must(node.Leftovers())
		for range 20 {
			Expect(node.Plugin(web.Call("ADD", network)).Err()).To(Succeed())
		}
		Expect(node.Leftovers()).To(HaveLen(len(first)))
		ExpectExempting(web)
	})

	It("is replaced by an ADD with other addresses and settings", func() {
		web := Must(node.RunContainer("web", network))
		retry := StartWithout(node, "retry", network)
		retry.ID = "web"
		Expect(node.Plugin(retry.Call("ADD", Pods(backend, `{"snat": [{"to": "192.0.2.9"}]}`))).Err()).To(Succeed())

		ExpectSources(retry, map[string]string{ExemptV4: "192.0.2.9", ExemptV6: lab.NodeV6})
		ExpectUntranslated(web)
		Expect(node.Rules()).NotTo(ContainSubstring("10.240.0.0"))
		Expect(node.Plugin(retry.Call("DEL", network)).Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("is removed by a DEL that has only its names, however often and whatever the settings", func() {
		bare := lab.Call{Verb: "DEL", ContainerID: "web", IfName: "eth0", Input: lab.Config{}.With(
			`{"cniVersion": "0.3.1", "name": "pods", "type": "ip-masq", "nonMasqueradeCIDRs": ["not a range"], "backend": 7}`)}
		Expect(node.Plugin(bare)).To(And(HaveField("Code", 0), HaveField("Stdout", "")), "before any ADD")
		web := Must(node.RunContainer("web", network))
		for range 4 {
			Expect(node.Plugin(bare)).To(And(HaveField("Code", 0), HaveField("Stdout", "")))
		}
		ExpectUntranslated(web)
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("takes its conntrack entries with it, and no others", func() {
		web, db := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
		for _, c := range []*lab.Container{web, db} {
			ExpectSources(c, map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
		}
		Expect(web.Listen(lab.Port)).To(Succeed())
		Expect(node.Outside.SeenAs(lab.Flow{Protocol: lab.UDP, To: PodV4})).To(Equal(lab.OutsideV4))
		Expect(flowsFrom(PodV4)).To(ContainSubstring("udp"))
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Run("conntrack", "--dump", "--reply-src", PodV4)).To(BeEmpty())
		Expect(flowsFrom(PodV4) + flowsFrom(PodV6)).To(BeEmpty())
		Expect(flowsFrom(db.V4())).To(ContainSubstring("udp"))
		Expect(flowsFrom(db.V6())).To(ContainSubstring("udp"))
	})

	It("keeps its rules and flows through a late DEL of its address's former owner", func() {
		old := Must(node.RunContainer("old", Pods(backend, `{"snat": [{"to": "192.0.2.9"}]}`)))
		heir := AddressTakeover(node, old, "heir", network)
		ExpectSources(heir, map[string]string{ElsewhereV4: lab.NodeV4})

		Expect(node.Plugin(old.Call("DEL", network)).Err()).To(Succeed())
		Expect(flowsFrom(PodV4)).To(ContainSubstring("udp"))
		ExpectExempting(heir)
		Expect(heir.Check(network)).To(Succeed())
		Expect(heir.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("does not inherit the flows of its address's former owner", func() {
		flow := lab.Flow{Protocol: lab.UDP, To: ExemptV4, From: PodV4 + ":40000"}
		old := Must(node.RunContainer("old", Pods(backend, `{}`)))
		Expect(old.SeenAs(flow)).To(Equal(lab.NodeV4))
		Expect(AddressTakeover(node, old, "heir", network).SeenAs(flow)).To(Equal(PodV4))
	})

	It("is refused an address that a container of another network holds, until that one is dead", func() {
		web := Must(node.RunContainer("web", network))
		clashing := lab.NewNetwork("other", lab.PTP("10.245.1.0/24"), backend.Plugin(`{}`))
		call := StartWithout(node, "clash", clashing).Call("ADD", clashing)
		call.Input = call.Input.With(`{"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.244.1.2/24"}]}}`)
		Expect(node.Plugin(call)).To(FailWith(0, PodV4, "web", "pods"))

		undo := call
		undo.Verb = "DEL"
		Expect(node.Plugin(undo).Err()).To(Succeed())
		ExpectExempting(web)

		Expect(web.Kill()).To(Succeed())
		Expect(node.Plugin(call).Err()).To(Succeed())
	})

	It("lives under dataDir", func() {
		moved := Pods(backend, lab.Config{"dataDir": "/var/lib/cni/moved"}.With(Exempting).JSON())
		web := Must(node.RunContainer("web", moved))
		ExpectExempting(web)
		Expect(node.Glob("/var/lib/cni/moved/attachments/*.json")).To(HaveLen(1))
		Expect(node.Glob(lab.DataDir)).To(BeEmpty())
		Expect(web.Del(moved)).To(Succeed())
		Expect(node.Glob("/var/lib/cni/moved/a*/*")).To(BeEmpty())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
