package sweep

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/owners"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
)

// Evidence is all that the judge knows of the node. It must be gathered after
// the claims were read: a plugin gives a container its address before any rule,
// so it then shows every container whose ADD is under way.
type Evidence struct {
	Request
	// Claims holds all that were read, whether or not they are to be judged.
	Claims     []backend.Claim
	Containers []Container
	Networks   []Network
	Census     links.Census
	// Direct holds the link that leads to each address, if a veth is empty.
	Direct map[netip.Addr]int
	// Answers has the addresses that were probed.
	Answers map[netip.Addr]bool
}

// Container is what a record says.
type Container struct {
	names.Attachment
	Addresses []netip.Prefix
	// Death is "" for a live record.
	Death   string
	Deleted bool
	// Veth is the index of its link, or 0 if it names none.
	Veth int
	// Adding is set for the container whose ADD this is.
	Adding bool
	// InFlux is set while the runtime makes or removes its interface.
	InFlux bool
}

func (c Container) has(addr netip.Addr) bool {
	return slices.ContainsFunc(c.Addresses, func(own netip.Prefix) bool { return own.Addr() == addr })
}

// isWitness reports whether the container is sure to run. A record with no veth
// looks live for as long as anyone has its address.
func (c Container) isWitness() bool { return c.Death == "" && (c.Veth != 0 || c.Adding) }

// Network is what is known of a network, and not merely guessed.
type Network struct {
	Name    string
	Veths   bool
	Subnets []netip.Prefix
	Bridges []int
	// Stores holds the leases of each certain store.
	Stores map[hostlocal.Store]map[netip.Addr]hostlocal.Lease
}

func within(subnets []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(subnets, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// mayOwn reports whether the network is the claim's, or could be.
func (n Network) mayOwn(c backend.Claim) bool {
	return c.Owner.Network == n.Name || c.Owner.Network == "" && within(n.Subnets, c.Addr)
}

// holdsLeasedAddress reports whether a namespace holds an address that is leased to the ID.
func (e Evidence) holdsLeasedAddress(id string) bool {
	for _, n := range e.Networks {
		for _, leases := range n.Stores {
			for addr, lease := range leases {
				if id != "" && lease.ContainerID == id && len(e.Census.Holders[addr]) > 0 {
					return true
				}
			}
		}
	}
	return false
}

// directory lists every container that the evidence names.
func (e Evidence) directory() *owners.Directory {
	d := &owners.Directory{}
	for _, c := range e.Containers {
		for _, own := range c.Addresses {
			d.Add(c.Attachment, own.Addr())
		}
	}
	for _, n := range e.Networks {
		d.Networks = append(d.Networks, n.Name)
		for _, leases := range n.Stores {
			for addr, lease := range leases {
				d.Add(names.Attachment{Network: n.Name, ContainerID: lease.ContainerID, IfName: lease.IfName}, addr)
			}
		}
	}
	for _, valid := range e.Valid {
		d.Add(names.Attachment{ContainerID: valid.ContainerID, IfName: valid.IfName}, netip.Addr{})
	}
	d.Add(names.Attachment{ContainerID: e.Only}, netip.Addr{})
	return d
}
