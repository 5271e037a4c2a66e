package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

// outcome is how another masquerader fares against our exemptions.
type outcome int

const (
	loses outcome = iota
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
	case sameTable && h[0].AheadOfUs:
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

// stake is a connection whose source our early rules choose, and that a rival's rules may take first.
type stake struct {
	member
	due netip.Addr
	// pool holds the others that would do.
	pool policy.Pool
	hits []hit
}

// stakesIn picks a few connections to trace for each distinct policy and subnet.
func (e *exam) stakesIn(base backend.BaseChain) (stakes []stake) {
	const mostKinds, mostOfKind, most = 64, 4, 32
	kinds, done := map[string]bool{}, map[string]bool{}
	for _, m := range e.members {
		ahead := m.translationsAhead(base)
		if ahead == nil {
			continue
		}
		samples := m.samples(destinationsOf(ahead))
		kind := fmt.Sprint(m.subnet, m.record.Backend, samples)
		if kinds[kind] || len(kinds) == mostKinds {
			continue
		}
		kinds[kind] = true
		// Later policies share most ranges with the first two, which are one for each family.
		limit := len(stakes) + 1
		if len(kinds) <= 2 {
			limit = len(stakes) + mostOfKind
		}
		for _, to := range samples {
			id := fmt.Sprint(m.subnet, m.record.Backend, to)
			if done[id] || len(stakes) == min(limit, most) {
				continue
			}
			s := stake{member: m, due: m.due(base, to, 0), pool: m.decide(to, 0).Pool}
			s.to, s.out = to, m.wayOut(to)
			s.hits = s.translationsAhead(base)
			if s.due.IsValid() && s.out != "" && s.hits != nil {
				stakes, done[id] = append(stakes, s), true
			}
		}
	}
	return stakes
}

func (m member) translationsAhead(base backend.BaseChain) []hit {
	hits := slices.DeleteFunc(translations(m.sender, base), func(h hit) bool { return m.orderOf(base, h) == loses })
	if len(hits) == 0 {
		return nil
	}
	return hits
}

func destinationsOf(hits []hit) (named []netip.Prefix) {
	for _, rule := range slices.Concat(hits...) {
		if rule.Destination.IsValid() {
			named = appendNew(named, rule.Destination)
		}
	}
	return named
}

func (s stake) allows(source netip.Addr) bool { return source == s.due || s.pool.Has(source) }

// takenBy returns the rule that gave a trace another source than the due one, or nil.
func (s stake) takenBy(base backend.BaseChain, j tracer.Journey) hit {
	seen := j.Source.Addr()
	if j.Reached != tracer.Left || j.Destination.Addr() != s.to || s.member.due(base, s.to, j.Mark) != s.due || s.allows(seen) || seen == s.addr {
		return nil
	}
	if i := slices.IndexFunc(s.hits, func(h hit) bool { return h.isNamedBy(j.SNAT, base) }); i >= 0 {
		return s.hits[i]
	}
	return nil
}

// due returns the source that an exemption or an snat entry gives, if a chain could take that connection.
func (m member) due(base backend.BaseChain, to netip.Addr, mark uint32) netip.Addr {
	d := m.decide(to, mark)
	if d.Verdict == policy.Keep && d.Layer != "" && !m.bindsAhead(base) {
		return m.addr
	}
	return dueOf(d, netip.Addr{})
}

// samples returns both ends of the first ranges in each of the policy's lists, and of those that rules name.
func (m member) samples(named []netip.Prefix) (addrs []netip.Addr) {
	const most = 32
	p := m.policy
	var fixed []netip.Prefix
	for _, entry := range p.SNAT {
		fixed = append(fixed, entry.Destinations[:min(len(entry.Destinations), most)]...)
	}
	prefixes := slices.Concat(named[:min(len(named), most)], fixed[:min(len(fixed), most)])
	for _, list := range [][]policy.Range{p.Request.Keep, p.Workload.Keep, p.Network.Keep, p.Pods, p.BuiltInRanges(m.record.Subject())} {
		for _, r := range list[:min(len(list), most)] {
			prefixes = append(prefixes, r.Prefix)
		}
	}
	addrs = []netip.Addr{trace.Anywhere(m.addr)}
	for _, prefix := range prefixes {
		first, last := prefix.Addr(), netipx.PrefixLastIP(prefix)
		if first.BitLen()-prefix.Bits() > 1 {
			first, last = first.Next(), last.Prev() // the very ends may be a link's own addresses
		}
		addrs = append(addrs, last, first)
	}
	// A trace to a neighbour needs one that is there.
	return slices.DeleteFunc(slices.Compact(addrs), func(to netip.Addr) bool {
		return to.Is4() != m.addr.Is4() || !to.IsGlobalUnicast() || m.subnet.Contains(to)
	})
}
