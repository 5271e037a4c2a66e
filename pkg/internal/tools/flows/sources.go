package flows

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// sources remembers, of each translated source, whether masquerade gives that address.
type sources map[netip.Addr]bool

func (s sources) canMasquerade(seen, far netip.Addr) bool {
	can, known := s[seen]
	if !known {
		can = isRouteSource(seen, far) || isPrimary(seen)
		s[seen] = can
	}
	return can
}

// isRouteSource covers an uplink with no address of its own, which borrows one.
func isRouteSource(addr, far netip.Addr) bool {
	routes, err := netlink.RouteGet(far.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Src.Equal(addr.AsSlice())
}

// isPrimary reports whether a link has the address for its own traffic, and not as a spare.
func isPrimary(addr netip.Addr) bool {
	all, err := netlink.AddrList(nil, nl.GetIPFamily(addr.AsSlice()))
	if err != nil {
		return true // masquerade is the usual case
	}
	hasEarlier := map[int]bool{}
	for _, a := range all {
		if a.IP.Equal(addr.AsSlice()) {
			bits, size := a.Mask.Size()
			isExtra := addr.Is4() && bits == size && hasEarlier[a.LinkIndex]
			isSecondary := addr.Is4() && a.Flags&unix.IFA_F_SECONDARY != 0 // for IPv6 that bit means temporary
			return !isExtra && !isSecondary && a.Flags&unix.IFA_F_DEPRECATED == 0
		}
		hasEarlier[a.LinkIndex] = true
	}
	return false
}
