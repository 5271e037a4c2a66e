package repair_test

import (
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("The sweep", func(backend lab.Backend) {
	var node *lab.Node
	network := Publishing(backend, "iptables", Exempting)
	older := network.Without("ip-masq")
	BeforeEach(func() { node = NewNode(backend) })

	It("gives port 443 to the live container, and changes no other rule", func() {
		Expect(node.Sh(`
			iptables -t nat -N DOCKER
			iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
			iptables -t nat -A DOCKER ! -i docker0 -p tcp --dport 8443 -j DNAT --to-destination 172.17.0.2:443
			iptables -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
			iptables -t nat -A POSTROUTING -j MASQUERADE`)).To(Succeed())
		Serve(node, "bystander", 80, network)
		dead := Serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		RemoveLeases(node, dead)
		live := Serve(node, "live", 443, older)

		othersRules := func() []string {
			saved := Must(node.Run("sh", "-c", "iptables-save -t nat; ip6tables-save -t nat"))
			saved = regexp.MustCompile(`(?m)^(#.*|.*CNI-IPM.*)\n| \[\d+:\d+\]`).ReplaceAllString(saved, "")
			return strings.Split(saved, "\n")
		}
		before := othersRules()
		want := slices.DeleteFunc(slices.Clone(before), regexp.MustCompile(TracesOf(dead)).MatchString)
		Expect(len(want)).To(BeNumerically("<", len(before)))

		add := live.Call("ADD", network)
		add.Input = add.Input.With(`{"runtimeConfig": {"portMappings": [
			{"hostPort": 443, "containerPort": 9000, "protocol": "tcp"}, {"hostPort": 443, "containerPort": 9000, "protocol": "udp"}]}}`)
		Expect(node.Plugin(add).Err()).To(Succeed())
		ExpectServes(node, "live", 443)
		Expect(othersRules()).To(Equal(want))
	})

	DescribeTable("frees a dead container's port and leaves no trace of it", func(onPath lab.Variant, rulesIn string) {
		Expect(node.UseIptables(onPath)).To(Succeed())
		network := Publishing(backend, rulesIn, Exempting)
		Serve(node, "bystander", 80, network)
		// Its lease stays, so the proof is our record of its link.
		dead := Serve(node, "dead", 443, network)
		client := lab.Flow{Protocol: lab.UDP, To: lab.NodeV4 + ":443", From: ElsewhereV4 + ":40000"}
		Expect(node.Outside.Probe(client)).To(HaveField("By", "dead"))
		Expect(dead.Kill()).To(Succeed())

		live := Must(node.NewContainer("live")).Publish(lab.TCP, 443).Publish(lab.UDP, 443)
		Expect(live.Add(network)).To(Succeed())
		Expect(live.Listen(lab.Port)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(dead)))
		ExpectServes(node, "live", 443)
		ExpectServes(node, "bystander", 80)
		Expect(node.Outside.Probe(client)).To(HaveField("By", "live"), "a flow that pointed at the dead one")
	},
		Entry("in iptables-legacy", NeedsRealIptables, lab.IptablesLegacy, "iptables"),
		Entry("in iptables-nft", NeedsRealIptables, lab.IptablesNFT, "iptables"),
		Entry("in nftables", NeedsRealIptables, lab.IptablesNFT, "nftables"),
	)

	It("frees a port from rules that were restored at boot", func() {
		dead := Serve(node, "dead", 443, network)
		restoreForeign := Must(node.SaveRules(lab.Backend{Iptables: backend.Iptables}))
		Expect(node.Reboot()).To(Succeed())
		Expect(restoreForeign()).To(Succeed())
		Serve(node, "live", 443, network)
		ExpectServes(node, "live", 443)
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(dead)))
	})

	It("removes the rules of a container whose address went to another", func() {
		dead := Serve(node, "dead", 443, older)
		heir := AddressTakeover(node, dead, "heir", network)
		Expect(node.Rules()).NotTo(MatchRegexp(BridgeChain("pods", "dead") + "|" + PortmapChain("pods", "dead")))
		ExpectExempting(heir)
	})

	It("on GC removes other plugins' rules of an ID that is in the list under no interface", func() {
		live, dead := Serve(node, "live", 80, older), Serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		Expect(node.Plugin(lab.GC(network, live.Interface("eth1"))).Err()).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(dead)))
		ExpectServes(node, "live", 80)
	})

	It("with sweep off removes only our own rules", func() {
		network := Publishing(backend, "iptables", `{"sweep": false}`)
		Expect(Serve(node, "dead", 443, network).Kill()).To(Succeed())
		Expect(SweepingADD(node, network).Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
		Expect(node.Rules()).To(And(ContainSubstring(BridgeChain("pods", "dead")), ContainSubstring(PortmapChain("pods", "dead"))))
	})

	It("is not repeated by an ADD that inherits nothing", func() {
		network := Pods(backend, Exempting)
		Expect(Must(node.RunContainer("dead", network)).Kill()).To(Succeed())
		Must(node.RunContainer("plain", network))
		Expect(node.Records()).To(HaveLen(2))
		SweepingADD(node, network)
		Expect(node.Rules()).NotTo(MatchRegexp(`10\.244\.1\.2\b`))
	})

	It("leaves the dead of another network to that network", func() {
		other := OtherPods(backend, `{}`)
		other.Plugins[0]["ipMasq"] = true
		Expect(Must(node.RunContainer("dead", other)).Kill()).To(Succeed())
		Expect(node.Plugin(lab.GC(network, SweepingADD(node, network))).Err()).To(Succeed())
		Expect(node.Rules()).To(ContainSubstring(BridgeChain("other", "dead")))
		Expect(node.Records()).To(HaveLen(2))
	})

	It("does not fail the ADD when it fails", NeedsRealIptables, func() {
		dead := Serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		RemoveLeases(node, dead)
		defer NewInterposer(node)("echo broken >&2; exit 1", "ip6tables-save", "ip6tables-legacy-save", "ip6tables-nft-save")()
		c := StartWithout(node, "web", Pods(backend, `{}`))
		c.Result.IPs = c.Result.IPs[:1]
		Expect(node.Plugin(WithHostPort(c.Call("ADD", network))).Err()).To(Succeed())
		ExpectExempting(c)
	})

	DescribeTable("keeps a container", func(start func() *lab.Container) {
		web := start()
		SweepingADD(node, network)
		Expect(node.Plugin(lab.Call{Verb: "GC", Input: network.Input("ip-masq")}).Err()).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		ExpectServes(node, "web", 443)
		ExpectSources(web, map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
	},
		Entry("that is older than the plugin", func() *lab.Container { return Serve(node, "web", 443, older) }),
		Entry("that is in mid-ADD and does not answer yet", func() *lab.Container {
			web := Serve(node, "web", 443, older)
			Expect(web.Sysctl("ipv4/conf/all/arp_ignore", "8")).To(Succeed())
			Expect(node.Sh("ip neigh flush dev cni0")).To(Succeed())
			Expect(node.Tool("gc").Err()).To(Succeed())
			Expect(web.Sysctl("ipv4/conf/all/arp_ignore", "0")).To(Succeed())
			return web
		}),
		Entry("whose netns path has vanished", func() *lab.Container {
			web := Serve(node, "web", 443, network)
			Expect(web.RemoveNetNSPath()).To(Succeed())
			DeferCleanup(func() { ExpectExempting(web) })
			return web
		}),
		Entry("that came back under its old ID after a reboot, and is in mid-ADD", func() *lab.Container {
			RemoveLeases(node, Serve(node, "web", 443, network))
			Expect(node.Reboot()).To(Succeed())
			return Serve(node, "web", 443, older)
		}),
		Entry("that came back under its old ID and address, and is in mid-ADD", func() *lab.Container {
			old := Serve(node, "web", 443, network)
			web := AddressTakeover(node, old, "web", older)
			Expect(web.Listen(lab.Port)).To(Succeed())
			return web
		}),
		Entry("whose lease was wiped", func() *lab.Container {
			web := Serve(node, "web", 443, network)
			RemoveLeases(node, web)
			DeferCleanup(func() { ExpectExempting(web) })
			return web
		}),
		Entry("that is older than the plugin and whose lease was wiped", func() *lab.Container {
			web := Serve(node, "web", 443, older)
			RemoveLeases(node, web)
			Expect(node.Sh("ip neigh flush dev cni0")).To(Succeed())
			return web
		}),
		Entry("behind ptp that is older than the plugin and whose lease was wiped", func() *lab.Container {
			web := Serve(node, "web", 443, lab.NewNetwork("pods", lab.PTP("10.244.2.0/24", "fd00:244:2::/64").With(`{"ipMasq": true}`), lab.Portmap()))
			RemoveLeases(node, web)
			return web
		}),
		Entry("whose link on the node was renamed", func() *lab.Container {
			web := Serve(node, "web", 443, network)
			link := web.Result.Interfaces[1].Name
			Expect(node.Sh("ip link set " + link + " down; ip link set " + link + " name renamed up")).To(Succeed())
			DeferCleanup(func() { ExpectExempting(web) })
			return web
		}),
		Entry("of another network, whose ID is dead in this one", func() *lab.Container {
			Expect(Must(node.RunContainer("web", network)).Kill()).To(Succeed())
			return Serve(node, "web", 443, lab.NewNetwork("other",
				OtherPods(backend, `{}`).Plugins[0].With(`{"ipMasq": true}`), lab.Portmap().With(`{"backend": "nftables"}`)))
		}),
	)
})

