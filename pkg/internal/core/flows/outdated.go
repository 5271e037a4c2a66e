// Package flows finds the open connections whose source is not the one that
// the policy would give them now. It ends none.
package flows

import (
	"net/netip"
	"slices"
	"sync"

	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Owners holds each container address's policy, as it was and as it is.
type Owners map[netip.Addr]*owner

type owner struct {
	record *records.Record
	// old is nil for a container that has had no rules of ours.
	old, now *policy.Policy
	// flag is all that tells a flow to which release 0.2.0 gave a gateway or an interface.
	flag  uint32
	ipsec func() links.IPsec
}

// Between compares two versions of the same records, which may be equal.
func Between(store *revisions.Store, before, after []*records.Record) Owners {
	owners, ipsec := Owners{}, sync.OnceValue(links.ReadIPsec)
	for i, r := range after {
		now, err := store.PolicyOf(r)
		if err != nil {
			continue
		}
		o := &owner{record: r, old: &now, now: &now, ipsec: ipsec}
		if old, err := store.PolicyOf(before[i]); err == nil {
			o.old = &old
		}
		for _, version := range []*records.Record{before[i], r} {
			if rev, err := store.Of(version); err == nil && (paths.Uses(o.old) || paths.Uses(o.now)) {
				o.flag |= rev.Settings.Egress.Mask.Flag()
			}
		}
		for _, addr := range r.Owned() {
			owners[addr] = o
		}
	}
	return owners
}

// Adopting adds a running container that is about to get its first policy.
func (owners Owners) Adopting(r *records.Record, p *policy.Policy) {
	for _, addr := range r.Owned() {
		owners[addr] = &owner{record: r, now: p, ipsec: sync.OnceValue(links.ReadIPsec)}
	}
}

// Has reports whether a flow contradicts its container's policy.
func (owners Owners) Has(f conntrack.Flow) (outdated bool) {
	if o := owners[f.Original.Source.Addr()]; o != nil {
		_, outdated = o.judge(f)
	}
	return outdated
}

// judge returns what the policy makes of a flow now, and whether the flow contradicts that.
func (o *owner) judge(f conntrack.Flow) (now policy.Decision, outdated bool) {
	flow := policy.Flow{
		Source: f.Original.Source.Addr(), Destination: f.Reply.Source.Addr(), Port: f.Reply.Source.Port(),
		Protocol: f.Protocol, DNATed: f.DNATed,
	}
	if len(o.now.Interfaces) > 0 || o.old != nil && len(o.old.Interfaces) > 0 {
		flow.OutInterface = links.Toward(flow.Destination)
	}
	flow.IPsec = o.ipsec().Covers(flow)
	now = o.now.Decide(o.record.Subject(), flow)
	if o.old != nil {
		outdated = o.differs(f, o.old.Decide(o.record.Subject(), flow), now)
	} else {
		// One that was DNATed and translated may carry a yieldMark.
		outdated = !o.fits(f, now) && (!f.DNATed || f.Reply.Destination.Addr() == flow.Source)
	}
	// A flow to the node itself never passes POSTROUTING.
	return now, outdated && !links.IsLocal(flow.Destination)
}

// ListWith returns those in conntrack, and those among some flows that it does not hold.
func (owners Owners) ListWith(untracked []conntrack.Flow) ([]Group, error) {
	tally := owners.Tally()
	for _, f := range untracked {
		tally.Take(f)
	}
	err := conntrack.Each(func(f conntrack.Flow) { tally.Take(f) })
	return tally.Groups(), err
}

// List is ListWith for a node that tracks all its flows.
func (owners Owners) List() ([]Group, error) { return owners.ListWith(nil) }

func (o *owner) differs(f conntrack.Flow, old, now policy.Decision) bool {
	seen := f.Reply.Destination.Addr()
	if old.Verdict != now.Verdict || old.Allows(seen) != now.Allows(seen) || old.Gateway != now.Gateway || old.Interface != now.Interface || !slices.Equal(old.Ports, now.Ports) {
		// One that does not fit the old verdict was another rule's doing, or is new.
		return o.fits(f, old) || !f.DNATed && !o.fits(f, now)
	}
	// conntrack does not show a yieldMark, which DNATed flows are the ones to carry.
	return (!f.DNATed || now.Verdict == policy.Gateway) && !o.fits(f, now)
}

// fits reports whether the source that the far end sees could come from d.
func (o *owner) fits(f conntrack.Flow, d policy.Decision) bool {
	diverts := d.Gateway != "" || d.Interface != ""
	// Other programs' marks may have our flag, so it counts only where the policy expects it.
	if diverted := egress.LabelOf(f.Labels).Chosen || diverts && f.Mark&o.flag != 0; diverted != diverts {
		return false
	}
	seen := f.Reply.Destination
	inRange := func(r policy.PortRange) bool { return r.First <= seen.Port() && seen.Port() <= r.Last }
	portFits := d.Ports == nil || slices.ContainsFunc(d.Ports, inRange)
	switch d.Verdict {
	case policy.Keep:
		return seen.Addr() == f.Original.Source.Addr()
	case policy.Masquerade:
		return seen.Addr() != f.Original.Source.Addr() && portFits
	case policy.FixedSource:
		return d.Allows(seen.Addr()) && portFits
	default:
		return true
	}
}
