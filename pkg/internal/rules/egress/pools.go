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
type PoolAddress struct {
	Slot Slot
	Addr netip.Addr
}

// RetiredIn returns the addresses of l's pools that next no longer gives. Their flows
// must end, though their tunnel stays. Either may be nil.
func (l *Layout) RetiredIn(next *Layout) map[PoolAddress]bool {
	retired := map[PoolAddress]bool{}
	l.eachPool(func(slot Slot, pool policy.Pool) {
		for _, addr := range pool.Addresses {
			if pool.IsPlural() {
				retired[PoolAddress{slot, addr}] = true
			}
		}
	})
	next.eachPool(func(slot Slot, pool policy.Pool) {
		for _, addr := range pool.Addresses {
			delete(retired, PoolAddress{slot, addr})
		}
	})
	return retired
}

func (l *Layout) eachPool(visit func(Slot, policy.Pool)) {
	if l == nil {
		return
	}
	for _, f := range l.Families() {
		for _, t := range l.Served() {
			visit(t.Slot, t.Node.Pool(f))
		}
		for _, g := range l.Groups {
			visit(g.Slot, g.OwnPool(f))
		}
	}
}
