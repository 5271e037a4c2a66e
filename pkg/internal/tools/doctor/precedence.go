package doctor

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/policy"
)

// outcome is how another masquerader fares against our exemptions, worst last.
type outcome int

const (
	loses outcome = iota
	// spares means that it comes first, but takes nothing that is exempt.
	spares
	dependsOnLoadOrder
	winsUntilSync
	wins
)

const ourNFTPriority = backend.SourceNATPriority - 20

// bindsAhead reports whether the nftables table holds an iptables container's exemptions, and comes before a chain.
func (m member) bindsAhead(base backend.BaseChain) bool {
	return m.record.Missing(plan.FamilyOf(m.addr)).Native && base.Priority > ourNFTPriority
}

func (m member) orderOf(base backend.BaseChain, h hit) outcome {
	family := plan.FamilyOf(m.addr)
	sameTable := base.RuleSet == backend.RuleSetOf(m.record.Backend, family)
	switch {
	case m.record.Backend == backend.NFTables && base.Priority > ourNFTPriority:
		return loses
	case m.record.Backend == backend.NFTables:
		return wins
	case sameTable && h.path[0].AheadOfUs:
		return winsUntilSync
	case sameTable:
		return loses
	case base.Priority < backend.SourceNATPriority, m.record.Missing(family).NETMAP:
		return wins
	case base.Priority == backend.SourceNATPriority:
		return dependsOnLoadOrder
	}
	return loses
}

// lossTo reports whether a hit takes any destination that the policy exempts, or has an snat for.
// The witness is one of them that can be traced, if there is one.
func (m member) lossTo(base backend.BaseChain, h hit) (witness netip.Addr, takes bool) {
	if m.addr.Is6() && !m.policy.EnableIPv6 {
		return witness, false
	}
	taken := m.named(!m.bindsAhead(base))
	out := h.narrow(taken, m.addr)
	all, _ := taken.IPSet() // every prefix is valid
	// A trace to a neighbour needs one that is there.
	taken.RemovePrefix(m.subnet)
	beyond, _ := taken.IPSet()
	if witness, takes = m.sample(beyond, out); !takes {
		_, takes = m.sample(all, out)
	}
	return witness, takes
}

// named returns the destinations for which our early rules choose the source, of those that can be forwarded.
func (m member) named(withExemptions bool) *netipx.IPSetBuilder {
	var named netipx.IPSetBuilder
	var prefixes []netip.Prefix
	if withExemptions {
		exempt := slices.Concat(m.policy.Request.Keep, m.policy.Workload.Keep, m.policy.Network.Keep)
		if !m.policy.Served {
			prefixes, exempt = m.policy.BuiltIn(m.record.Subject()), append(exempt, m.policy.Pods...)
		}
		for _, r := range exempt {
			named.AddPrefix(r.Prefix)
		}
	}
	for _, entry := range m.policy.SNAT {
		prefixes = append(slices.Clip(prefixes), m.destinationsOf(entry)...)
	}
	for _, prefix := range prefixes {
		if !prefix.Addr().IsLinkLocalUnicast() && !prefix.Addr().IsMulticast() {
			named.AddPrefix(prefix)
		}
	}
	return &named
}

// sample looks for a destination whose way out passes the tests. In a set too
// big to search, it takes for granted that there is one.
func (m member) sample(set *netipx.IPSet, out []backend.NameTest) (found netip.Addr, exists bool) {
	const mostLookups = 32
	var candidates []netip.Addr
	if set.Contains(anywhere(m.addr)) {
		candidates = append(candidates, anywhere(m.addr))
	}
	ranges := set.Ranges()
	for _, r := range ranges[:min(len(ranges), mostLookups)] {
		// The last address may be a link's broadcast, and the first few a gateway's.
		candidates = append(candidates, slices.MaxFunc([]netip.Addr{r.From(), r.To().Prev()}, netip.Addr.Compare), r.From())
	}
	for _, to := range candidates {
		if out == nil || passes(out, explain.OutInterface(m.addr, to)) {
			if exists = true; to.IsGlobalUnicast() {
				return to, true
			}
		}
	}
	return found, exists || len(ranges) > mostLookups
}

func (m member) destinationsOf(entry policy.SNAT) []netip.Prefix {
	switch {
	case entry.Gateway != "" || entry.To.Is4() != m.addr.Is4():
		return nil
	case len(entry.Destinations) == 0:
		return []netip.Prefix{netip.PrefixFrom(m.addr, 0).Masked()}
	}
	return entry.Destinations
}

// narrow leaves those destinations that reach the rule, and returns its tests of the way out.
func (h hit) narrow(destinations *netipx.IPSetBuilder, from netip.Addr) (out []backend.NameTest) {
	keepOnly := func(prefix netip.Prefix) {
		var only netipx.IPSetBuilder
		only.AddPrefix(prefix)
		set, _ := only.IPSet()
		destinations.Intersect(set)
	}
	keepOnly(netip.PrefixFrom(from, 0).Masked())
	for _, prefix := range h.spared {
		destinations.RemovePrefix(prefix)
	}
	for _, rule := range h.path {
		out = append(out, rule.Out...)
		for _, t := range rule.Destinations {
			if t.Negated {
				destinations.RemovePrefix(t.Prefix)
			} else {
				keepOnly(t.Prefix)
			}
		}
	}
	return out
}
