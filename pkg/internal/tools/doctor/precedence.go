package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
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

// stake is a connection whose source our early rules choose, and that a rival may take first.
type stake struct {
	member
	order outcome
	// seen is the source that a trace left with, if there was one.
	seen, due netip.Addr
	// certain is set if every match on the way to the rival's rule was understood.
	certain bool
}

// gravity puts a doubt below a trace that was spared, and that below a rule that surely takes.
func (s stake) gravity() int {
	switch {
	case s.isLost():
		return 4
	case s.seen.IsValid():
		return 2
	case s.certain:
		return 3
	case s.to.IsValid():
		return 1
	}
	return 0
}

func (s stake) isLost() bool { return s.seen.IsValid() && s.seen != s.due }

// try traces, for each distinct policy and subnet, the exempt addresses that a rival's rules may
// reach. It returns the gravest outcome, and the number of addresses that it looked at.
func (e *exam) try(base backend.BaseChain, r *rival) (worst stake, tried int) {
	const mostKinds = 64
	kinds, done := map[string]bool{}, map[string]bool{}
	for _, m := range r.ahead {
		samples := m.samples(r.named)
		kind := fmt.Sprint(m.subnet, m.record.Backend, samples)
		if kinds[kind] || len(kinds) == mostKinds || worst.isLost() {
			continue
		}
		kinds[kind] = true
		// Later policies share most ranges with the first two, which are one for each family.
		traces := 1
		if len(kinds) <= 2 {
			traces = 4
		}
		for _, to := range samples {
			id := fmt.Sprint(m.subnet, m.record.Backend, to)
			if done[id] || traces == 0 {
				continue
			}
			s, isExempt := r.stakeOf(m, base, to)
			done[id] = isExempt
			if isExempt {
				tried++
			}
			if s.order == loses {
				continue
			}
			traces--
			s.seen = e.sourceOf(base, s)
			if s.gravity() > worst.gravity() {
				worst = s
			}
		}
	}
	return worst, tried
}

// stakeOf returns a connection, whose order is loses unless it may reach one of the rival's rules.
func (r *rival) stakeOf(m member, base backend.BaseChain, to netip.Addr) (s stake, isExempt bool) {
	s = stake{member: m, due: m.due(base, to, 0)}
	s.to, s.out = to, m.wayOut(to)
	if !s.due.IsValid() || s.out == "" {
		return s, false
	}
	for _, h := range translations(s.sender, base) {
		if s.order == loses && slices.Contains(r.removals, h.rule().Remove) {
			s.order, s.certain = m.orderOf(base, h), r.understood && h.isUnderstood()
		}
	}
	return s, true
}

// sourceOf returns the source that a trace leaves with, if that is the due one or a chain's doing.
func (e *exam) sourceOf(base backend.BaseChain, s stake) netip.Addr {
	j := e.probe(s.member, s.to)
	if j == nil || j.Reached != tracer.Left || j.Destination.Addr() != s.to || s.member.due(base, s.to, j.Mark) != s.due {
		return netip.Addr{}
	}
	if seen := j.Source.Addr(); seen == s.due || seen != s.addr && isOf(j.SNAT, base) {
		return seen
	}
	return netip.Addr{}
}

// due returns the source that an exemption or an snat entry gives, if a chain could take that connection.
func (m member) due(base backend.BaseChain, to netip.Addr, mark uint32) netip.Addr {
	d := m.decide(to, mark)
	if d.Verdict == policy.Keep && d.Layer != "" && !m.bindsAhead(base) {
		return m.addr
	}
	return d.To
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
	addrs = []netip.Addr{anywhere(m.addr)}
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
