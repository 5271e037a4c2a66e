package repair_test

import (
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("damage that leaves our rules in the kernel", func() {
	const settings = `{"nonMasqueradeCIDRs": ["10.240.0.0/16", "fd00:240::/32"], "dropInvalid": true}`

	// inOurTable runs nft commands, in which T stands for our table.
	inOurTable := func(commands ...string) string {
		var script string
		for _, command := range commands {
			script += `nft "` + strings.ReplaceAll(command, " T ", " inet cni_ip_masq ") + "\"\n"
		}
		return script
	}
	// reloaded edits the saved rules with a sed script, and loads them.
	reloaded := func(edit string) string {
		return `{ echo flush ruleset; nft list ruleset | sed -E '` + edit + `'; } >/run/edited; nft -f /run/edited`
	}
	const sleep = "add table T { flags dormant; }"

	// works reports whether packets get the right sources.
	works := func(c *lab.Container) bool {
		for to, want := range map[string]string{ExemptV4: c.V4(), ExemptV6: c.V6(), ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6} {
			if seen, _ := c.SeenAs(lab.Flow{To: to, Timeout: time.Second}); seen != want {
				return false
			}
		}
		return true
	}

	expectRepair := func(backend lab.Backend, damage, fault string, repair func(*lab.Node, lab.Network)) {
		GinkgoHelper()
		node, network := NewNode(backend), Pods(backend, settings)
		web := Must(node.RunContainer("web", network))
		Expect(node.Sh(damage)).To(Succeed())
		Expect(works(web)).To(BeFalse(), "the damage does no harm")
		Expect(web.Check(network)).To(MatchError(ContainSubstring(fault)))

		repair(node, network)
		Expect(web.Check(network)).To(Succeed())
		ExpectExempting(web)
		Expect(FirstRawPacket(web, node.Outside, "ip4:tcp", ElsewhereV4, ExemptV4).To).To(Equal(ExemptV4))
		Expect(node.Plugin(lab.GC(network)).Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	}
	bySync := func(node *lab.Node, _ lab.Network) { Expect(node.Tool("sync").Err()).To(Succeed()) }
	byADD := func(node *lab.Node, network lab.Network) { ExpectExempting(Must(node.RunContainer("next", network))) }

	DescribeTableSubtree("such as", func(backend lab.Backend, damage, fault string) {
		It("fails CHECK, and sync repairs it", Label(backend.Name), NeedsRealIptables, func() { expectRepair(backend, damage, fault, bySync) })
		It("is repaired by the next ADD", Label(backend.Name), NeedsRealIptables, func() { expectRepair(backend, damage, fault, byADD) })
	},
		Entry("a dormant ip nat", lab.NFT, `nft 'add table ip nat { flags dormant; }'`, "ip nat is dormant"),
		Entry("a dormant ip6 nat", lab.NFT, `nft 'add table ip6 nat { flags dormant; }'`, "ip6 nat is dormant"),
		Entry("our table dormant", lab.Nftables, inOurTable(sleep), "dormant"),
		Entry("our table dormant, with a base chain gone", lab.Nftables, inOurTable("flush chain T late", "delete chain T late", sleep), "dormant"),
		Entry("our table dormant, with a hook lost", lab.Nftables, inOurTable("flush chain T late", "delete chain T late", "add chain T late", sleep), "hook"),
		Entry("policy drop on our filter chain", lab.Nftables, inOurTable("add chain T invalid { policy drop; }"), "policy"),
		Entry("policy drop on a NAT chain of ours", lab.Nftables, inOurTable("add chain T early { policy drop; }"), "policy"),
	)

	It("does not wake a dormant ip filter, which may hold a whole firewall", Label("iptables-nft"), NeedsRealIptables, func() {
		node, network := NewNode(lab.NFT), Pods(lab.NFT, settings)
		web := Must(node.RunContainer("web", network))
		Expect(node.Sh(`nft 'add table ip filter { flags dormant; }'; iptables -P FORWARD DROP`)).To(Succeed())
		byADD(node, network)
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectExempting(web)
		Expect(web.Check(network)).To(Succeed())
		Expect(FirstRawPacket(web, node.Outside, "ip4:tcp", ElsewhereV4, ExemptV4).To).To(Equal(ExemptV4))
	})

	// The fast path of ADD lists nothing, and so cannot see these.
	DescribeTable("fails CHECK, and sync repairs it, if it is", Label("nftables"), func(damage, fault string) {
		expectRepair(lab.Nftables, damage, fault, bySync)
	},
		Entry("another base chain in our table", inOurTable("add chain T extra { type filter hook forward priority 0; policy drop; }",
			"add rule T extra counter"), "extra"),
		Entry("a map's element that catches every address", inOurTable("add element T invalid4 { * : drop }",
			"delete element T invalid4 { 10.244.1.2 }", "add element T late4 { * : drop }", "delete element T late4 { 10.244.1.2 }"), "every address"),
		Entry("a set of ranges that was made a plain one", reloaded(`/flags interval/d; s,(10.240.0.0|fd00:240::)/[0-9]+,\1,`), "type"),
		Entry("a map that was made a set", inOurTable("flush chain T late", "delete map T late4", "add set T late4 { type ipv4_addr; }"), "type"),
	)
})
