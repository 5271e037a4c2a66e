package policy_test

import (
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("The choice of back end:", NeedsRealIptables, func() {
	// holders names the back ends that hold rules of ours.
	holders := func(node *lab.Node) (names []string) {
		for name, command := range map[string]string{
			"nftables": "nft list tables inet", "iptables-nft": "iptables-nft-save", "iptables-legacy": "iptables-legacy-save",
		} {
			if rules := Must(node.Run(strings.Fields(command)...)); strings.Contains(rules, "CNI-IPM") || strings.Contains(rules, "cni_ip_masq") {
				names = append(names, name)
			}
		}
		// iptables-nft has a part of its rules in the nftables table, and nothing there masquerades.
		if !strings.Contains(Must(node.Run("nft", "list", "ruleset", "inet")), "masquerade") && slices.Contains(names, "iptables-nft") {
			return slices.DeleteFunc(names, func(name string) bool { return name == "nftables" })
		}
		return names
	}
	with := func(setting string) lab.Network {
		return Pods(lab.Backend{Setting: setting}, lab.Config{"logFile": "/run/ip-masq.log"}.With(Exempting).JSON())
	}

	DescribeTable("follows the setting, and logs it", func(onPath lab.Backend, setting, want string) {
		node := NewNode(onPath)
		ExpectExempting(Must(node.RunContainer("web", with(setting))))
		Expect(holders(node)).To(ConsistOf(want))
		Expect(node.ReadFile("/run/ip-masq.log")).To(ContainSubstring(want))
	},
		Entry("auto", lab.Legacy, "auto", "nftables"),
		Entry("iptables, with legacy on the PATH", lab.Legacy, "iptables", "iptables-legacy"),
		Entry("iptables, with nft on the PATH", lab.NFT, "iptables", "iptables-nft"),
		Entry("iptables-nft, with legacy on the PATH", lab.Legacy, "iptables-nft", "iptables-nft"),
		Entry("iptables-legacy, with nft on the PATH", lab.NFT, "iptables-legacy", "iptables-legacy"),
	)

	It("a container stays with the back end of its ADD when the setting changes", func() {
		node := NewNode(lab.NFT)
		var containers []*lab.Container
		for _, setting := range []string{"iptables-legacy", "iptables-nft", "nftables"} {
			containers = append(containers, Must(node.RunContainer(setting, with(setting))))
		}
		Expect(holders(node)).To(HaveLen(3))
		for _, c := range containers {
			ExpectExempting(c)
			Expect(c.Check(with("auto"))).To(Succeed())
			Expect(c.Del(with("auto"))).To(Succeed())
		}
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("a repeated ADD does not move a running container", func() {
		node := NewNode(lab.NFT)
		web := Must(node.RunContainer("web", with("iptables-legacy")))
		Expect(node.Plugin(web.Call("ADD", with("nftables"))).Err()).To(Succeed())
		ExpectExempting(web)
		Expect(holders(node)).To(ConsistOf("iptables-legacy"))
	})

	DescribeTable("DEL leaves nothing after the node's iptables is switched", func(from lab.Backend, to lab.Variant) {
		node, network := NewNode(from), with("iptables")
		web := Must(node.RunContainer("web", network))
		Expect(node.UseIptables(to)).To(Succeed())
		db := Must(node.RunContainer("db", network))
		Expect(holders(node)).To(ConsistOf("iptables-legacy", "iptables-nft"))
		for _, c := range []*lab.Container{web, db} {
			ExpectExempting(c)
			Expect(c.Del(network)).To(Succeed())
		}
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("from legacy to nft", lab.Legacy, lab.IptablesNFT),
		Entry("from nft to legacy", lab.NFT, lab.IptablesLegacy),
	)

	DescribeTable("all verbs work with an empty PATH", func(setting string, uninstall bool) {
		node, network := NewNode(lab.NFT), with(setting)
		web := StartWithout(node, "web", network)
		reinstall := func() {}
		if uninstall {
			reinstall = HideSbin(node)
		}
		for _, call := range []lab.Call{
			web.Call("VERSION", network), web.Call("STATUS", network), web.Call("ADD", network),
			web.Call("CHECK", network), lab.GC(network, web), web.Call("DEL", network),
		} {
			call.Env = []string{"PATH="}
			Expect(node.Plugin(call).Err()).To(Succeed(), call.Verb)
			if call.Verb == "GC" {
				ExpectExempting(web)
			}
		}
		reinstall()
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("on a node with neither nft nor iptables", "auto", true),
		Entry("on iptables, which is in an sbin folder", "iptables", false),
	)

	It("comments: auto goes without them where xt_comment is missing, and asks only once", func() {
		node, network := NewNode(lab.Legacy), with("iptables")
		NewInterposer(node)(`
			case "$0 $*" in *--version*) ;; *-restore*) input=$(cat);; esac
			case "$* $input" in *"-m comment"*)
				echo refused >>/run/refusals; echo "iptables: No chain/target/match by that name." >&2; exit 1
			esac
			printf '%s\n' "$input" | $real "$@"; exit`, "iptables", "ip6tables", "iptables-restore", "ip6tables-restore")
		web := Must(node.RunContainer("web", network))
		refusals := Must(node.ReadFile("/run/refusals"))
		db := Must(node.RunContainer("db", network))
		Expect(node.ReadFile("/run/refusals")).To(Equal(refusals))
		ExpectExempting(web)
		Expect(web.Check(network)).To(Succeed())

		insisting := Pods(lab.Legacy, `{"comments": "on"}`)
		Expect(node.Plugin(StartWithout(node, "cache", network).Call("ADD", insisting))).To(FailWith(0, "comment"))
		Expect(web.Del(network)).To(Succeed())
		Expect(db.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = InEachMode("The rules", func(backend lab.Backend) {
	It("say whose they are, in a comment or in the mapping file", func() {
		node, id := NewNode(backend), strings.Repeat("0123abcd", 8)
		Must(node.RunContainer(id, Pods(backend, Exempting)))
		rules := Must(node.Rules())
		Expect(rules).To(ContainSubstring("10.240.0.0/16"))
		if backend.NoComments {
			Expect(node.Run("sh", "-c", "iptables-save; ip6tables-save")).To(And(ContainSubstring("10.240.0.0/16"), Not(ContainSubstring("comment"))))
			Expect(node.ReadFile(lab.DataDir + "/mapping.json")).To(ContainSubstring(id))
			return
		}
		Expect(rules).To(MatchRegexp(`10\.244\.1\.2\b.*comment.*` + id))
		if backend == lab.Nftables {
			Expect(rules).NotTo(MatchRegexp(`\[invalid|unknown|@[nt]h,|\bxt `), "nft cannot put a rule into words")
		}
	})
})
