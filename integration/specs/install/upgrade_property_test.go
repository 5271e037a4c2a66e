package install_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
	"ip-masq/integration/lab/generate"
	"ip-masq/pkg/policy"
)

var (
	otherNATTables  = []string{"iptables-legacy", "iptables-nft", "nftables"}
	otherNATSources = []string{"192.0.2.200", "2001:db8:1::200"}
)

// otherNATScripts returns the commands that add and remove another program's
// masquerader. It has addresses of its own, so that a listener can tell its work from ours.
func otherNATScripts(table string, spared []netip.Prefix) (add, remove string) {
	for _, f := range []struct{ name, to string }{{"ip", otherNATSources[0]}, {"ip6", otherNATSources[1]}} {
		ranges := slices.DeleteFunc(slices.Clone(spared), func(p netip.Prefix) bool { return p.Addr().Is6() != (f.name == "ip6") })
		if table == "nftables" {
			rules := ""
			for _, p := range ranges {
				rules += fmt.Sprintf("%s daddr %s return; ", f.name, p)
			}
			add += fmt.Sprintf("nft 'table %s other { chain out { type nat hook postrouting priority srcnat; %smeta l4proto { tcp, udp } snat to %s; }; }'\n", f.name, rules, f.to)
			remove += fmt.Sprintf("nft delete table %s other\n", f.name)
			continue
		}
		rules := ""
		for _, p := range ranges {
			rules += fmt.Sprintf(`-A OTHER -d %s -j RETURN\n`, p)
		}
		restore := f.name + strings.TrimPrefix(table, "ip") + "-restore --noflush"
		add += fmt.Sprintf(`printf '*nat\n-N OTHER\n%s-A OTHER -j SNAT --to-source %s\n-A POSTROUTING -j OTHER\nCOMMIT\n' | %s`+"\n", rules, f.to, restore)
		remove += `printf '*nat\n-D POSTROUTING -j OTHER\n-F OTHER\n-X OTHER\nCOMMIT\n' | ` + restore + "\n"
	}
	return add, remove
}

// snatInsideExemption reports whether an snat entry names a range around the
// destination that lies strictly inside an exemption of its layer or a lower one.
func snatInsideExemption(p policy.Policy, to netip.Addr) bool {
	builtIn := []policy.Range{{Prefix: netip.MustParsePrefix("169.254.0.0/16")}, {Prefix: netip.MustParsePrefix("10.244.0.0/16")}}
	exemptions := map[policy.Layer][]policy.Range{
		policy.NetworkLayer:  slices.Concat(p.Network.Keep, builtIn),
		policy.WorkloadLayer: slices.Concat(p.Workload.Keep, p.Network.Keep, builtIn),
	}
	for _, entry := range p.SNAT {
		for _, named := range entry.Destinations {
			surrounds := func(r policy.Range) bool { return r.Prefix.Contains(to) && r.Prefix.Bits() < named.Bits() }
			if named.Contains(to) && slices.ContainsFunc(exemptions[entry.Layer], surrounds) {
				return true
			}
		}
	}
	return false
}

var _ = OnEachBackend("An upgrade with a random policy", func(backend lab.Backend) {
	It("changes no source beside a masquerader that spares random ranges", Slow, NeedsRealIptables, func() {
		node := NewNode(backend)
		Expect(node.Sh(generate.MarkScript())).To(Succeed())
		tables, sources := map[string]int{}, map[string]int{}
		rapid.Check(GinkgoTB(), func(t *rapid.T) {
			g := NewWithT(t)
			upgrade := UseReleased(node)
			g.Expect(node.Sh("rm -rf " + lab.DataDir)).To(Succeed())
			c, table := generate.Draw(t), rapid.SampledFrom(otherNATTables).Draw(t, "the masquerader's table")
			// The earlier release has no pools, and no auto.
			c.WithoutPools()
			if c.Policy.Auto {
				c.Settings["masquerade"], c.Policy.Auto, c.Policy.Masquerade = true, false, true
			}
			add, remove := otherNATScripts(table, c.DrawRanges(t))
			g.Expect(node.Sh(add)).To(Succeed())
			web, network, err := c.Run(node, backend, "web")
			defer func() {
				g.Expect(web.Del(network)).To(Succeed())
				g.Expect(node.Sh(remove)).To(Succeed())
			}()
			g.Expect(err).NotTo(HaveOccurred(), "%s", c)
			tables[table]++

			trips, before := make([]generate.Trip, 25), make([]string, 25)
			for i := range trips {
				trips[i] = c.DrawTrip(t, web)
				before[i], err = web.SeenAs(trips[i].Flow)
				g.Expect(err).NotTo(HaveOccurred(), "%+v with %s", trips[i], c)
				sources[before[i]]++
			}
			expectUnchanged := func(when string) {
				for i, trip := range trips {
					allowed := []string{before[i]}
					if snatInsideExemption(c.Policy, netip.MustParseAddrPort(trip.Flow.To).Addr()) {
						allowed = append(allowed, trip.Source)
					}
					// On iptables-nft, 0.2.0's exemptions could lose to a rule in another table.
					lostToOther := backend == lab.NFT && table != backend.Name && slices.Contains(otherNATSources, before[i])
					if lostToOther && trip.Decision.Verdict == policy.Keep {
						allowed = append(allowed, trip.Source)
					}
					g.Expect(web.SeenAs(trip.Flow)).To(BeElementOf(allowed), "after %s, %+v with %s beside\n%s", when, trip, c, add)
				}
			}

			upgrade()
			expectUnchanged("install --upgrade")
			steps := [][]string{{"CHECK", "sync"}, {"sync", "CHECK"}}
			for _, step := range rapid.SampledFrom(steps).Draw(t, "steps") {
				if step == "sync" {
					g.Expect(node.Tool("sync").Err()).To(Succeed(), "%s", c)
				} else {
					g.Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed(), "%s", c)
				}
				expectUnchanged(step)
			}
		})
		Expect(tables).To(HaveLen(len(otherNATTables)))
		Expect(sources).To(And(HaveKey(otherNATSources[0]), HaveKey(lab.NodeV4), HaveKey(HavePrefix("10.244.1."))))
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
