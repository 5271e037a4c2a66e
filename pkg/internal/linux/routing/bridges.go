package routing

import (
	"errors"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const portSuffix = "v"

// PortOf returns the name of a bridged device's VXLAN port.
func PortOf(device string) string { return device + portSuffix }

func (d Device) bridge() *netlink.Bridge {
	b := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	b.Name, b.HardwareAddr, b.MTU = d.Name, d.MAC[:], d.MTU
	return b
}

// port comes before the bridge is brought up, which then has its carrier at once.
func (p *pass) port(d Device, bridge *link) error {
	l, err := p.ensure(d, d.vxlan())
	if l == nil {
		return err
	}
	if got := l.Attrs(); got.Flags&net.FlagUp == 0 || got.MTU != d.MTU || got.MasterIndex != bridge.Attrs().Index {
		p.mend("device "+got.Name+" is down or has lost a setting", func() error { return p.socket.attach(d, l, bridge) })
	}
	return nil
}

func (s socket) attach(d Device, port, bridge *link) error {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(port.Attrs().Index)
	// A kernel without IPv6 refuses this, and has no need of it.
	_ = s.change(unix.RTM_SETLINK, header.Serialize(), attrs{}.Nest(unix.IFLA_AF_SPEC, noAutomaticAddress(nil)))
	if err := errors.Join(netlink.LinkSetMTU(port.Link, d.MTU), netlink.LinkSetMaster(port.Link, bridge.Link)); err != nil {
		return err
	}
	if d.Remote.IsValid() {
		// While the remote is this node its own frames come back, and a bridge that learns would log each.
		if err := netlink.LinkSetLearning(port.Link, false); err != nil {
			return err
		}
	}
	return netlink.LinkSetUp(port.Link)
}
