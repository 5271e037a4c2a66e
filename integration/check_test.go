package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// richSettings uses every kind of rule that a back end can write.
const richSettings = `{
	"nonMasqueradeCIDRs": ["10.240.0.0/16", "240.0.0.0/4", "fd00:240::/32", "::/1"],
	"masqueradeCIDRs": ["10.240.7.0/24", "2001:db8:113::/48"],
	"snat": [{"to": "192.0.2.9", "protocol": "tcp", "ports": [22, "8000-8100"], "destinations": ["0.0.0.0/0"]},
		{"to": "2001:db8:1::9", "destinations": ["2001:db8:113:7::/64"]}],
	"toPorts": "2000-2999,5000-8999", "masqueradeInterfaces": ["eth0", "ens*"], "yieldMark": "0x4010", "dropInvalid": true}`

var _ = inEachMode("CHECK", func(backend lab.Backend) {
	var node *lab.Node
	BeforeEach(func() { node = newNode(backend) })

	DescribeTable("passes, also after the rules were saved and loaded with the usual tools", func(settings string) {
		network := pods(backend, settings)
		web := must(node.RunContainer("web", network))
		Expect(node.Plugin(web.Call("CHECK", network))).To(And(HaveField("Code", 0), HaveField("Stdout", "")))

		restore := must(node.SaveRules(backend))
		Expect(node.Flush(backend)).To(Succeed())
		expectUntranslated(web)
		Expect(restore()).To(Succeed())
		Expect(web.Check(network)).To(Succeed())
		expectExempting(web)

		expectExempting(must(node.RunContainer("db", network)))
		Expect(web.Check(network)).To(Succeed())
		Expect(node.Plugin(lab.GC(network)).Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("with plain settings", exempting),
		Entry("with every kind of rule", richSettings),
	)

	It("fails for a container that was never added", func() {
		network := pods(backend, exempting)
		must(node.RunContainer("db", network))
		Expect(node.Plugin(startWithout(node, "web", network).Call("CHECK", network))).To(failWith(0, "web"))
	})

	// Each edit is a sed script for the text of the saved rules.
	DescribeTable("names what differs, changes nothing, and passes again after sync, when", func(nftEdit, iptablesEdit, word string) {
		network := pods(backend, exempting)
		web := must(node.RunContainer("web", network))
		if backend == lab.Nftables {
			Expect(node.Sh(`{ echo flush ruleset; nft list ruleset | sed -E '` + nftEdit + `'; } >/run/edited; nft -f /run/edited`)).To(Succeed())
		} else {
			inBothFamilies(node, `$iptables-save -t nat | sed -E '`+iptablesEdit+`' >/run/edited; $iptables-restore </run/edited`, nil)
		}
		damaged := must(node.Rules())
		Expect(node.Plugin(web.Call("CHECK", network))).To(failWith(0, word))
		Expect(node.Rules()).To(Equal(damaged))

		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(web.Check(network)).To(Succeed())
		expectExempting(web)
	},
		Entry("all rules are gone", `d`, `/CNI-IPM/d`, "missing"),
		Entry("an exempt range has changed", `s/10\.240\.0\.0/10.241.0.0/`, `s/10\.240\.0\.0/10.241.0.0/`, ""),
		Entry("the IPv6 address has changed", `s/fd00:244:1::2\b/fd00:244:1::9/`, `s/fd00:244:1::2\b/fd00:244:1::9/`, podV6),
		Entry("the masquerade rule is gone", `s/masquerade( [a-z,-]*random[a-z,-]*)?( comment.*)?$/return/`, `/-j MASQUERADE/d`, ""),
		Entry("nothing leads to our chains", `/hook postrouting/d`, `/^-A POSTROUTING/d`, ""),
	)
})
