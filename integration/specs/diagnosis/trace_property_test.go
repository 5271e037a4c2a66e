package diagnosis_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
	"ip-masq/integration/lab/generate"
)

// drawRival returns a command that adds a rule of another program's, aimed at a flow
// or near it, to one of the three kinds of table.
func drawRival(t *rapid.T, flow lab.Flow) string {
	to := netip.MustParseAddrPort(flow.To)
	command, family, source, backend := "iptables", "ip", "192.0.2.20", "172.31.0.7"
	if to.Addr().Is6() {
		command, family, source, backend = "ip6tables", "ip6", "2001:db8:1::20", "2001:db8:113::7"
	}
	source += fmt.Sprint(rapid.IntRange(0, 9).Draw(t, "source"))
	near := netip.PrefixFrom(to.Addr(), to.Addr().BitLen()-rapid.IntRange(0, 6).Draw(t, "host bits")).Masked()
	// Each is written for iptables, then for nft.
	match := rapid.SampledFrom([][2]string{
		{"-d " + near.String(), family + " daddr " + near.String()},
		{fmt.Sprintf("-p %s --dport %d", flow.Protocol, to.Port()), fmt.Sprintf("%s dport %d", flow.Protocol, to.Port())},
		{"-m mark --mark 0x100", "meta mark 0x100"},
	}).Draw(t, "match")
	action := rapid.SampledFrom([]struct{ table, hook, target, statement string }{
		{"nat", "postrouting", "SNAT --to-source " + source, "snat to " + source},
		{"nat", "postrouting", "MASQUERADE", "masquerade"},
		{"nat", "prerouting", "DNAT --to-destination " + backend, "dnat to " + backend},
		{"nat", "postrouting", "ACCEPT", "accept"},
		{"raw", "prerouting", "CT --notrack", "notrack"},
		{"filter", "forward", "REJECT", "reject"},
	}).Draw(t, "action")
	variant := rapid.SampledFrom([]string{"legacy", "nft", "native"}).Draw(t, "table")
	if variant != "native" {
		place := rapid.SampledFrom([]string{"-I", "-A"}).Draw(t, "place")
		return fmt.Sprintf("%s-%s -t %s %s %s %s -j %s", command, variant, action.table, place, strings.ToUpper(action.hook), match[0], action.target)
	}
	kind, priority := "filter", -300
	if action.table == "nat" {
		kind, priority = "nat", rapid.SampledFrom([]int{50, 100, 150}).Draw(t, "priority")
	}
	return fmt.Sprintf("nft 'table %s rival { chain %s_%[2]s%d { type %s hook %[2]s priority %[3]d; %[5]s %s; }; }'",
		family, action.hook, priority, kind, match[1], action.statement)
}

var _ = Describe("trace, among random policies and rivals in every kind of table,", Label(lab.Nftables.Name), NeedsRealIptables, Slow, func() {
	It("reports what a listener then sees, and the listener never gets its packet", func() {
		met := map[string]int{}
		rapid.Check(GinkgoTB(), func(t *rapid.T) {
			g := NewWithT(t)
			backend := rapid.SampledFrom(lab.Backends).Draw(t, "backend")
			node, err := lab.NewNode(backend.Iptables)
			g.Expect(err).NotTo(HaveOccurred())
			defer func() { g.Expect(node.Close()).To(Succeed()) }()
			c := generate.Draw(t)
			web, _, err := c.Run(node, backend, "web")
			g.Expect(err).NotTo(HaveOccurred(), "%s", c)

			// The rivals' refusals must all reach the container.
			script := []string{generate.MarkScript(), "echo 0 >/proc/sys/net/ipv4/icmp_ratelimit; echo 0 >/proc/sys/net/ipv6/icmp/ratelimit"}
			flows, alike := make([]lab.Flow, 4), make([][]string, 4)
			for i := range flows {
				trip := c.DrawTrip(t, web)
				flows[i], alike[i] = trip.Flow, trip.Sources()
				if i > 0 {
					script = append(script, drawRival(t, flows[i]))
				}
			}
			g.Expect(node.Sh(strings.Join(script, "\n"))).To(Succeed())

			heard := tap(node.Outside)
			stories, errs := make([]story, len(flows)), make([]error, len(flows))
			Concurrently(len(flows), func(i int) { stories[i], errs[i] = traceOn(node, "web", flows[i].To, "-p", flows[i].Protocol) })
			g.Expect(heard()).To(BeEmpty())
			for i, s := range stories {
				g.Expect(errs[i]).NotTo(HaveOccurred())
				flows[i].Timeout = 5 * time.Second
				seen, err := web.SeenAs(flows[i])
				about := fmt.Sprintf("%+v: %+v (%v) with %s and %q", flows[i], s, err, c, script)
				if rotates := len(alike[i]) > 1; rotates && slices.Contains(alike[i], seen) {
					g.Expect(s.SeenAs).To(BeElementOf(alike[i]), about)
				} else {
					g.Expect(s.SeenAs).To(Equal(seen), about)
				}
				g.Expect(s.Outcome).To(Equal(map[bool]string{true: "left", false: "dropped"}[err == nil]), about)
				met[fmt.Sprint(s.Outcome, " ", s.Agrees)]++
			}
		})
		AddReportEntry("traces", met)
		Expect(met).To(And(HaveKey("left true"), HaveKey("left false"), HaveKey("dropped false")))
	})
})
