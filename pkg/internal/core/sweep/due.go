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

// MayMeetPorts reports whether a new container could meet another's host port, so that its ADD makes the quick check.
func MayMeetPorts(network *records.Network, r *records.Record) bool {
	isWatched := func(addr netip.Addr) bool { return slices.Contains(network.Watched, addr) }
	return r.HostPorts || r.Wrapped || slices.ContainsFunc(r.Addrs(), isWatched)
}

// StillClaimed returns the watched addresses that one of the claims names.
func StillClaimed(watched []netip.Addr, claims []backend.Claim) []netip.Addr {
	claimed := make(map[netip.Addr]bool, len(watched))
	for _, addr := range watched {
		claimed[addr] = false
	}
	for i := range claims {
		if _, isWatched := claimed[claims[i].Addr]; isWatched {
			claimed[claims[i].Addr] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(watched), func(addr netip.Addr) bool { return !claimed[addr] })
}

// IsSuspect picks the claims on a new container's ID, addresses or ports, less
// those that the plugins before us have just made for it. It judges nobody.
func IsSuspect(r *records.Record, ports []backend.HostPort) func(backend.Claim) bool {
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
