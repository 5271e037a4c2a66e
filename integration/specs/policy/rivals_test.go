package policy_test

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("Beside other NAT rules", func(backend lab.Backend) {
	addFlannel := func(node *lab.Node, appendOrInsert string) {
		InBothFamilies(node, `
			$iptables -t nat -N FLANNEL-POSTRTG
			$iptables -t nat -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
			$iptables -t nat -A FLANNEL-POSTRTG -s $cluster -d $cluster -j RETURN
			$iptables -t nat -A FLANNEL-POSTRTG -s $cluster ! -d $multicast -j MASQUERADE
			$iptables -t nat `+appendOrInsert+` POSTROUTING -j FLANNEL-POSTRTG`,
			map[string][2]string{"cluster": {"10.244.0.0/16", "fd00:244::/32"}, "multicast": {"224.0.0.0/4", "ff00::/8"}})
	}
	addOwnSNAT := func(node *lab.Node) {
		InBothFamilies(node, "$iptables -t nat -A POSTROUTING -j SNAT --to-source $to", map[string][2]string{"to": {lab.SpareV4, lab.SpareV6}})
	}

	It("an exemption beats flannel's rules installed before ours", func() {
		node := NewNode(backend)
		addFlannel(node, "-I")
		ExpectExempting(Must(node.RunContainer("web", Pods(backend, Exempting))))
	})

	It("an exemption beats flannel's rules appended after ours", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend, Exempting)))
		addFlannel(node, "-A")
		ExpectExempting(web)
	})

	It("an exemption beats a rule inserted ahead of ours, from the next ADD at the latest", func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		web := Must(node.RunContainer("web", network))
		addFlannel(node, "-I")
		Expect(web.Check(network)).To(Succeed())
		ExpectExempting(Must(node.RunContainer("db", network)))
		ExpectExempting(web)
	})

	It("an exemption beats bridge's ipMasq", func() {
		network := Pods(backend, Exempting)
		network.Plugins[0]["ipMasq"] = true
		ExpectExempting(Must(NewNode(backend).RunContainer("web", network)))
	})

	It("an administrator's SNAT beats the plain masquerade, and nothing that was asked for", func() {
		node := NewNode(backend)
		addOwnSNAT(node)
		web := Must(node.RunContainer("web", Pods(backend, `{
			"nonMasqueradeCIDRs": ["10.240.0.0/16"], "masqueradeCIDRs": ["10.128.0.0/16"],
			"snat": [{"to": "192.0.2.10", "destinations": ["10.129.0.0/16"]}]}`)))
		ExpectSources(web, map[string]string{
			ElsewhereV4: lab.SpareV4, ElsewhereV6: lab.SpareV6, ExemptV4: PodV4, "10.128.0.9": lab.NodeV4, "10.129.0.9": "192.0.2.10",
		})
	})

	It("an administrator's later SNAT beats the plain masquerade, from the next ADD at the latest", func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		web := Must(node.RunContainer("web", network))
		addOwnSNAT(node)
		Must(node.RunContainer("db", network))
		ExpectSources(web, map[string]string{ElsewhereV4: lab.SpareV4, ElsewhereV6: lab.SpareV6, ExemptV4: PodV4})
	})
})

var _ = Describe("Beside every kind of table, with default settings:", Label("nftables"), NeedsRealIptables, func() {
	network := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4, SubnetV6), lab.Config{"type": "ip-masq"}.With(Exempting))

	// Each rival masquerades with random ports, but SNATs 10.128.0.0/16.
	inIptables := func(variant lab.Variant) string {
		return fmt.Sprintf(`iptables-%[1]s -t nat -A POSTROUTING -d 10.128.0.0/16 -j SNAT --to-source 192.0.2.9
			for family in ip ip6; do ${family}tables-%[1]s -t nat -A POSTROUTING -j MASQUERADE --random-fully; done`, variant)
	}
	inNftables := func(priority int) string {
		return fmt.Sprintf(`nft 'table inet rival { chain out { type nat hook postrouting priority %d
			ip daddr 10.128.0.0/16 snat ip to 192.0.2.9; masquerade fully-random; }; }'`, priority)
	}
	expectExemptionHolds := func(web *lab.Container) {
		GinkgoHelper()
		ExpectExempting(web)
		Expect(KeepsSourcePorts(web, ExemptV4, 600)).To(BeTrue())
		Expect(KeepsSourcePorts(web, ExemptV6, 40000)).To(BeTrue())
	}

	DescribeTableSubtree("exemptions hold and the plain masquerade gives way to", func(rival string) {
		It("installed before ours", func() {
			node := NewNode(lab.Nftables)
			Expect(node.Sh(rival)).To(Succeed())
			web := Must(node.RunContainer("web", network))
			expectExemptionHolds(web)
			Expect(web.SeenBy("10.128.0.9")).To(Equal("192.0.2.9"))
		})
		It("installed after ours", func() {
			node := NewNode(lab.Nftables)
			web := Must(node.RunContainer("web", network))
			Expect(node.Sh(rival)).To(Succeed())
			expectExemptionHolds(web)
			Expect(web.SeenBy("10.128.0.9")).To(Equal("192.0.2.9"))
		})
	},
		Entry("iptables-legacy", inIptables(lab.IptablesLegacy)),
		Entry("iptables-nft", inIptables(lab.IptablesNFT)),
		Entry("nftables at priority 100", inNftables(100)),
		Entry("nftables at priority 90", inNftables(90)),
	)

	DescribeTable("exemptions hold against bridge's ipMasq", func(variant lab.Backend, ipMasqBackend string) {
		bridge := lab.Bridge("cni0", SubnetV4, SubnetV6)
		bridge["ipMasq"], bridge["ipMasqBackend"] = true, ipMasqBackend
		expectExemptionHolds(Must(NewNode(variant).RunContainer("web", lab.NewNetwork("pods", bridge, network.Plugins[1]))))
	},
		Entry("on iptables-legacy", lab.Legacy, "iptables"),
		Entry("on iptables-nft", lab.NFT, "iptables"),
		Entry("on nftables", lab.Nftables, "nftables"),
	)
})
