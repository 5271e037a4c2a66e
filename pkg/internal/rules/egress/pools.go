package egress

import (
	"net/netip"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// OwnPool is Node.Pool for the node itself, if it is one of the group's.
func (g Group) OwnPool(f plan.Family) policy.Pool {
	for _, n := range g.Own {
		if _, served := n.Source(f); served {
			return n.Pool(f)
		}
	}
	return policy.Pool{}
}

// PoolAddress is a fixed address that this node gives the flows of a served tunnel or a group.
// Addr is zero where a group's flows of that Family are masqueraded.
type PoolAddress struct {
	Slot   Slot
	Family plan.Family
	Addr   netip.Addr
}

// RetiredIn returns the addresses that l gives and next does not. Their flows
// must end, though their tunnel or group stays. Either may be nil.
func (l *Layout) RetiredIn(next *Layout) map[PoolAddress]bool {
	retired := map[PoolAddress]bool{}
	l.eachSource(func(source PoolAddress) { retired[source] = true })
	next.eachSource(func(source PoolAddress) { delete(retired, source) })
	return retired
}

func (l *Layout) eachSource(visit func(PoolAddress)) {
	if l == nil {
		return
	}
	for _, f := range l.Families() {
		each := func(slot Slot, pool policy.Pool) {
			for _, addr := range pool.Addresses {
				visit(PoolAddress{slot, f, addr})
			}
		}
		for _, t := range l.Served() {
			each(t.Slot, t.Node.Pool(f))
		}
		for _, g := range l.Groups {
			each(g.Slot, g.OwnPool(f))
			if to, isOwn := g.OwnSource(f); isOwn && !to.IsValid() {
				visit(PoolAddress{Slot: g.Slot, Family: f})
			}
		}
	}
}
