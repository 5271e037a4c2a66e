// Package gap ends the flows that began with the wrong source while our rules
// were gone. A keepalive would otherwise keep that source for ever.
//
// conntrack does not say when a flow began, and one that is older than its
// container's policy must go on. So the state lists the addresses that may have
// such flows, and of theirs only those end that never had an answer.
package gap

import (
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/records"
)

// NoteAdded is for an ADD, after which a container has older flows if it was running.
func NoteAdded(state *records.State, r *records.Record, wasRunning bool) {
	state.OlderFlows = slices.DeleteFunc(state.OlderFlows, func(addr netip.Addr) bool { return slices.Contains(r.Addrs(), addr) })
	if wasRunning {
		state.OlderFlows = append(state.OlderFlows, r.Addrs()...)
	}
}

// Close comes after a repair, and does nothing if the session has made none.
func Close(s *session.Session) {
	if s.Rules.Repaired {
		all, _, _ := s.Host.Records.All()
		live := s.Liveness.Live(all)
		Review(s, live, live)
	}
}

// Review is Close for a sync, which may have moved the records from before to
// after. It also finds out anew which addresses have older flows.
func Review(s *session.Session, before, after []*records.Record) {
	spared, moved := map[netip.Addr]bool{}, false
	for i, r := range before {
		moved = moved || r != after[i]
		for _, addr := range r.Addrs() {
			// An earlier release may have decided a flow otherwise.
			spared[addr] = !r.IsCurrent()
		}
	}
	for _, addr := range s.State.OlderFlows {
		spared[addr] = true
	}
	if !s.Rules.Repaired && !moved && len(s.State.OlderFlows) == 0 {
		return
	}
	then, now := outdated.Between(s.Host.Revisions, before, before), outdated.Between(s.Host.Revisions, after, after)
	repaired, older := s.Rules.Repaired, map[netip.Addr]bool{}
	s.Kernel.ForgetFlows(func(f conntrack.Flow) bool {
		if !now.Has(f) {
			return false
		}
		source := f.Original.Source.Addr()
		if repaired && (!f.Answered || !spared[source] && then.Has(f)) {
			return true
		}
		older[source] = true
		return false
	})
	s.Kernel.AwaitFlows()
	s.State.OlderFlows = slices.SortedFunc(maps.Keys(older), netip.Addr.Compare)
}
