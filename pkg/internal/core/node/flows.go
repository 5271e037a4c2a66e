package node

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// flushOutdatedFlows deletes the conntrack entries that contradict the policy.
// It needs no move to have been made just now, so it can follow a plain sync.
func (n *Node) flushOutdatedFlows(live []*records.Record, before map[names.Key]*records.Record) (int, error) {
	type owner struct {
		container policy.Container
		old, now  policy.Policy
	}
	owners := map[netip.Addr]*owner{}
	for _, r := range live {
		now, err := n.Policy(r)
		if err != nil {
			continue
		}
		o := &owner{container: r.Subject(), old: now, now: now}
		if earlier := before[r.Key()]; earlier != nil {
			if old, err := n.Policy(earlier); err == nil {
				o.old = old
			}
		}
		for _, addr := range r.Owned() {
			owners[addr] = o
		}
	}

	var conn nfnetlink.Conn
	defer conn.Close()
	return conntrack.Delete(&conn, func(f conntrack.Flow) bool {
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
		return outdated(f, o.old.Decide(o.container, flow), o.now.Decide(o.container, flow)) && !links.IsLocal(flow.Destination)
	})
}

func outdated(f conntrack.Flow, old, now policy.Decision) bool {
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
