// Package cniresult reads what a main plugin's result says about one interface.
package cniresult

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/linux/links"
)

func badResult(format string, index int) error {
	return refusal.New(refusal.Unworkable, fmt.Sprintf(format, index), "fix the plugin that runs before ip-masq")
}

// Interface is a container's, as its main plugin made it.
type Interface struct {
	// Addresses have their subnet's length.
	Addresses, Routes []netip.Prefix
	// HostLink is the node's end of the veth, if there is one.
	HostLink links.Link
	// Sandbox is the runtime's name for the network namespace, if the result gives one.
	Sandbox string
}

// Read returns the interface of that name.
func Read(result *types100.Result, ifName string) (Interface, error) {
	var r Interface
	if i := slices.Index(result.Interfaces, nil); i >= 0 {
		return r, badResult("prevResult.interfaces[%d] is null", i)
	}
	own := slices.IndexFunc(result.Interfaces, func(i *types100.Interface) bool { return i.Sandbox != "" && i.Name == ifName })
	r.Addresses = []netip.Prefix{}
	for i, ip := range result.IPs {
		if ip == nil {
			return r, badResult("prevResult.ips[%d] is null", i)
		}
		prefix, ok := prefixOf(ip.Address)
		if !ok {
			return r, badResult("prevResult.ips[%d] has no valid address", i)
		}
		if ip.Interface != nil && *ip.Interface >= len(result.Interfaces) {
			return r, badResult("prevResult.ips[%d] names an interface that is not in the list", i)
		}
		addr, onOurs := prefix.Addr(), ip.Interface == nil || *ip.Interface < 0
		if !onOurs {
			// Some plugins name no sandbox, as kindnet, or only the node's end.
			on := result.Interfaces[*ip.Interface]
			onOurs = on.Sandbox != "" && on.Name == ifName || on.Sandbox == "" && (own < 0 || on.Name == ifName) && !links.IsLocal(addr)
		}
		isKnown := func(known netip.Prefix) bool { return known.Addr() == addr }
		if onOurs && !addr.IsLoopback() && !addr.IsUnspecified() && !slices.ContainsFunc(r.Addresses, isKnown) {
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
	r.HostLink = hostLink(result.Interfaces, own, ifName)
	if r.HostLink == (links.Link{}) && len(r.Addresses) > 0 {
		r.HostLink = links.VethTo(r.Addresses[0].Addr())
	}
	if i := slices.IndexFunc(result.Interfaces, func(i *types100.Interface) bool { return i.Sandbox != "" }); i >= 0 {
		r.Sandbox = result.Interfaces[i].Sandbox
	}
	return r, nil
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
