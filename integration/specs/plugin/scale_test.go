package plugin_test

import (
	"fmt"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// manyRanges returns a policy file of 100,000 ranges: 25,000 blocks of 256
// addresses from 10.0.0.0 on. In each, two adjacent /26 are exempt, and the
// first holds a masqueraded /28, which holds an exempt /30.
func manyRanges() string {
	var keep, masquerade strings.Builder
	for block := range 25000 {
		prefix := fmt.Sprintf("10.%d.%d.", block>>8, block&255)
		fmt.Fprintf(&keep, "- %[1]s0/26\n- %[1]s64/26\n- %[1]s20/30\n", prefix)
		fmt.Fprintf(&masquerade, "- %s16/28\n", prefix)
	}
	return "nonMasqueradeCIDRs:\n" + keep.String() + "masqueradeCIDRs:\n" + masquerade.String()
}

// crowdedSNAT returns settings with 2,000 snat entries that share some addresses
// from 192.0.2.100 on, 64 ranges of toPorts and 100 interfaces.
func crowdedSNAT(addresses int) string {
	var entries []lab.Config
	for i := range 2000 {
		to := 0x264 + i%addresses
		entries = append(entries, lab.Config{
			"to": fmt.Sprintf("192.0.%d.%d", to>>8, to&255), "destinations": []string{fmt.Sprintf("10.100.%d.%d", i>>8, i&255)},
		})
	}
	var ports, interfaces []string
	for i := range 64 {
		ports = append(ports, fmt.Sprintf("%d-%d", 2000+10*i, 2005+10*i))
	}
	for i := range 100 {
		interfaces = append(interfaces, fmt.Sprint("eth", i))
	}
	return lab.Config{"snat": entries, "toPorts": strings.Join(ports, ","), "masqueradeInterfaces": interfaces}.JSON()
}

var _ = OnEachBackend("At scale", func(backend lab.Backend) {
	It("100,000 ranges load and decide at both ends of the list, and one more is refused", Slow, NeedsRealIptables, func() {
		node, network := NewNode(backend), Pods(backend, `{}`)
		Expect(node.WriteFile(PolicyFile, manyRanges())).To(Succeed())
		web := StartWithout(node, "web", network)
		Expect(node.Plugin(web.Call("ADD", Pods(backend, `{"nonMasqueradeCIDRs": ["10.240.0.0/16"]}`)))).To(FailWith(7, "ranges"))
		Expect(node.Plugin(web.Call("ADD", network)).Err()).To(Succeed())

		for _, block := range []string{"10.0.0.", "10.48.200.", "10.97.167."} {
			ExpectSources(web, map[string]string{
				block + "15": PodV4, block + "16": lab.NodeV4, block + "20": PodV4, block + "23": PodV4, block + "24": lab.NodeV4,
				block + "32": PodV4, block + "63": PodV4, block + "64": PodV4, block + "127": PodV4, block + "128": lab.NodeV4,
			})
		}
		Expect(web.SeenBy("10.97.168.1")).To(Equal(lab.NodeV4))
		Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("2,000 snat entries work with 64 ranges of toPorts and 100 interfaces, and too many addresses are refused", Slow, NeedsRealIptables, func() {
		node := NewNode(backend)
		network := Pods(backend, crowdedSNAT(8))
		web := StartWithout(node, "web", network)
		Expect(node.Plugin(web.Call("ADD", Pods(backend, crowdedSNAT(2000))))).To(FailWith(7, "snat", "toPorts", "32000"))
		Expect(node.Leftovers()).To(BeEmpty())

		Expect(node.Plugin(web.Call("ADD", network)).Err()).To(Succeed())
		ExpectSources(web, map[string]string{"10.100.0.0": "192.0.2.100", "10.100.7.207": "192.0.2.107", ElsewhereV4: lab.NodeV4, "172.31.0.9": PodV4})
		Expect(Must(web.Probe(lab.Flow{To: "10.100.7.207"})).Source.Port()).To(BeNumerically("<", 2640))
		Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("validate refuses too many addresses, and such an edit leaves the last good policy", func() {
		node, network := NewNode(backend), Pods(backend, `{}`)
		Expect(node.WriteFile(PolicyFile, Exempting)).To(Succeed())
		web := Must(node.RunContainer("web", network))
		Expect(node.WriteFile(PolicyFile, crowdedSNAT(2000))).To(Succeed())

		validated := node.Tool("validate", PolicyFile)
		Expect(validated.Code).To(Equal(1))
		Expect(validated.Stdout + validated.Stderr).To(ContainSubstring("32000 pairs"))
		Expect(node.Tool("sync").Err()).To(MatchError(ContainSubstring("stays on its last good policy")))
		ExpectExempting(web)
		ExpectExempting(Must(node.RunContainer("next", network)))
	})

	It("a second container adds no more rules with 500 ranges than with one", func() {
		growth := func(ranges int) int {
			var list []string
			for i := range ranges {
				list = append(list, fmt.Sprintf("10.%d.%d.0/25", i>>8, i&255))
			}
			node, network := NewNode(backend), Pods(backend, lab.Config{"nonMasqueradeCIDRs": list}.JSON())
			Must(node.RunContainer("web", network))
			before := strings.Count(Must(node.Rules()), "\n")
			Must(node.RunContainer("db", network))
			return strings.Count(Must(node.Rules()), "\n") - before
		}
		Expect(growth(500)).To(Equal(growth(1)))
	})

	It("a sweep makes as many calls among 20,000 foreign rules as among none", Slow, NeedsRealIptables, func() {
		callsToSweep := func(dead, foreign int) []string {
			node := NewNode(backend)
			callsOf := recordCalls(node)
			network := lab.NewNetwork("pods", lab.Bridge("cni0", "10.244.0.0/16"), backend.Plugin(Exempting))
			Must(node.RunContainer("first", network))
			Expect(node.Exec(lab.Command{Args: []string{"iptables-restore", "--noflush"}, Stdin: crowdedTable(dead, foreign)}).Err()).To(Succeed())
			calls := callsOf(func() { ExpectExempting(SweepingADD(node, network)) })

			rules := Must(node.Run("iptables-save", "-t", "nat"))
			Expect(strings.Count(rules, `id: \"dead`)).To(BeZero())
			Expect(strings.Count(rules, "-A KUBE-SVC")).To(Equal(foreign))
			return calls
		}
		Expect(callsToSweep(200, 20000)).To(ConsistOf(callsToSweep(1, 0)))
	})

	It("a usual ADD starts no process on nftables, and one restore a family on iptables", NeedsRealIptables, func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		callsOf := recordCalls(node)
		Must(node.RunContainer("first", network))
		calls := callsOf(func() { Must(node.RunContainer("second", network)) })
		if backend == lab.Nftables {
			Expect(calls).To(BeEmpty())
		} else {
			Expect(calls).To(ConsistOf("iptables-restore", "ip6tables-restore"))
		}
	})
})

// crowdedTable returns restore input with bridge's rules for some dead
// containers, and rules like kube-proxy's.
func crowdedTable(dead, foreign int) string {
	var chains, rules strings.Builder
	for i := range dead {
		id := fmt.Sprint("dead", i)
		chain, comment := BridgeChain("pods", id), fmt.Sprintf(`-m comment --comment "name: \"pods\" id: \"%s\""`, id)
		fmt.Fprintf(&chains, ":%s - [0:0]\n", chain)
		fmt.Fprintf(&rules, "-A POSTROUTING -s 10.244.9.%d %s -j %s\n", i+1, comment, chain)
		fmt.Fprintf(&rules, "-A %[1]s -d 10.244.0.0/16 %[2]s -j ACCEPT\n-A %[1]s ! -d 224.0.0.0/4 %[2]s -j MASQUERADE\n", chain, comment)
	}
	for i := range foreign {
		if i%10 == 0 {
			fmt.Fprintf(&chains, ":KUBE-SVC-%d - [0:0]\n", i/10)
		}
		fmt.Fprintf(&rules, "-A KUBE-SVC-%d -d 10.96.%d.%d -j RETURN\n", i/10, i>>8, i&255)
	}
	return "*nat\n" + chains.String() + rules.String() + "COMMIT\n"
}

// recordCalls returns a function that lists the firewall commands which f runs.
func recordCalls(node *lab.Node) func(f func()) []string {
	interpose := NewInterposer(node)
	return func(f func()) []string {
		GinkgoHelper()
		Expect(node.WriteFile("/run/calls", "")).To(Succeed())
		defer interpose(`echo "${0##*/}" >>/run/calls`, FirewallCommands()...)()
		f()
		return strings.Fields(Must(node.ReadFile("/run/calls")))
	}
}
