package paths

import (
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/rules/egress"
)

// grace is how long an address may be away, as when its link is set up again, before
// the node gives up the part that goes with it, and with that the open connections.
const grace = 15 * time.Second

// remembering is the node's stack, with the addresses that it is only just without.
type remembering struct {
	egress.Host
	had []netip.Addr
}

func (r remembering) Addresses() []netip.Addr { return slices.Concat(r.had, r.Host.Addresses()) }

func (k *Keeper) realStack() egress.Host {
	if k.host == nil {
		k.host = k.Kernel.Paths().Host()
	}
	return k.host
}

func (k *Keeper) stack() egress.Host {
	had := k.Node.State.Paths.Addresses()
	if k.Reviews {
		had = slices.DeleteFunc(had, func(addr netip.Addr) bool {
			away, isNoted := k.absence(addr)
			return isNoted && k.now().After(away.Until)
		})
	}
	return remembering{k.realStack(), had}
}

// now stands still for one hold of the lock, so that all its answers agree.
func (k *Keeper) now() time.Time {
	if k.began.IsZero() {
		k.began = time.Now().UTC()
	}
	return k.began
}

func (k *Keeper) absence(addr netip.Addr) (away egress.Absence, isNoted bool) {
	if l := k.Node.State.Paths; l != nil {
		if i := slices.IndexFunc(l.Away, func(a egress.Absence) bool { return a.Address == addr }); i >= 0 {
			return l.Away[i], true
		}
	}
	return egress.Absence{Address: addr, Until: k.now().Add(grace)}, false
}

// absences lists those of a layout's addresses that the node lacks. Only a review starts their time.
func (k *Keeper) absences(l *egress.Layout) (all []egress.Absence) {
	relied := slices.Compact(slices.SortedFunc(slices.Values(l.Addresses()), netip.Addr.Compare))
	for _, addr := range relied {
		away, isNoted := k.absence(addr)
		if (isNoted || k.Reviews) && !slices.Contains(k.realStack().Addresses(), addr) {
			all = append(all, away)
		}
	}
	return all
}

// graceIsOver reports whether a review would give up an address.
func (k *Keeper) graceIsOver() bool {
	return slices.ContainsFunc(k.Node.State.Paths.Away, func(a egress.Absence) bool { return k.now().After(a.Until) })
}
