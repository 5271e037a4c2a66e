package routing

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Host answers for the node's own addresses and routes. It lists the addresses once.
type Host struct {
	addresses []netip.Addr
	linkOf    map[netip.Addr]int
}

// Addresses lists the node's IPv4 addresses.
func (h *Host) Addresses() []netip.Addr {
	if h.linkOf != nil {
		return h.addresses
	}
	h.linkOf = map[netip.Addr]int{}
	for _, a := range listAddresses(netlink.FAMILY_V4) {
		if addr := address(attrs(a.IP.To4())); a.Scope == unix.RT_SCOPE_UNIVERSE && h.linkOf[addr] == 0 {
			h.addresses, h.linkOf[addr] = append(h.addresses, addr), a.LinkIndex
		}
	}
	return h.addresses
}

func listAddresses(family int) []netlink.Addr {
	const attempts = 10
	listed, err := netlink.AddrList(nil, family)
	for attempt := 1; attempt < attempts && errors.Is(err, netlink.ErrDumpInterrupted); attempt++ {
		listed, err = netlink.AddrList(nil, family)
	}
	return listed
}

// Toward returns the source and the MTU with which the node reaches an address.
func (h *Host) Toward(addr netip.Addr) (source netip.Addr, mtu int) {
	h.Addresses()
	source, index := addr, h.linkOf[addr]
	if index == 0 {
		routes, err := netlink.RouteGet(addr.AsSlice())
		if err != nil || len(routes) == 0 {
			return netip.Addr{}, 0
		}
		source, index = address(attrs(routes[0].Src)).Unmap(), routes[0].LinkIndex
	}
	// An address on the loopback says nothing of the link that packets come by.
	if l, err := netlink.LinkByIndex(index); err == nil && l.Attrs().Flags&net.FlagLoopback == 0 {
		mtu = l.Attrs().MTU
	}
	return source, mtu
}

// HasIPv6 reports whether a new device gets IPv6.
func (h *Host) HasIPv6() bool {
	disabled, _ := os.ReadFile("/proc/sys/net/ipv6/conf/default/disable_ipv6") // the kernel may have none
	return strings.TrimSpace(string(disabled)) == "0"
}

// SecondLink names the link that holds an address, if that leads everywhere and the main table
// does not prefer it. It cannot tell while the address, or the link's default route, is away.
func (h *Host) SecondLink(addr netip.Addr) (name string, isKnown bool) {
	listed := listAddresses(int(familyOf(addr)))
	i := slices.IndexFunc(listed, func(a netlink.Addr) bool { return a.IP.Equal(addr.AsSlice()) })
	if i < 0 {
		return "", false
	}
	l, err := netlink.LinkByIndex(listed[i].LinkIndex)
	if err != nil || l.Attrs().Flags&net.FlagLoopback != 0 {
		return "", err == nil
	}
	if leadsEverywhere, _ := HasDefault(l.Attrs().Name, addr.Is6()); !leadsEverywhere {
		return "", false
	}
	isUsual, err := isUsualWayOut(l.Attrs().Index, addr.Is6())
	if isUsual || err != nil {
		return "", err == nil
	}
	return l.Attrs().Name, true
}

// PortTaken says what else has a UDP port that our devices need, or gives "".
func PortTaken(port uint16, devicePrefixes []string) (string, error) {
	all, err := listLinks()
	if err != nil {
		return "", fmt.Errorf("listing the node's links: %w", err)
	}
	held := false
	for _, l := range all {
		if v, isVXLAN := l.(*netlink.Vxlan); isVXLAN && v.Port == int(port) {
			if !isOurs(l, devicePrefixes) {
				return "the device " + v.Name, nil
			}
			held = held || v.Flags&net.FlagUp != 0
		}
	}
	if held {
		return "", nil
	}
	trial, err := net.ListenUDP("udp4", &net.UDPAddr{Port: int(port)})
	if errors.Is(err, unix.EADDRINUSE) {
		return "another program", nil
	}
	if err != nil {
		return "", err
	}
	return "", trial.Close()
}

// Try makes a device that stays down, and deletes it. It names what the kernel
// lacks for our tunnels, or gives "".
func Try(d Device) (lack string, err error) {
	s, err := open()
	if err != nil {
		return "", err
	}
	defer s.Close()
	if left, _ := s.link(d.Name); left != nil && d.is(left.Link) {
		_ = netlink.LinkDel(left.Link) // a killed trial's; if it stays, the next line says so
	}
	device := d.vxlan()
	err = netlink.LinkAdd(device)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return "the module vxlan", nil
	}
	if err != nil {
		return "", fmt.Errorf("making the device %s: %w", d.Name, err)
	}
	defer func() { err = errors.Join(err, netlink.LinkDel(device)) }()
	// An older kernel may ignore the flag, so it is read back.
	probed := d.Neighbours[0]
	_ = probed.set(device.Index)
	if got, _ := s.neighbour(device.Index, probed.Addr); !isManaged(got) {
		return "managed neighbours, which came with Linux 5.16", nil
	}
	return "", nil
}
