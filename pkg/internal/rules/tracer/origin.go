package tracer

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/netns"
)

// Origin is where a packet starts: in a container, at one of the node's links, or
// for the zero value in the node itself.
type Origin struct {
	// Home is the index of the node's link by which it comes in.
	Home int
	// Namespace is the container's, and the caller's to close.
	Namespace *os.File
	// Link is the index there of the veth that leads to the node.
	Link int
	// Bridge is what that veth is a port of, and UnfilteredBridge is set if it has no br_netfilter.
	Bridge           string
	UnfilteredBridge bool
}

// Arriving returns the origin of what comes in by one of the node's links.
func Arriving(link string) (Origin, error) {
	index := links.Find(link).Index
	if index == 0 {
		return Origin{}, fmt.Errorf("the node has no link %q", link)
	}
	return Origin{Home: int(index)}, nil
}

// Container says where to find a namespace. Path, the runtime's name for it, may be empty.
type Container struct {
	HostLink links.Link
	Path     string
	// Census spares taking one, if the caller has it.
	Census *links.Census
}

// Open refuses a packet that would not come to the node's netfilter, because
// nothing could then stop it.
func Open(c Container, from, to netip.Addr) (o Origin, err error) {
	if c.Census == nil {
		c.Census = new(links.Kernel{}.Census())
	}
	census := *c.Census
	if census.Fault != nil {
		return o, census.Fault
	}
	far, err := namespaceOf(c.HostLink, from, census)
	if err != nil {
		return o, err
	}
	if o.Namespace, err = far.Open(c.Path); err != nil {
		return o, fmt.Errorf("cannot open the container's network namespace: %w", err)
	}
	if err := o.findLink(census, far, from, to); err != nil {
		return o, errors.Join(err, o.Namespace.Close())
	}
	return o, nil
}

func namespaceOf(hostLink links.Link, addr netip.Addr, census links.Census) (links.Namespace, error) {
	veth, hasVeth := census.Veths[int(hostLink.Index)]
	for _, holder := range census.Holders[addr] {
		if holder == veth.Far || !hasVeth {
			return holder, nil
		}
	}
	return 0, fmt.Errorf("no namespace behind a veth holds %s, so there is none to send from: it may be a VM's, or on macvlan", addr)
}

func (o *Origin) findLink(census links.Census, far links.Namespace, from, to netip.Addr) error {
	var link netlink.Link
	entered := false
	err := netns.Do(o.Namespace, func() (err error) {
		entered = true
		link, err = linkToward(from, to)
		return err
	})
	if !entered {
		return fmt.Errorf("cannot enter the container's network namespace, which takes CAP_SYS_ADMIN: %w", err)
	}
	if err != nil {
		return err
	}
	o.Link = link.Attrs().Index
	nodeEnd, err := netlink.LinkByIndex(link.Attrs().ParentIndex)
	if err != nil || link.Type() != "veth" || nodeEnd.Attrs().ParentIndex != o.Link || census.Veths[nodeEnd.Attrs().Index].Far != far {
		return fmt.Errorf("the container reaches %s by %s, which is not a veth to this node; nothing was sent", to, link.Attrs().Name)
	}
	o.Home = nodeEnd.Attrs().Index
	return o.findBridge(nodeEnd, from)
}

func linkToward(from, to netip.Addr) (netlink.Link, error) {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	if err != nil {
		return nil, fmt.Errorf("the container has no route to %s: %w", to, err)
	}
	if routes[0].Type != unix.RTN_UNICAST {
		return nil, fmt.Errorf("%s is the container itself or a multicast address; give another host's address", to)
	}
	return netlink.LinkByIndex(routes[0].LinkIndex)
}

func (o *Origin) findBridge(nodeEnd netlink.Link, from netip.Addr) error {
	if nodeEnd.Attrs().MasterIndex == 0 {
		return nil
	}
	master, err := netlink.LinkByIndex(nodeEnd.Attrs().MasterIndex)
	switch {
	case err != nil:
		return fmt.Errorf("looking up what %s is a port of: %w", nodeEnd.Attrs().Name, err)
	case master.Type() == "bridge":
		o.Bridge, o.Home = master.Attrs().Name, master.Attrs().Index
		o.UnfilteredBridge = !links.FiltersBridged(o.Bridge, from)
	case master.Type() != "vrf":
		return fmt.Errorf("the container's link is a port of %s (%s), which forwards past netfilter; nothing was sent", master.Attrs().Name, master.Type())
	}
	return nil
}
