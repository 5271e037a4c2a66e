package flows

import (
	"net/netip"

	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Gap judges the flows after a time in which our rules were gone. A keepalive
// would keep a wrong source from that time for ever.
//
// conntrack does not say when a flow began, and one that is older than its
// container's policy must go on. So the state lists the addresses that may have
// such flows, and of theirs only those end that never had an answer.
type Gap struct {
	then, now Owners
	spared    map[netip.Addr]bool
}

// NewGap takes the live records as they were in the gap and as they are, and the
// addresses that had older flows by then.
func NewGap(store *revisions.Store, before, after []*records.Record, older []netip.Addr) Gap {
	g := Gap{then: Between(store, before, before), now: Between(store, after, after), spared: map[netip.Addr]bool{}}
	for _, r := range before {
		for _, addr := range r.Addrs() {
			// An earlier release may have decided a flow otherwise.
			g.spared[addr] = !r.IsCurrent()
		}
	}
	for _, addr := range older {
		g.spared[addr] = true
	}
	return g
}

// Judge reports whether a flow contradicts its container's policy, and if so whether it is from the gap.
func (g Gap) Judge(f conntrack.Flow) (outdated, fromGap bool) {
	if !g.now.Has(f) {
		return false, false
	}
	return true, !f.Answered || !g.spared[f.Original.Source.Addr()] && g.then.Has(f) && !g.mayHaveYielded(f)
}

// mayHaveYielded reports whether another rule has translated a TCP connection, which is
// its right if the first packet had a yieldMark. conntrack does not show that mark. A UDP
// flow can be ended in doubt, since its next packet is decided again.
func (g Gap) mayHaveYielded(f conntrack.Flow) bool {
	source := f.Original.Source.Addr()
	o := g.now[source]
	now, _ := o.judge(f)
	return f.Protocol == policy.TCP && f.Reply.Destination.Addr() != source && o.now.YieldMark != 0 && now.Verdict != policy.Gateway
}
