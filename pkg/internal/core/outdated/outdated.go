// Package outdated finds the open connections whose source is not the one that
// the policy would give them now.
package outdated

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Flows holds each container address's policy, as it was and as it is.
type Flows map[netip.Addr]*owner

type owner struct {
	container policy.Container
	old, now  policy.Policy
}

// Between compares two versions of the same records, which may be equal.
func Between(store *revisions.Store, before, after []*records.Record) Flows {
	owners := Flows{}
	for i, r := range after {
		now, err := store.PolicyOf(r)
		if err != nil {
			continue
		}
		o := &owner{container: r.Subject(), old: now, now: now}
		if old, err := store.PolicyOf(before[i]); err == nil {
			o.old = old
		}
		for _, addr := range r.Owned() {
			owners[addr] = o
		}
	}
	return owners
}

// Has reports whether a flow contradicts its container's policy.
func (owners Flows) Has(f conntrack.Flow) bool {
	o := owners[f.Original.Source.Addr()]
	if o == nil {
		return false
	}
	flow := policy.Flow{
		Source: f.Original.Source.Addr(), Destination: f.Reply.Source.Addr(), Port: f.Reply.Source.Port(),
		Protocol: f.Protocol, DNATed: f.DNATed,
	}
	if len(o.old.Interfaces)+len(o.now.Interfaces) > 0 {
		flow.OutInterface = links.Toward(flow.Destination)
	}
	// A flow to the node itself never passes POSTROUTING.
	return differs(f, o.old.Decide(o.container, flow), o.now.Decide(o.container, flow)) && !links.IsLocal(flow.Destination)
}

// Flush deletes them from conntrack, and returns their number.
func (owners Flows) Flush() (int, error) {
	var conn nfnetlink.Conn
	defer conn.Close()
	return conntrack.Delete(&conn, owners.Has)
}

func differs(f conntrack.Flow, old, now policy.Decision) bool {
	if old.Verdict != now.Verdict || old.To != now.To || !slices.Equal(old.Ports, now.Ports) {
		// One that does not fit the old verdict was another rule's doing, or is new.
		return fits(f, old) || !f.DNATed && !fits(f, now)
	}
	// conntrack does not show a yieldMark, which DNATed flows are the ones to carry.
	return !f.DNATed && !fits(f, now)
}

// fits reports whether the source that the far end sees could come from d.
func fits(f conntrack.Flow, d policy.Decision) bool {
	seen := f.Reply.Destination
	inRange := func(r policy.PortRange) bool { return r.First <= seen.Port() && seen.Port() <= r.Last }
	portFits := d.Ports == nil || slices.ContainsFunc(d.Ports, inRange)
	switch d.Verdict {
	case policy.Keep:
		return seen.Addr() == f.Original.Source.Addr()
	case policy.Masquerade:
		return seen.Addr() != f.Original.Source.Addr() && portFits
	case policy.FixedSource:
		return seen.Addr() == d.To && portFits
	default:
		return true
	}
}
