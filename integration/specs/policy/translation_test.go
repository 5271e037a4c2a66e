package policy_test

import (
	"encoding/binary"
	"net"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("Translation", func(backend lab.Backend) {
	start := func(settings string) *lab.Container {
		GinkgoHelper()
		return Must(NewNode(backend).RunContainer("web", Pods(backend, settings)))
	}

	It("snat takes the first entry that matches destination, protocol and port", func() {
		web := start(`{"nonMasqueradeCIDRs": ["10.240.0.0/16"], "snat": [
			{"to": "192.0.2.9", "protocol": "tcp", "ports": [22, "8000-8100"]},
			{"to": "192.0.2.10", "destinations": ["10.128.0.0/16", "10.240.0.0/12"]},
			{"to": "2001:db8:1::9", "protocol": "udp"}]}`)
		for flow, source := range map[lab.Flow]string{
			{To: "203.0.113.9:22"}:                    "192.0.2.9",
			{To: "203.0.113.9:22", Protocol: lab.UDP}: lab.NodeV4,
			{To: "203.0.113.9:7999"}:                  lab.NodeV4,
			{To: "203.0.113.9:8000"}:                  "192.0.2.9",
			{To: "203.0.113.9:8100"}:                  "192.0.2.9",
			{To: "203.0.113.9:8101"}:                  lab.NodeV4,
			{To: "10.128.0.9:22"}:                     "192.0.2.9",
			{To: "10.128.0.9:80"}:                     "192.0.2.10", // a floating address: the node does not hold it
			{To: "10.241.0.9:80", Protocol: lab.UDP}:  "192.0.2.10",
			{To: "10.240.0.9:22"}:                     PodV4,
			{To: "[2001:db8:113::9]:22"}:              lab.NodeV6,
			{To: ElsewhereV6, Protocol: lab.UDP}:      "2001:db8:1::9",
		} {
			Expect(web.SeenAs(flow)).To(Equal(source), "%+v", flow)
		}
	})

	It("toPorts binds masquerade and snat, weighted by size, and spares exempt flows", func() {
		web := start(`{"toPorts": "2000-2999,5000-8999", "nonMasqueradeCIDRs": ["10.240.0.0/16"],
			"snat": [{"to": "192.0.2.9", "destinations": ["10.128.0.0/16"]}]}`)
		for to, source := range map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6, "10.128.0.9": "192.0.2.9"} {
			inSmallRange := 0
			for i := range 400 {
				answer := Must(web.Probe(lab.Flow{To: to, Protocol: []string{lab.TCP, lab.UDP}[i%2]}))
				Expect(answer.Source.Addr().String()).To(Equal(source))
				Expect(answer.Source.Port()).To(Or(BeNumerically("~", 2499.5, 500), BeNumerically("~", 6999.5, 2000)))
				if answer.Source.Port() < 3000 {
					inSmallRange++
				}
			}
			// A fifth is 80, with a standard deviation of 8. An even split is 200.
			Expect(inSmallRange).To(BeNumerically("~", 80, 50), to)
		}
		Expect(KeepsSourcePorts(web, ExemptV4, 40000)).To(BeTrue())
	})

	It("toPorts still masquerades a protocol that has no ports", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend, `{"toPorts": "2000-2999"}`)))
		const experimental = "ip4:253"
		Expect(FirstRawPacket(web, node.Outside, experimental, ElsewhereV4)).To(Equal(RawPacket{From: lab.NodeV4, To: ElsewhereV4}))
	})

	It("snat and toPorts apply to SCTP", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend, `{"toPorts": "2000-2999", "snat": [{"to": "192.0.2.9", "protocol": "sctp", "ports": [80]}]}`)))
		// A packet made by hand needs no SCTP in the kernel, nor with this a checksum.
		Expect(node.Sysctl("netfilter/nf_conntrack_checksum", "0")).To(Succeed())
		out, in := RawSockets("ip4:132", web.Host, node.Outside)
		for port, source := range map[byte]string{80: "192.0.2.9", 81: lab.NodeV4} {
			header := []byte{0, 7, 0, port, 0, 0, 0, 0, 0, 0, 0, 0}
			initChunk := []byte{1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1}
			Must(out.WriteToIP(append(header, initChunk...), &net.IPAddr{IP: net.ParseIP(ElsewhereV4)}))
			packet := make([]byte, 128)
			_, from, err := in.ReadFromIP(packet)
			Expect(err).NotTo(HaveOccurred())
			Expect(from.String()).To(Equal(source))
			Expect(binary.BigEndian.Uint16(packet)).To(BeNumerically("~", 2499.5, 500))
		}
	})

	DescribeTable("randomFully", func(settings string, keepsPorts bool) {
		web := start(settings)
		ExpectSources(web, map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
		Expect(KeepsSourcePorts(web, ElsewhereV4, 40000)).To(Equal(keepsPorts))
		Expect(KeepsSourcePorts(web, ElsewhereV6, 40000)).To(Equal(keepsPorts))
	},
		Entry("is on by default", NeedsRandomFully, `{}`, false),
		Entry("can be asked for", NeedsRandomFully, `{"randomFully": true}`, false),
		Entry("can be turned off", `{"randomFully": false}`, true),
	)

	DescribeTable("masqueradeInterfaces", func(settings string, sources map[string]string) {
		ExpectSources(start(settings), sources)
	},
		Entry("takes names", `{"masqueradeInterfaces": ["eth0", "ens"]}`,
			map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6, "172.31.0.9": PodV4, "2001:db8:ffff::9": PodV6}),
		Entry("takes patterns", `{"masqueradeInterfaces": ["ens*"]}`,
			map[string]string{ElsewhereV4: PodV4, ElsewhereV6: PodV6, "172.31.0.9": lab.SecondV4, "2001:db8:ffff::9": lab.SecondV6}),
		Entry("binds snat too", `{"masqueradeInterfaces": ["eth0"], "snat": [{"to": "192.0.2.9"}]}`,
			map[string]string{ElsewhereV4: "192.0.2.9", "172.31.0.9": PodV4}),
	)

	DescribeTable("a stray reset to a masqueraded destination, then one to an exempt range", func(settings string, v4, v6 RawPacket) {
		node := NewNode(backend)
		network := Pods(backend, lab.Config{}.With(settings).With(Exempting).JSON())
		// The firewall plugin accepts all that a container sends, from the top of FORWARD.
		network.Plugins = slices.Insert(network.Plugins, 1, lab.Config{"type": "firewall", "backend": "iptables"})
		web := Must(node.RunContainer("web", network))
		ExpectExempting(web)
		Expect(FirstRawPacket(web, node.Outside, "ip4:tcp", ElsewhereV4, ExemptV4)).To(Equal(v4))
		Expect(FirstRawPacket(web, node.Outside, "ip6:tcp", ElsewhereV6, ExemptV6)).To(Equal(v6))
		Expect(web.Check(network)).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("leaves untranslated with dropInvalid off", `{"dropInvalid": false}`, RawPacket{From: PodV4, To: ElsewhereV4}, RawPacket{From: PodV6, To: ElsewhereV6}),
		Entry("only the second leaves by default", `{}`, RawPacket{From: PodV4, To: ExemptV4}, RawPacket{From: PodV6, To: ExemptV6}),
	)
})
