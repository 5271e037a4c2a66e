package policy

import (
	"net/netip"
	"slices"
)

// Container is what the main plugin reported about one attachment.
type Container struct {
	// Addresses holds each address with the length of its subnet.
	Addresses []netip.Prefix
	// Routes holds the destinations of the container's routes.
	Routes []netip.Prefix
	// Relay names the node's link to a user-space network stack, as rootless podman
	// has. Nothing comes back by it to a container's own address.
	Relay string
	// OneOfPool is set where the rules cannot hash, as on iptables. The container then
	// has one address of a pool for all servers, unless the pool rotates.
	OneOfPool bool
}

// A shorter route is a default route in halves, not a cluster range.
const shortestClusterRange = 8

var (
	linkLocal4 = netip.MustParsePrefix("169.254.0.0/16")
	linkLocal6 = netip.MustParsePrefix("fe80::/10")
)

// GroupDestinations returns the multicast and broadcast ranges, which always
// see the container's own address.
func GroupDestinations() []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix("224.0.0.0/4"),
		netip.MustParsePrefix("255.255.255.255/32"),
		netip.MustParsePrefix("ff00::/8"),
	}
}

// BuiltIn returns the ranges that the lowest layer keeps for c: link-local
// ones, and any route that holds one of c's subnets, as flannel's does.
func (p *Policy) BuiltIn(c Container) []netip.Prefix {
	var keep []netip.Prefix
	if !p.MasqLinkLocal {
		keep = append(keep, linkLocal4)
	}
	if !p.MasqLinkLocalIPv6 {
		keep = append(keep, linkLocal6)
	}
	for _, route := range c.Routes {
		holds := func(own netip.Prefix) bool { return route.Bits() <= own.Bits() && route.Contains(own.Addr()) }
		if route.Bits() >= shortestClusterRange && slices.ContainsFunc(c.Addresses, holds) {
			keep = append(keep, route.Masked())
		}
	}
	return keep
}

// BuiltInRanges is BuiltIn as a list.
func (p *Policy) BuiltInRanges(c Container) []Range {
	var ranges []Range
	for _, prefix := range p.BuiltIn(c) {
		ranges = append(ranges, Range{Prefix: prefix})
	}
	return ranges
}
