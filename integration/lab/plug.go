package lab

import (
	"errors"
	"fmt"
	"net/netip"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
)

// PlugInto gives the container a veth on an existing bridge, one IPv4 address
// and a Result like the bridge plugin's, in a fraction of that plugin's time.
// It takes no lease and adds no route.
func (c *Container) PlugInto(bridge string, address netip.Prefix) error {
	// IPv6's announcements would be flooded to each of the bridge's ports.
	if err := c.Sysctl("ipv6/conf/default/disable_ipv6", "1"); err != nil {
		return err
	}
	hostLink := fmt.Sprintf("veth%x", address.Addr().AsSlice())
	err := c.node.Host.Do(func() error {
		master, err := netlink.LinkByName(bridge)
		if err != nil {
			return err
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MasterIndex = hostLink, master.Attrs().Index
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = c.IfName, netlink.NsFd(c.namespace)
		if err := netlink.LinkAdd(veth); err != nil {
			return err
		}
		return errors.Join(sysctl("ipv6/conf/"+hostLink+"/disable_ipv6", "1"), netlink.LinkSetUp(veth))
	})
	if err != nil {
		return fmt.Errorf("plugging %s into %s: %w", c.ID, bridge, err)
	}

	own := netipx.PrefixIPNet(address)
	c.Result = &types100.Result{
		CNIVersion: types100.ImplementedSpecVersion,
		Interfaces: []*types100.Interface{{Name: bridge}, {Name: hostLink}, {Name: c.IfName, Sandbox: c.NetNS}},
		IPs:        []*types100.IPConfig{{Interface: types100.Int(2), Address: *own}},
	}
	return c.Do(func() error {
		link, err := netlink.LinkByName(c.IfName)
		if err != nil {
			return err
		}
		return errors.Join(netlink.AddrAdd(link, &netlink.Addr{IPNet: own}), netlink.LinkSetUp(link))
	})
}
