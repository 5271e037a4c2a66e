package plugin_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("CHECK", func(backend lab.Backend) {
	var node *lab.Node
	BeforeEach(func() { node = NewNode(backend) })

	DescribeTable("passes, also after the rules were saved and loaded with the usual tools", func(settings string) {
		network := Pods(backend, settings)
		web := Must(node.RunContainer("web", network))
		Expect(node.Plugin(web.Call("CHECK", network))).To(And(HaveField("Code", 0), HaveField("Stdout", "")))

		restore := Must(node.SaveRules(backend))
		Expect(node.Flush(backend)).To(Succeed())
		ExpectUntranslated(web)
		Expect(restore()).To(Succeed())
		Expect(web.Check(network)).To(Succeed())
		ExpectExempting(web)

		ExpectExempting(Must(node.RunContainer("db", network)))
		Expect(web.Check(network)).To(Succeed())
		Expect(node.Plugin(lab.GC(network)).Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("with plain settings", Exempting),
		Entry("with every kind of rule", RichSettings),
	)

	It("fails for a container that was never added", func() {
		network := Pods(backend, Exempting)
		Must(node.RunContainer("db", network))
		Expect(node.Plugin(StartWithout(node, "web", network).Call("CHECK", network))).To(FailWith(0, "web"))
	})

	// Each edit is a sed script for the text of the saved rules.
	DescribeTable("names what differs, changes nothing, and passes again after sync, when", func(nftEdit, iptablesEdit, word string) {
		network := Pods(backend, Exempting)
		web := Must(node.RunContainer("web", network))
		if backend == lab.Nftables {
			Expect(node.Sh(`{ echo flush ruleset; nft list ruleset | sed -E '` + nftEdit + `'; } >/run/edited; nft -f /run/edited`)).To(Succeed())
		} else {
			InBothFamilies(node, `$iptables-save -t nat | sed -E '`+iptablesEdit+`' >/run/edited; $iptables-restore </run/edited`, nil)
		}
		damaged := Must(node.Rules())
		Expect(node.Plugin(web.Call("CHECK", network))).To(FailWith(0, word))
		Expect(node.Rules()).To(Equal(damaged))

		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(web.Check(network)).To(Succeed())
		ExpectExempting(web)
	},
		Entry("all rules are gone", `d`, `/CNI-IPM/d`, "missing"),
		Entry("an exempt range has changed", `s/10\.240\.0\.0/10.241.0.0/`, `s/10\.240\.0\.0/10.241.0.0/`, ""),
		Entry("the IPv6 address has changed", `s/fd00:244:1::2\b/fd00:244:1::9/`, `s/fd00:244:1::2\b/fd00:244:1::9/`, PodV6),
		Entry("the masquerade rule is gone", `s/masquerade( [a-z,-]*random[a-z,-]*)?( comment.*)?$/return/`, `/-j MASQUERADE/d`, ""),
		Entry("nothing leads to our chains", `/hook postrouting/d`, `/^-A POSTROUTING/d`, ""),
	)
})
