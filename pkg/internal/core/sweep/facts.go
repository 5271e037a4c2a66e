package sweep

import (
	"math"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
)

// facts is the evidence, indexed for the judge's questions.
type facts struct {
	Evidence
	// holders adds to the census each live record's addresses, behind its veth:
	// a VM or gVisor takes them off the link.
	holders   map[netip.Addr][]links.Namespace
	blank     []links.Veth
	byID      map[string][]Container
	byAddress map[netip.Addr][]Container
	// claimants holds the IDs that have rules for each address.
	claimants map[netip.Addr][]string
}

// nowhere is the namespace of a container that the census cannot place.
const nowhere links.Namespace = math.MinInt

func index(e Evidence) facts {
	f := facts{
		Evidence: e, holders: map[netip.Addr][]links.Namespace{},
		byID: map[string][]Container{}, byAddress: map[netip.Addr][]Container{}, claimants: map[netip.Addr][]string{},
	}
	for addr, namespaces := range e.Census.Holders {
		f.holders[addr] = slices.Clone(namespaces)
	}
	named := map[int]bool{}
	for _, c := range e.Containers {
		f.byID[c.ContainerID] = append(f.byID[c.ContainerID], c)
		named[c.Veth] = named[c.Veth] || c.Death == ""
		for _, own := range c.Addresses {
			addr := own.Addr()
			f.byAddress[addr] = append(f.byAddress[addr], c)
			if home := f.namespaceOf(c); c.isWitness() && home != nowhere {
				f.holders[addr] = appendNew(f.holders[addr], home)
			}
		}
	}
	for _, veth := range e.Census.Veths {
		if veth.Empty && !named[veth.Index] {
			f.blank = append(f.blank, veth)
		}
	}
	slices.SortFunc(f.blank, func(a, b links.Veth) int { return a.Index - b.Index })
	for _, c := range e.Claims {
		f.claimants[c.Addr] = appendNew(f.claimants[c.Addr], c.Owner.ContainerID)
	}
	return f
}