var _ = Describe("ip-masq gc", NeedsRealIptables, func() {
	DescribeTable("on a node where the plugin never ran removes what DEL with no netns leaked", func(onPath lab.Backend, rulesIn string) {
		node, network := NewNode(onPath), Publishing(onPath, rulesIn, `{}`).Without("ip-masq")
		Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", network.JSON())).To(Succeed())
		live := Serve(node, "live", 443, network)
		var leaked []*lab.Container
		for _, id := range []string{"leak1", "leak2", "leak3"} {
			c := Must(node.RunContainer(id, network))
			Expect(c.Kill()).To(Succeed())
			c.NetNS = ""
			Expect(c.Del(network)).To(Succeed())
			leaked = append(leaked, c)
		}
		before := Must(node.Rules())
		nameAll := And(ContainSubstring("leak1"), ContainSubstring("leak2"), ContainSubstring("leak3"), ContainSubstring("no namespace holds"))
		Expect(node.Tool("gc", "--dry-run")).To(And(HaveField("Code", 0), HaveField("Stdout", nameAll)))
		Expect(node.Rules()).To(Equal(before))

		Expect(node.Tool("gc")).To(And(HaveField("Code", 0), HaveField("Stdout", nameAll)))
		for _, c := range leaked {
			Expect(before).To(MatchRegexp(TracesOf(c)))
			Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(c)))
		}
		ExpectServes(node, "live", 443)
		Expect(live.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
	},
		Entry("in iptables-legacy", lab.Legacy, "iptables"),
		Entry("in iptables-nft", lab.NFT, "iptables"),
		Entry("in nftables", lab.Nftables, "nftables"),
	)

	It("removes nothing when it is run in another network namespace, where every link looks gone", func() {
		node, network := NewNode(lab.Nftables), Pods(lab.Nftables, Exempting)
		web := Must(node.RunContainer("web", network))
		for _, command := range []string{"gc", "sync"} {
			Expect(node.Exec(lab.Command{Args: []string{"unshare", "--net", node.Binary, command}}).Err()).To(MatchError(ContainSubstring("namespace")))
		}
		Expect(web.Check(network)).To(Succeed())
	})

	It("reports a suspect that it keeps, and removes it when the operator names it", func() {
		node, network := NewNode(lab.Nftables), Publishing(lab.Nftables, "iptables", Exempting)
		bystander := Serve(node, "bystander", 80, network)
		suspect := Serve(node, "suspect", 443, network.Without("ip-masq"))
		RemoveLeases(node, suspect)
		Expect(node.Tool("gc")).To(And(HaveField("Code", 0), HaveField("Stdout", MatchRegexp(`suspect.*a namespace holds`))))
		ExpectServes(node, "suspect", 443)

		Expect(node.Tool("gc", "--container", "suspect").Err()).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(suspect)))
		ExpectExempting(bystander)
		Expect(node.Tool("gc", "--container", "bystander").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
