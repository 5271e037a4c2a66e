package desired

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Role is a network's last good policy, which makes this node a gateway.
type Role struct {
	Network  string
	Revision *revisions.Revision
}

// Diverting returns the gateway or the interface of each snat entry that has one.
func Diverting(p *policy.Policy) (entries []policy.SNAT) {
	for _, entry := range p.SNAT {
		if entry.Diverts() {
			entries = append(entries, policy.SNAT{Gateway: entry.Gateway, Interface: entry.Interface})
		}
	}
	return entries
}

// Egress lists the stored policies from which the paths are built: the members' by
// their age, and then the roles'.
func (s State) Egress(roles []Role) (sources []egress.Source) {
	of := func(network string, rev *revisions.Revision) *egress.Source {
		i := slices.IndexFunc(sources, func(s egress.Source) bool { return s.Revision == rev.ID })
		if i < 0 {
			i = len(sources)
			sources = append(sources, egress.Source{Network: network, Revision: rev.ID, Settings: &rev.Settings.Egress, ToPorts: rev.Settings.Base.ToPorts})
		}
		return &sources[i]
	}
	for _, m := range s.Members {
		entries := Diverting(&m.Policy)
		// Where gateways are defined, even a container that uses none must be kept from their port.
		if m.Lost != nil || len(entries) == 0 && len(m.Revision.Settings.Egress.Gateways) == 0 {
			continue
		}
		source := of(m.Record.Network, m.Revision)
		for _, entry := range entries {
			isSame := func(known policy.SNAT) bool {
				return known.Gateway == entry.Gateway && known.Interface == entry.Interface
			}
			if !slices.ContainsFunc(source.Entries, isSame) {
				source.Entries = append(source.Entries, entry)
			}
		}
	}
	for _, role := range roles {
		of(role.Network, role.Revision).Current = true
	}
	return sources
}

// SteeringOf returns what a member's kill switch goes by, or nil if it has none. An earlier
// release's rules do not vouch for their container.
func SteeringOf(m inventory.Member, sets *plan.Sets) *plan.Steering {
	if m.Lost != nil || !m.Record.IsCurrent() || !slices.ContainsFunc(m.Policy.SNAT, policy.SNAT.Diverts) {
		return nil
	}
	families := Families(m.Record, &m.Policy)
	if len(families) == 0 {
		return nil
	}
	slices.Sort(families)
	return plan.NewSteering(&m.Policy, m.Record.Subject(), families, plan.Target{Network: m.Record.Network, Names: m.Ranges}, sets)
}

// Steerings returns those of the members, each once.
func (s State) Steerings() (all []*plan.Steering) {
	seen := map[string]bool{}
	for _, m := range s.Members {
		if steering := SteeringOf(m, s.Sets); steering != nil && !seen[steering.ID()] {
			all, seen[steering.ID()] = append(all, steering), true
		}
	}
	return all
}

// Subnets returns the members' own ranges.
func (s State) Subnets() (subnets []netip.Prefix) {
	for _, m := range s.Members {
		for _, own := range m.Record.Addresses {
			subnets = append(subnets, own.Masked())
		}
	}
	return subnets
}

// KeepWaysOut adds to next, which has no slots yet, each way out that only old has.
// It is for a node with rules whose record cannot say which of them they take.
func KeepWaysOut(next, old *egress.Layout) {
	for _, g := range old.Groups {
		if !slices.ContainsFunc(next.Groups, func(known egress.Group) bool { return known.ID == g.ID }) {
			g.Slot = 0
			next.Groups = append(next.Groups, g)
		}
	}
	for _, t := range old.Tunnels {
		if !t.IsServed() && !slices.ContainsFunc(next.Tunnels, func(known egress.Tunnel) bool { return known.VNI == t.VNI && !known.IsServed() }) {
			t.Slot = 0
			next.Tunnels = append(next.Tunnels, t)
		}
	}
	for _, u := range old.Uplinks {
		if u.Slot = 0; !slices.Contains(next.Uplinks, u) {
			next.Uplinks = append(next.Uplinks, u)
		}
	}
	for _, second := range old.SecondLinks {
		if !slices.ContainsFunc(next.SecondLinks, func(known egress.SecondLink) bool { return known.To == second.To }) {
			next.SecondLinks = append(next.SecondLinks, second)
		}
	}
	if len(next.Revisions) == 0 {
		// A layout that is made from no policy is one to remove.
		next.Revisions = old.Revisions
	}
	next.Ends = slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(next.Ends, old.Ends)), netip.Prefix.Compare))
}