func appendNew[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func (f facts) namespaceOf(c Container) links.Namespace {
	if veth, found := f.Census.Veths[c.Veth]; found {
		return veth.Far
	}
	if c.Adding && len(c.Addresses) > 0 && len(f.Census.Holders[c.Addresses[0].Addr()]) == 1 {
		return f.Census.Holders[c.Addresses[0].Addr()][0]
	}
	return nowhere
}

// mayHide reports whether a container may have addresses that the census does not show.
func (f facts) mayHide(c Container) bool {
	home := f.namespaceOf(c)
	return home == nowhere || slices.ContainsFunc(f.blank, func(v links.Veth) bool { return v.Far == home })
}

func (f facts) censusSpeaks(c backend.Claim) bool {
	owns, lacksVeths := func(n Network) bool { return n.mayOwn(c) }, func(n Network) bool { return n.mayOwn(c) && !n.Veths }
	return f.Census.Fault == nil && slices.ContainsFunc(f.Networks, owns) && !slices.ContainsFunc(f.Networks, lacksVeths)
}

// blankVethFor names a veth that could hide the claim's address, or returns "".
func (f facts) blankVethFor(c backend.Claim) string {
	for _, veth := range f.blank {
		isOnBridge := func(n Network) bool { return n.mayOwn(c) && slices.ContainsFunc(n.Bridges, veth.On) }
		if veth.On(f.Direct[c.Addr]) || slices.ContainsFunc(f.Networks, isOnBridge) {
			return veth.Name
		}
	}
	return ""
}

// recordOf returns the claim's own record, a live one if there is; else the zero Container.
func (f facts) recordOf(c backend.Claim) (own Container) {
	for _, r := range f.byID[c.Owner.ContainerID] {
		// Rules of another network's name are the container's too, as under Multus.
		fits := r.has(c.Addr) && (r.Network == c.Owner.Network || r.isWitness())
		if c.Plugin == backend.Ours {
			fits = r.Attachment == c.Owner && (r.has(c.Addr) || !c.Addr.IsValid())
		}
		if fits && !own.isWitness() && (own.ContainerID == "" || r.Death == "" || own.Death != "") {
			own = r
		}
	}
	return own
}

// homesOf returns the witnesses of where the claim's ID is now. On another
// network that ID may be another container's.
func (f facts) homesOf(c backend.Claim) []Container {
	return slices.DeleteFunc(slices.Clone(f.byID[c.Owner.ContainerID]), func(r Container) bool {
		return !r.isWitness() || r.Network != c.Owner.Network && (c.Owner.Network != "" || !within(r.Addresses, c.Addr))
	})
}

// otherWitnesses returns the other containers that are sure to have the claim's address.
func (f facts) otherWitnesses(c backend.Claim) []Container {
	return slices.DeleteFunc(slices.Clone(f.byAddress[c.Addr]), func(r Container) bool {
		return !r.isWitness() || c.IDIsCut || r.ContainerID == c.Owner.ContainerID
	})
}

// leases returns what the certain stores of some networks have for an address.
func (f facts) leases(addr netip.Addr, of func(Network) bool) (found []hostlocal.Lease, stores int) {
	for _, n := range f.Networks {
		if !of(n) {
			continue
		}
		for _, store := range n.Stores {
			stores++
			if lease, leased := store[addr]; leased {
				found = append(found, lease)
			}
		}
	}
	return found, stores
}

// mayName is also true of a lease that is being written, and of one too old to name an interface.
func mayName(c backend.Claim) func(hostlocal.Lease) bool {
	return func(l hostlocal.Lease) bool {
		return l.ContainerID == c.Owner.ContainerID || l.ContainerID == "" || c.IDIsCut || c.Owner.ContainerID == "" && c.Plugin == backend.Ours && l.IfName == ""
	}
}

func (f facts) isLeased(c backend.Claim) bool {
	all, _ := f.leases(c.Addr, func(Network) bool { return true })
	return slices.ContainsFunc(all, mayName(c))
}

func (f facts) leasedToAnother(c backend.Claim) bool {
	found, _ := f.leases(c.Addr, func(n Network) bool { return n.mayOwn(c) })
	return len(found) > 0 && !f.isLeased(c)
}

func (f facts) lacksLease(c backend.Claim) bool {
	_, stores := f.leases(c.Addr, func(n Network) bool { return n.mayOwn(c) && (len(n.Subnets) == 0 || within(n.Subnets, c.Addr)) })
	return stores > 0 && !f.isLeased(c)
}

// heirByLease returns the other container that a lease proves to have the
// address, or "". The lease may be a twin's that has died, so its ID must have
// rules for the address, and no record that shows its death.
func (f facts) heirByLease(c backend.Claim) string {
	found, _ := f.leases(c.Addr, func(n Network) bool { return n.Name == c.Owner.Network })
	if len(found) == 0 || f.isLeased(c) {
		return ""
	}
	heir := found[0].ContainerID
	hasDied := slices.ContainsFunc(f.byAddress[c.Addr], func(r Container) bool { return r.ContainerID == heir && r.Death != "" })
	disputed := slices.ContainsFunc(found, func(l hostlocal.Lease) bool { return l.ContainerID != heir })
	if hasDied || disputed || !slices.Contains(f.claimants[c.Addr], heir) {
		return ""
	}
	return heir
}

// isReturning reports whether the claim's ID has the lease of another address
// that is in use, and no live record yet.
func (f facts) isReturning(c backend.Claim) bool {
	if c.Owner.ContainerID == "" || len(f.homesOf(c)) > 0 {
		return false
	}
	for _, n := range f.Networks {
		for _, leases := range n.Stores {
			for addr, lease := range leases {
				mayBeHeld := len(f.holders[addr]) > 0 || f.Census.Fault != nil
				if n.mayOwn(c) && lease.ContainerID == c.Owner.ContainerID && addr.Is6() && addr != c.Addr && mayBeHeld {
					return true
				}
			}
		}
	}
	return false
}
