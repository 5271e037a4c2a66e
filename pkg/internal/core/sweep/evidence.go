package sweep

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
)

// Evidence is all that the judge knows of the node. It must be gathered after
// the claims were read: a plugin gives a container its address before any rule,
// so it then shows every container whose ADD is under way.
type Evidence struct {
	Request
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

// attribute completes the names of claims whose rules do not give them. One
// that it cannot name is of no container that is known, unless IDIsCut stays set.
func (e *Evidence) attribute(claims []backend.Claim, known []names.Attachment) {
	byAddress := map[netip.Addr][]names.Attachment{}
	note := func(a names.Attachment, addr netip.Addr) {
		known, byAddress[addr] = append(known, a), append(byAddress[addr], a)
	}
	for _, c := range e.Containers {
		for _, own := range c.Addresses {
			note(c.Attachment, own.Addr())
		}
	}
	for _, n := range e.Networks {
		for _, leases := range n.Stores {
			for addr, lease := range leases {
				note(names.Attachment{Network: n.Name, ContainerID: lease.ContainerID, IfName: lease.IfName}, addr)
			}
		}
		known = append(known, names.Attachment{Network: n.Name, ContainerID: e.Only})
	}
	for _, valid := range e.Valid {
		known = append(known, names.Attachment{Network: e.Network, ContainerID: valid.ContainerID, IfName: valid.IfName})
	}
	for _, c := range claims {
		if c.Owner.Network != "" && !c.IDIsCut {
			note(c.Owner, c.Addr)
		}
	}

	var hashes map[string]names.Attachment
	for i := range claims {
		switch c := &claims[i]; {
		case c.IDIsCut:
			completeID(c, known)
		case c.Owner.ContainerID == "":
			if hashes == nil {
				hashes = e.hashesOf(known)
			}
			e.nameByHash(c, hashes)
		case c.Owner.Network == "":
			if j := slices.IndexFunc(byAddress[c.Addr], func(a names.Attachment) bool { return a.ContainerID == c.Owner.ContainerID }); j >= 0 {
				c.Owner.Network = byAddress[c.Addr][j].Network
			}
		}
	}
}

// hashesOf tries each container on each network, since a chain that stays
// nameless will count as another's.
func (e *Evidence) hashesOf(known []names.Attachment) map[string]names.Attachment {
	hashes, tried := map[string]names.Attachment{}, map[names.Attachment]bool{}
	for _, a := range known {
		for _, n := range e.Networks {
			if a.Network = n.Name; a.ContainerID != "" && !tried[a] {
				tried[a], hashes[string(a.Key())], hashes[a.BridgeChain()], hashes[a.PortmapChain()] = true, a, a, a
			}
		}
	}
	return hashes
}

func (e *Evidence) nameByHash(c *backend.Claim, hashes map[string]names.Attachment) {
	if owner, found := hashes[c.Object]; found {
		c.Owner = owner
	} else if i := slices.IndexFunc(e.Networks, func(n Network) bool { return names.Key(c.Object).In(n.Name) }); i >= 0 && c.Plugin == backend.Ours {
		c.Owner.Network = e.Networks[i].Name
	}
}

// completeID takes the one known ID with that start. If none has it, the start
// serves as well as the ID.
func completeID(c *backend.Claim, known []names.Attachment) {
	start, id := c.Owner.ContainerID, c.Owner.ContainerID
	for _, a := range known {
		if len(a.ContainerID) > len(start) && a.ContainerID[:len(start)] == start && a.ContainerID != id {
			if id != start {
				return
			}
			id = a.ContainerID
		}
	}
	// A short start could fit the holder's ID by chance.
	const shortestUsefulStart = 12
	if len(start) >= shortestUsefulStart {
		c.Owner.ContainerID, c.IDIsCut = id, false
	}
}
