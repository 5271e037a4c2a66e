package records

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/links"
)

// Liveness tells which records are of running containers.
type Liveness struct {
	State *State
	Stack links.Stack

	netNS  uint64
	census *links.Census
}

// NewLiveness returns the liveness of this boot, as seen from the caller's network namespace.
func NewLiveness(state *State, stack links.Stack) *Liveness {
	return &Liveness{State: state, Stack: stack, netNS: stack.Namespace()}
}

// Stamp marks a record as made here and now.
func (l *Liveness) Stamp(r *Record) { r.BootID, r.NetNS = l.State.BootID, l.netNS }

// Elsewhere returns why a record cannot be judged from here, or nil. From
// another namespace every container's link looks gone, and every rule missing.
func (l *Liveness) Elsewhere(r *Record) error {
	home := cmp.Or(r.NetNS, l.State.NetNS)
	if r.BootID != l.State.BootID || home == 0 || l.netNS == 0 || home == l.netNS {
		return nil
	}
	return fmt.Errorf("%s was added in network namespace %d, and this is %d; run the command there (nsenter, or hostNetwork: true)",
		r.Attachment, home, l.netNS)
}

// AtHome refuses a caller in whose namespace none of this boot's containers was added.
func (l *Liveness) AtHome(all []*Record) (err error) {
	for _, r := range all {
		if r.BootID == l.State.BootID {
			if err = l.Elsewhere(r); err == nil {
				return nil
			}
		}
	}
	return err
}

// Death returns what shows that a record's container is gone, or "".
func (l *Liveness) Death(r *Record) string {
	linkless := r.HostLink == links.Link{}
	switch {
	case r.BootID != l.State.BootID:
		return "its record is from an earlier boot"
	case r.Dead:
		return "its DEL has been called"
	case l.Elsewhere(r) != nil:
		return ""
	case l.Stack.Gone(r.HostLink) && !r.IsInFlux():
		return "its link " + r.HostLink.Name + " no longer exists"
	case linkless && !r.Follows && len(r.Lost) > 0 && len(r.Owned()) == 0:
		return "its address " + r.Lost[0].String() + " was given to another container"
	case r.IsInFlux():
		return ""
	case r.AwaitsLink && !slices.ContainsFunc(r.Addrs(), l.mayBeHeld):
		return "its interface was never made"
	case linkless && len(r.Addresses) > 0 && l.usesVeths(r.Network) && !slices.ContainsFunc(r.Addrs(), l.mayBeHeld):
		return "no namespace holds its address"
	}
	return ""
}

// IsLive reports whether a record's container runs, and does so in this namespace.
func (l *Liveness) IsLive(r *Record) bool { return l.Elsewhere(r) == nil && l.Death(r) == "" }

// Live returns the live ones among some records, in their order.
func (l *Liveness) Live(all []*Record) []*Record {
	return slices.DeleteFunc(slices.Clone(all), func(r *Record) bool { return !l.IsLive(r) })
}

// TakeCensus returns a new census, by which records with no link are judged from now on.
func (l *Liveness) TakeCensus() links.Census {
	census := l.Stack.Census()
	l.census = &census
	return census
}

func (l *Liveness) usesVeths(network string) bool {
	return slices.ContainsFunc(l.State.Networks, func(n *Network) bool { return n.Name == network && n.Veths })
}

func (l *Liveness) mayBeHeld(addr netip.Addr) bool {
	if l.census == nil {
		l.TakeCensus()
	}
	if l.census.Fault != nil || len(l.census.Holders[addr]) > 0 {
		return true
	}
	link := l.Stack.Direct(addr)
	for _, veth := range l.census.Veths {
		if veth.Empty && veth.On(link) {
			return true
		}
	}
	return false
}
