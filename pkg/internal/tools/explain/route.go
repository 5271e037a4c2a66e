package explain

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// way is how the node would forward a connection. It is zero if it has no route.
type way struct {
	// local is set when the destination is the node itself.
	local  bool
	device string
	// masqueradeAs is the address that MASQUERADE would take on that device, or
	// zero if only a trace can tell.
	masqueradeAs netip.Addr
}

// OutInterface returns the link by which the node would forward a container's packet, or "".
func OutInterface(from, to netip.Addr) string { return findWay(from, to, 0).device }

// findWay asks the kernel's routing table. It sends nothing.
func findWay(from, to netip.Addr, mark uint32) way {
	route, asked, ok := forwardingRoute(from, to, mark)
	if !ok || route.Type == unix.RTN_LOCAL {
		return way{local: ok}
	}
	link, err := netlink.LinkByIndex(route.LinkIndex)
	if err != nil {
		return way{}
	}
	w := way{device: link.Attrs().Name}
	switch {
	case mayGoOtherwise(to, asked):
	case to.Is4():
		w.masqueradeAs = primaryAddress(link, route, to)
	default:
		w.masqueradeAs = selectedAddress(link, to, mark)
	}
	return w
}

// forwardingRoute heeds routing rules that select by source. A container that
// does not exist cannot be asked about in that way, so it gets the node's route.
func forwardingRoute(from, to netip.Addr, mark uint32) (route netlink.Route, asked netlink.RouteGetOptions, ok bool) {
	if back, ok := lookUp(from, nil); ok {
		asked = netlink.RouteGetOptions{SrcAddr: from.AsSlice(), IifIndex: back.LinkIndex, Mark: mark}
		if route, ok := lookUp(to, &asked); ok {
			return route, asked, true
		}
	}
	asked = netlink.RouteGetOptions{Mark: mark}
	route, ok = lookUp(to, &asked)
	return route, asked, ok
}

// mayGoOtherwise reports whether a real connection could take another route than
// the lookup did: by its ports, by a hash of them, or in a VRF's table.
func mayGoOtherwise(to netip.Addr, asked netlink.RouteGetOptions) bool {
	asked.FIBMatch = true
	if entry, _ := lookUp(to, &asked); len(entry.MultiPath) > 1 {
		return true
	}
	all, _ := netlink.LinkList()
	if slices.ContainsFunc(all, func(l netlink.Link) bool { return l.Type() == "vrf" }) {
		return true
	}
	rules, _ := netlink.RuleList(nl.GetIPFamily(to.AsSlice())) // a kernel may have none
	return slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.IPProto != 0 || r.Sport != nil || r.Dport != nil })
}

// selectedAddress chooses as IPv6's MASQUERADE does. A lookup gives the same
// address unless the route has a src, which MASQUERADE ignores.
func selectedAddress(link netlink.Link, to netip.Addr, mark uint32) netip.Addr {
	asked := netlink.RouteGetOptions{OifIndex: link.Attrs().Index, Mark: mark}
	own, found := lookUp(to, &asked)
	asked.FIBMatch = true
	if entry, _ := lookUp(to, &asked); found && entry.Src == nil {
		addr, _ := netip.AddrFromSlice(own.Src)
		return addr
	}
	usable, _ := netlink.AddrList(link, netlink.FAMILY_V6)
	usable = slices.DeleteFunc(usable, func(a netlink.Addr) bool {
		return a.Scope != unix.RT_SCOPE_UNIVERSE || a.Flags&(unix.IFA_F_DEPRECATED|unix.IFA_F_TENTATIVE) != 0
	})
	if len(usable) != 1 {
		return netip.Addr{}
	}
	addr, _ := netip.AddrFromSlice(usable[0].IP)
	return addr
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
		func(a netlink.Addr) bool { return onLink(a) && cmp.Or(a.Peer, a.IPNet).Contains(nextHop) },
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
