package sweep

import (
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// A sweep reads everything, which is too slow for each ADD. So an ADD first looks
// for a suspect, in ways that judge nobody: a glance at other plugins' claims for
// its own sake, and once a minute a roll call for the network's.
const rollCallInterval, sweepInterval = time.Minute, time.Hour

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

// LookForSuspects is for the ADD of a new attachment, whose record is stored already.
func LookForSuspects(s *session.Session, r *records.Record, request Request) Outcome {
	network := s.State.Network(r.Network)
	// A clock that was set back must not put anything off.
	isWithin := func(t time.Time, interval time.Duration) bool { return time.Since(t) >= 0 && time.Since(t) < interval }
	needsRollCall := !isWithin(network.Swept, rollCallInterval) && !isWithin(network.RollCalled, rollCallInterval)
	mayInherit := r.HostPorts || r.Wrapped || slices.ContainsFunc(r.Addrs(), func(addr netip.Addr) bool { return slices.Contains(network.Watched, addr) })
	switch {
	case !isWithin(network.Swept, sweepInterval) || needsRollCall && !network.AllRecorded:
		return Due
	case !needsRollCall && !mayInherit:
		return NotLooked
	}
	var claims []backend.Claim
	if !request.OnlyOurs {
		var err error
		if claims, err = glance(s, r); err != nil {
			return Due
		}
		network.Watched = stillClaimed(network.Watched, claims)
	}
	if mayInherit && slices.ContainsFunc(claims, concerns(r, request.Adding.Ports)) || needsRollCall && !callRoll(s, network, claims) {
		return Due
	}
	// The sweep tries again, and reports the error.
	if completePorts(s, r, request) != nil {
		return Due
	}
	return NoSuspect
}

func glance(s *session.Session, r *records.Record) ([]backend.Claim, error) {
	cache := s.Host.Records.Ports(s.State)
	claims, err := s.Kernel.Others().Glance(cache, r.PortmapChain())
	if err != nil {
		return nil, err
	}
	return claims, s.Host.Records.SavePorts(s.State, cache)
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

// callRoll reports whether every record has a veth that still exists, and every
// claim such a record.
func callRoll(s *session.Session, network *records.Network, claims []backend.Claim) bool {
	roll, usual := s.Host.Records.Roll()
	if !usual {
		return false
	}
	veths := make([]links.Link, 0, len(roll))
	for _, r := range roll {
		if r.HostLink == (links.Link{}) || r.Dead || r.BootID != s.State.BootID || s.Liveness.Elsewhere(r) != nil {
			return false
		}
		veths = append(veths, r.HostLink)
	}
	if s.Host.Stack.AnyGone(veths) {
		return false
	}
	watched := slices.Clone(network.Watched)
	for _, c := range claims {
		r := roll[c.Addr]
		switch {
		case r == nil:
			return false
		case c.MayName(r.ContainerID):
		case c.Plugin == backend.Portmap && c.Object != r.PortmapChain(), c.Plugin == backend.Bridge && c.Object != r.BridgeChain():
			return false
		}
		if c.Plugin == backend.Portmap && r.Network == network.Name && !r.HostPorts && !r.Wrapped {
			watched = append(watched, c.Addr)
		}
	}
	slices.SortFunc(watched, netip.Addr.Compare)
	network.RollCalled, network.Watched = time.Now().UTC(), slices.Compact(watched)
	return true
}
