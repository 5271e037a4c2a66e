// Package owners finds out whose a rule is where the rule does not say: it has
// no comment, or one that was cut short or leaves the network out.
package owners

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
)

// Directory is the names that a rule could stand for. The zero value is empty.
type Directory struct {
	Networks []string

	known     []names.Attachment
	byAddress map[netip.Addr][]names.Attachment
}

// Add notes a container, and an address of it or the zero Addr.
func (d *Directory) Add(a names.Attachment, addr netip.Addr) {
	if d.byAddress == nil {
		d.byAddress = map[netip.Addr][]names.Attachment{}
	}
	d.known = append(d.known, a)
	if addr.IsValid() {
		d.byAddress[addr] = append(d.byAddress[addr], a)
	}
}

// Name completes the claims' owners, and learns from those that are complete. One
// that it cannot name is of no container that is known, unless IDIsCut stays set.
func (d *Directory) Name(claims []backend.Claim) {
	for _, c := range claims {
		if c.Owner.Network != "" && !c.IDIsCut {
			d.Add(c.Owner, c.Addr)
		}
	}
	var hashes map[string]names.Attachment
	for i := range claims {
		switch c := &claims[i]; {
		case c.IDIsCut:
			completeID(c, d.known)
		case c.Owner.ContainerID == "":
			if hashes == nil {
				hashes = d.hashes()
			}
			d.nameByHash(c, hashes)
		case c.Owner.Network == "":
			if j := slices.IndexFunc(d.byAddress[c.Addr], func(a names.Attachment) bool { return a.ContainerID == c.Owner.ContainerID }); j >= 0 {
				c.Owner.Network = d.byAddress[c.Addr][j].Network
			}
		}
	}
}

// hashes tries each container on each network, since a chain that stays
// nameless will count as another's.
func (d *Directory) hashes() map[string]names.Attachment {
	hashes, tried := map[string]names.Attachment{}, map[names.Attachment]bool{}
	for _, a := range d.known {
		for _, network := range d.Networks {
			if a.Network = network; a.ContainerID != "" && !tried[a] {
				tried[a], hashes[string(a.Key())], hashes[a.BridgeChain()], hashes[a.PortmapChain()] = true, a, a, a
			}
		}
	}
	return hashes
}

func (d *Directory) nameByHash(c *backend.Claim, hashes map[string]names.Attachment) {
	if owner, found := hashes[c.Object]; found {
		c.Owner = owner
	} else if i := slices.IndexFunc(d.Networks, names.Key(c.Object).In); i >= 0 && c.Plugin == backend.Ours {
		c.Owner.Network = d.Networks[i]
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
