package explain

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// way is how the node would forward a connection. It is zero if it has no route.
type way struct {
	// local is set when the destination is the node itself.
	local  bool
	device string
	// masqueradeAs is the address that MASQUERADE would take on that device.
	masqueradeAs netip.Addr
}

// findWay asks the kernel's routing table. It sends nothing.
func findWay(from, to netip.Addr, mark uint32) way {
	route, ok := forwardingRoute(from, to, mark)
	if !ok || route.Type == unix.RTN_LOCAL {
		return way{local: ok}
	}
	link, err := netlink.LinkByIndex(route.LinkIndex)
	if err != nil {
		return way{}
	}
	w := way{device: link.Attrs().Name}
	if to.Is4() {
		w.masqueradeAs = primaryAddress(link, route, to)
	} else if own, ok := lookUp(to, &netlink.RouteGetOptions{OifIndex: route.LinkIndex, Mark: mark}); ok {
		w.masqueradeAs, _ = netip.AddrFromSlice(own.Src)
	}
	return w
}

// forwardingRoute heeds routing rules that select by source. A container that
// does not exist cannot be asked about in that way, so it gets the node's route.
func forwardingRoute(from, to netip.Addr, mark uint32) (netlink.Route, bool) {
	if back, ok := lookUp(from, nil); ok {
		if route, ok := lookUp(to, &netlink.RouteGetOptions{SrcAddr: from.AsSlice(), IifIndex: back.LinkIndex, Mark: mark}); ok {
			return route, true
		}
	}
	return lookUp(to, &netlink.RouteGetOptions{Mark: mark})
}

func lookUp(to netip.Addr, options *netlink.RouteGetOptions) (netlink.Route, bool) {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), options)
	if err != nil || len(routes) == 0 {
		return netlink.Route{}, false
	}
	return routes[0], true
}

// primaryAddress chooses as IPv4's MASQUERADE does, which ignores a route's src:
// the link's address on the next hop's subnet, else its first, else the node's.
func primaryAddress(link netlink.Link, route netlink.Route, to netip.Addr) netip.Addr {
	nextHop := route.Gw
	if nextHop == nil {
		nextHop = to.AsSlice()
	}
	all, _ := netlink.AddrList(nil, netlink.FAMILY_V4) // with none, the answer is "not known"
	all = slices.DeleteFunc(all, func(a netlink.Addr) bool {
		return a.Scope != unix.RT_SCOPE_UNIVERSE || a.Flags&unix.IFA_F_SECONDARY != 0
	})
	onLink := func(a netlink.Addr) bool { return a.LinkIndex == link.Attrs().Index }
	for _, fits := range []func(netlink.Addr) bool{
		func(a netlink.Addr) bool { return onLink(a) && a.Contains(nextHop) },
		onLink,
		func(netlink.Addr) bool { return true },
	} {
		if i := slices.IndexFunc(all, fits); i >= 0 {
			addr, _ := netip.AddrFromSlice(all[i].IP)
			return addr.Unmap()
		}
	}
	return netip.Addr{}
}
