// Package foreign finds and removes the per-container rules of the bridge and
// portmap plugins. ptp's ipMasq makes the same rules as bridge's.
package foreign

import (
	"crypto/sha512"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/policy"
)

// The plugins whose rules are known.
const (
	Bridge  = "bridge"
	Portmap = "portmap"
)

// Rules is what one plugin holds for one container in one place.
type Rules struct {
	Plugin  string
	RuleSet backend.RuleSet
	// Chain is the container's own chain in iptables, and a table in nftables.
	Chain string
	// Network and ContainerID are empty where the rules do not give them.
	Network, ContainerID string
	// Guessed is set if only an address ties the rules to their network.
	Guessed   bool
	Addresses []netip.Addr
	// HostPorts lists the ports that portmap's rules take.
	HostPorts []HostPort

	// idIsCut is set if ContainerID is only the start of the ID.
	idIsCut bool
	nft     []nft.Rule
}

// HostPort is a port of the node that leads to a container.
type HostPort struct {
	Protocol policy.Protocol
	Port     uint16
}

func hexHash(text string, n int) string {
	sum := sha512.Sum512([]byte(text))
	return hex.EncodeToString(sum[:])[:n]
}

const (
	bridgePrefix, portmapPrefix = "CNI-", "CNI-DN-"
	chainNameLen                = 28
)

// ChainName returns the iptables chain that a plugin makes for a container.
func ChainName(plugin, network, containerID string) string {
	prefix := bridgePrefix
	if plugin == Portmap {
		prefix = portmapPrefix
	}
	return prefix + hexHash(network+containerID, chainNameLen-len(prefix))
}

func (r *Rules) addAddress(addr netip.Addr) {
	if addr.IsValid() && !addr.IsLoopback() && !slices.Contains(r.Addresses, addr) {
		r.Addresses = append(r.Addresses, addr)
	}
}

// Network is what is known of a network, to recognise rules that do not name it.
type Network struct {
	Name    string
	IDs     []string
	Subnets []netip.Prefix
}

// Claim returns the rules that belong to the network, with their owners.
func (n Network) Claim(all []Rules) []Rules {
	var owners map[string]string
	var claimed []Rules
	for _, r := range all {
		switch {
		case r.Network == n.Name && r.idIsCut:
			r.ContainerID = n.complete(r.ContainerID)
		case r.Network != "":
		case r.ContainerID != "":
			// portmap's nftables rules give the ID alone.
			inSubnet := func(p netip.Prefix) bool { return slices.ContainsFunc(r.Addresses, p.Contains) }
			if slices.ContainsFunc(n.Subnets, inSubnet) {
				r.Network, r.Guessed = n.Name, true
			}
		default:
			if owners == nil {
				owners = n.chainOwners()
			}
			if id, known := owners[r.Chain]; known {
				r.Network, r.ContainerID = n.Name, id
			}
		}
		if r.Network == n.Name {
			claimed = append(claimed, r)
		}
	}
	return claimed
}

func (n Network) chainOwners() map[string]string {
	owners := make(map[string]string, 2*len(n.IDs))
	for _, id := range n.IDs {
		owners[ChainName(Bridge, n.Name, id)], owners[ChainName(Portmap, n.Name, id)] = id, id
	}
	return owners
}

// complete returns the one known ID with that start. If none has it, the start
// serves as well as the ID; if several do, the owner is unknown.
func (n Network) complete(start string) string {
	id := start
	for _, known := range n.IDs {
		if strings.HasPrefix(known, start) && known != id {
			if id != start {
				return ""
			}
			id = known
		}
	}
	return id
}

// SameAs reports whether both stand for the same rules, claimed or not.
func (r Rules) SameAs(other Rules) bool {
	return r.RuleSet == other.RuleSet && r.Chain == other.Chain && slices.Equal(r.Addresses, other.Addresses) &&
		(r.nft == nil || r.ContainerID == other.ContainerID)
}
