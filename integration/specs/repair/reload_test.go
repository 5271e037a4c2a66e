package repair_test

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// joinComparisons does to our table what a save and reload with nft 1.1 does:
// the pair of comparisons for a range of ports becomes one expression.
func joinComparisons(op expr.CmpOp, lastPort uint16) error {
	var conn nftables.Conn
	chains, err := conn.ListChains()
	if err != nil {
		return err
	}
	for _, chain := range chains {
		rules, err := conn.GetRules(chain.Table, chain)
		if err != nil {
			return err
		}
		for _, rule := range rules {
			i := slices.IndexFunc(rule.Exprs, func(e expr.Any) bool {
				cmp, ok := e.(*expr.Cmp)
				return ok && cmp.Op == expr.CmpOpGte
			})
			if i >= 0 {
				joined := &expr.Range{Op: op, Register: 1, FromData: rule.Exprs[i].(*expr.Cmp).Data, ToData: binary.BigEndian.AppendUint16(nil, lastPort)}
				rule.Exprs = slices.Replace(rule.Exprs, i, i+2, expr.Any(joined))
				conn.ReplaceRule(rule)
				return conn.Flush()
			}
		}
	}
	return errors.New("no rule has a range of ports")
}

var _ = Describe("a range of ports, as nft 1.1 reloads it,", Label("nftables"), func() {
	DescribeTable("is compared by its meaning", func(op expr.CmpOp, lastPort int, check OmegaMatcher, source string) {
		node := NewNode(lab.Nftables)
		network := Pods(lab.Nftables, `{"snat": [{"to": "192.0.2.9", "protocol": "tcp", "ports": ["8000-8100"]}]}`)
		web := Must(node.RunContainer("web", network))
		Expect(node.Do(func() error { return joinComparisons(op, uint16(lastPort)) })).To(Succeed())
		Expect(web.SeenBy(ElsewhereV4 + ":8100")).To(Equal(source))
		Expect(web.Check(network)).To(check)

		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(web.SeenBy(ElsewhereV4 + ":8100")).To(Equal("192.0.2.9"))
		Expect(web.SeenBy(ElsewhereV4 + ":8101")).To(Equal(lab.NodeV4))
	},
		Entry("when it is the same", expr.CmpOpEq, 8100, Succeed(), "192.0.2.9"),
		Entry("when it is shorter", expr.CmpOpEq, 8099, MatchError(ContainSubstring("changed")), lab.NodeV4),
		Entry("when it is negated", expr.CmpOpNeq, 8100, MatchError(ContainSubstring("changed")), lab.NodeV4),
	)
})

var _ = OnBackends([]lab.Backend{lab.Nftables, lab.NFT}, "A rule set that nft saved", func(backend lab.Backend) {
	const save = "nft add table inet admin; { echo flush ruleset; nft list ruleset; } >"

	DescribeTable("loads at the next boot, and containers then start", NeedsRealIptables, func(settings string) {
		node := NewNode(backend)
		network := Pods(backend, lab.Config{}.With(settings).With(Exempting).JSON())
		Must(node.RunContainer("old", network))
		Expect(node.Sh(save + node.Dir + "/saved")).To(Succeed())
		Expect(node.Reboot()).To(Succeed())
		Expect(node.Sh("nft -f " + node.Dir + "/saved; nft list table inet admin")).To(Succeed())

		web := Must(node.RunContainer("web", network))
		ExpectExempting(web)
		Expect(web.Check(network)).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("with the defaults", `{}`),
		Entry("with every kind of rule", `{"toPorts": "2000-2999,5000-7999,9000", "masqueradeInterfaces": ["eth*"], "masqueradeCIDRs": ["10.240.9.0/24"],
			"snat": [{"to": "192.0.2.9", "protocol": "tcp", "ports": [22, "8000-8100"], "destinations": ["10.240.7.0/24"]}, {"to": "2001:db8:1::9", "protocol": "sctp", "ports": [9]}]}`),
		Entry("with pools", `{"toPorts": "2000-2999,9000", "snat": [{"to": ["192.0.2.8/30", "2001:db8:1::8/126"], "protocol": "tcp", "ports": [22]},
			{"to": ["192.0.2.8/30", "2001:db8:1::8/126"], "sticky": false, "protocol": "udp"}]}`),
	)

	It("loads while containers run, and after the next ADD they have their sources", NeedsRealIptables, func() {
		node := NewNode(backend)
		network := Pods(backend, Exempting)
		web := Must(node.RunContainer("web", network))
		Expect(node.Sh(save + "/run/saved; nft -f /run/saved")).To(Succeed())
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		ExpectExempting(Must(node.RunContainer("db", network)))
		ExpectExempting(web)
		Expect(web.Check(network)).To(Succeed())
	})
})

var _ = It("A file that nft saved under an earlier release is warned of, and after doctor's remedy it loads", Label("iptables-nft"), NeedsRealIptables, func() {
	node := NewNode(lab.NFT)
	current := node.CNIPath[0]
	node.CNIPath[0] = Must(lab.ReleaseDir("0.2.0"))
	web := Must(node.RunContainer("web", Pods(lab.NFT, RichSettings)))
	node.CNIPath[0] = current
	Expect(node.Sh(`mkdir /run/etc; cp -a /etc/protocols /etc/alternatives /run/etc; mount --bind /run/etc /etc
		nft add table inet admin; { echo flush ruleset; nft list ruleset; } >/etc/nftables.conf`)).To(Succeed())
	Expect(node.Tool("sync").Err()).To(Succeed())
	Expect(node.Sh("nft -f /etc/nftables.conf")).To(MatchError(ContainSubstring("NETMAP")))
	Expect(node.Sh(ExpectComplaint(node, "warning", "saved", "/etc/nftables.conf").Remedy)).To(Succeed())
	Expect(Complaints(node)).To(BeEmpty())
	ExpectExempting(web)

	Expect(node.Sh("nft -f /etc/nftables.conf; nft list table inet admin")).To(Succeed())
	Expect(node.Tool("sync").Err()).To(Succeed())
	ExpectExempting(web)
})
