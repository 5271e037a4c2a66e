package sweep

import (
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// IsOverdue reports whether a DEL should sweep. A sweep reads everything, so the
// hourly one falls to a call for which no container waits.
func IsOverdue(network *records.Network) bool {
	// A clock that was set back must not put it off.
	age := time.Since(network.Swept)
	return network.SweepDue || !network.Swept.IsZero() && (age < 0 || age >= time.Hour)
}

// Outcome is what an ADD has found by looking for suspects.
type Outcome int

const (
	// NotLooked means that it had no reason to.
	NotLooked Outcome = iota
	// NoSuspect means that a sweep would remove nothing that the ADD answers for.
	NoSuspect
	// Due means that it must sweep.
	Due
)

// LookForSuspects is for the ADD of a new attachment, whose record is stored already. It judges
// nobody: it makes a quick check for other plugins' claims on the container's ID, addresses and ports.
func LookForSuspects(node Node, r *records.Record, request Request) Outcome {
	network := node.State.Network(r.Network)
	if network.SweepDue || network.Swept.IsZero() {
		return Due
	}
	isWatched := func(addr netip.Addr) bool { return slices.Contains(network.Watched, addr) }
	if !r.HostPorts && !r.Wrapped && !slices.ContainsFunc(r.Addrs(), isWatched) {
		return NotLooked
	}
	if request.OnlyOurs {
		return NoSuspect
	}
	claims, err := quickCheck(node, r)
	if err != nil {
		return Due
	}
	network.Watched = stillClaimed(network.Watched, claims)
	if slices.ContainsFunc(claims, concerns(r, request.Adding.Ports)) {
		return Due
	}
	// The sweep tries again, and reports the error.
	if completePorts(node.Kernel, r, request) != nil {
		return Due
	}
	return NoSuspect
}

func quickCheck(node Node, r *records.Record) ([]backend.Claim, error) {
	cache := node.Records.Ports(node.State)
	claims, err := node.Kernel.Others().Glance(cache, r.PortmapChain())
	if err != nil {
		return nil, err
	}
	return claims, node.Records.SavePorts(node.State, cache)
}

func stillClaimed(watched []netip.Addr, claims []backend.Claim) []netip.Addr {
	claimed := make(map[netip.Addr]bool, len(watched))
	for _, addr := range watched {
		claimed[addr] = false
	}
	for i := range claims {
		if _, isWatched := claimed[claims[i].Addr]; isWatched {
			claimed[claims[i].Addr] = true
		}
	}
	return slices.DeleteFunc(watched, func(addr netip.Addr) bool { return !claimed[addr] })
}

// concerns picks the claims on a container's ID, addresses or ports, less those
// that the plugins before us have just made for it.
func concerns(r *records.Record, ports []backend.HostPort) func(backend.Claim) bool {
	addrs, bridgeChain, portmapChain := r.Addrs(), r.BridgeChain(), r.PortmapChain()
	return func(c backend.Claim) bool {
		isOwn, onOwnAddress := c.Object == bridgeChain || c.Object == portmapChain || c.MayName(r.ContainerID), slices.Contains(addrs, c.Addr)
		if isOwn && onOwnAddress {
			return c.Port.Port != 0 && !slices.ContainsFunc(ports, c.Port.LeadsLike)
		}
		return isOwn || onOwnAddress || slices.ContainsFunc(ports, func(port backend.HostPort) bool {
			return c.Clashes(backend.Claim{Addr: c.Addr, Port: port})
		})
	}
}
