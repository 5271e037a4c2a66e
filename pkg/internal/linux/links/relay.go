package links

import (
	"slices"

	"github.com/vishvananda/netlink"
)

// Relay implements Stack. slirp4netns and pasta each give a namespace one tap
// device and no other uplink. A VPN's tap always has an uplink beside it.
func (Kernel) Relay() string {
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_ALL)
	routes = slices.DeleteFunc(routes, func(r netlink.Route) bool { return r.Gw == nil })
	if len(routes) == 0 || slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.LinkIndex != routes[0].LinkIndex }) {
		return ""
	}
	link, _ := netlink.LinkByIndex(routes[0].LinkIndex)
	tap, isTap := link.(*netlink.Tuntap)
	if !isTap || tap.Mode != netlink.TUNTAP_MODE_TAP {
		return ""
	}
	all, err := netlink.LinkList()
	if err != nil || slices.ContainsFunc(all, func(other netlink.Link) bool { return other.Attrs().Index != tap.Index && mayBeUplink(other) }) {
		return ""
	}
	return tap.Name
}

// mayBeUplink is false for the kinds of link that lead to containers. An uplink
// of those kinds shows by its route to a VPN's server.
func mayBeUplink(link netlink.Link) bool {
	attrs := link.Attrs()
	return attrs.EncapType != "loopback" && attrs.OperState != netlink.OperDown && link.Type() != "veth" && link.Type() != "bridge"
}
