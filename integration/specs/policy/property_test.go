package policy_test

import (
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
	"ip-masq/integration/lab/generate"
	"ip-masq/pkg/policy"
)

var _ = OnEachBackend("Random policies", func(backend lab.Backend) {
	// A rival that takes whatever reaches it tells keep from yield, and an early
	// masquerade from a late one. Without it, the late one shows its own source.
	const rivalV4, rivalV6 = "192.0.2.200", "2001:db8:1::200"

	DescribeTable("packets agree with policy.Decide", func(withRival, withIPsec bool) {
		node := NewNode(backend)
		Expect(node.Sh(generate.MarkScript())).To(Succeed())
		if withRival {
			Expect(node.Sh(`
				iptables -t nat -A POSTROUTING -j SNAT --to-source ` + rivalV4 + `
				ip6tables -t nat -A POSTROUTING -j SNAT --to-source ` + rivalV6)).To(Succeed())
		}
		if withIPsec {
			onNode, outside := generate.IPsecCommands()
			Expect(node.IP(onNode...)).To(Succeed())
			Expect(node.Outside.IP(outside...)).To(Succeed())
		}
		rapid.Check(GinkgoTB(), func(t *rapid.T) {
			g := NewWithT(t)
			c := generate.Draw(t)
			if c.IPsec = withIPsec; withRival {
				c.Serve()
			}
			web, network, err := c.Run(node, backend, "web")
			defer func() { g.Expect(web.Del(network)).To(Succeed()) }()
			g.Expect(err).NotTo(HaveOccurred(), "%s", c)
			g.Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed(), "%s", c)

			for range 40 {
				trip := c.DrawTrip(t, web)
				answer, err := web.Probe(trip.Flow)
				g.Expect(err).NotTo(HaveOccurred(), "%+v with %s", trip, c)
				source, port := answer.Source.Addr(), answer.Source.Port()
				if withRival && (trip.Decision.Verdict == policy.Yield || trip.Decision.Late) {
					trip.Source = map[bool]string{true: rivalV4, false: rivalV6}[source.Is4()]
					trip.Alone = policy.Decision{}
				}
				g.Expect(source.String()).To(BeElementOf(trip.Sources()), "%+v with %s", trip, c)
				if ports := trip.Alone.Ports; ports != nil {
					holdsPort := func(r policy.PortRange) bool { return r.First <= port && port <= r.Last }
					g.Expect(slices.ContainsFunc(ports, holdsPort)).To(BeTrue(), "port %d of %+v with %s", port, trip, c)
				}
			}
		})
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("alone on the node", false, false),
		Entry("beside an administrator's SNAT rule", true, false),
		Entry("under an IPsec policy", NeedsESP, false, true),
	)
})
