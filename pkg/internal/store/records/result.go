package records

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"ip-masq/pkg/internal/linux/links"
)

func badResult(format string, index int) error {
	return types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf(format, index), "fix the plugin that runs before ip-masq")
}

// ReadResult fills in what the main plugin's result says about the attachment.
func (r *Record) ReadResult(result *types100.Result) error {
	if i := slices.Index(result.Interfaces, nil); i >= 0 {
		return badResult("prevResult.interfaces[%d] is null", i)
	}
	own := slices.IndexFunc(result.Interfaces, func(i *types100.Interface) bool { return i.Sandbox != "" && i.Name == r.IfName })
	r.Addresses = []netip.Prefix{}
	for i, ip := range result.IPs {
		if ip == nil {
			return badResult("prevResult.ips[%d] is null", i)
		}
		prefix, ok := prefixOf(ip.Address)
		if !ok {
			return badResult("prevResult.ips[%d] has no valid address", i)
		}
		if ip.Interface != nil && *ip.Interface >= len(result.Interfaces) {
			return badResult("prevResult.ips[%d] names an interface that is not in the list", i)
		}
		addr, onOurs := prefix.Addr(), ip.Interface == nil || *ip.Interface < 0
		if !onOurs {
			// Some plugins name no sandbox, as kindnet, or only the node's end.
			on := result.Interfaces[*ip.Interface]
			onOurs = on.Sandbox != "" && on.Name == r.IfName || on.Sandbox == "" && (own < 0 || on.Name == r.IfName) && !links.IsLocal(addr)
		}
		if onOurs && !addr.IsLoopback() && !addr.IsUnspecified() && !slices.Contains(r.Addrs(), addr) {
			r.Addresses = append(r.Addresses, prefix)
		}
	}
	for _, route := range result.Routes {
		if route == nil {
			continue
		}
		if dst, ok := prefixOf(route.Dst); ok {
			r.Routes = append(r.Routes, dst)
		}
	}
	r.HostLink = hostLink(result.Interfaces, own, r.IfName)
	if r.HostLink == (links.Link{}) && len(r.Addresses) > 0 {
		r.HostLink = links.VethTo(r.Addresses[0].Addr())
	}
	return nil
}

// hostLink finds the node's end of the veth. Most plugins list it just before
// the container's end, which is at index own; Calico may list it alone.
func hostLink(interfaces []*types100.Interface, own int, ifName string) links.Link {
	if own > 0 && interfaces[own-1].Sandbox == "" {
		return links.Find(interfaces[own-1].Name)
	}
	var found links.Link
	for _, i := range interfaces {
		// One with the container's own interface name is the container's, sandbox or not.
		if i.Sandbox != "" || i.Name == ifName {
			continue
		}
		if veth := links.FindVeth(i.Name); veth != (links.Link{}) {
			if found != (links.Link{}) {
				return links.Link{}
			}
			found = veth
		}
	}
	return found
}

func prefixOf(ipNet net.IPNet) (netip.Prefix, bool) {
	prefix, ok := netipx.FromStdIPNet(&ipNet)
	return prefix, ok && prefix.IsValid()
}
