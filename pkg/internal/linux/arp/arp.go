// Package arp asks a link who has an address, and tells it that this node does.
package arp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const macBytes = 6

// Packet is ARP for IPv4 on Ethernet.
type Packet struct {
	MAC            [macBytes]byte
	Sender, Target netip.Addr
	// Padding follows the packet in its frame. Hosts ignore it.
	Padding []byte
}

// IsAnnouncementOf reports whether the packet is a gratuitous one for an address.
func (p Packet) IsAnnouncementOf(addr netip.Addr) bool { return p.Sender == addr && p.Target == addr }

// start is all that comes before the operation: Ethernet, IPv4, and their addresses' lengths.
const start = "\x00\x01\x08\x00\x06\x04"

func (p Packet) request() []byte {
	return slices.Concat([]byte(start+"\x00\x01"), p.MAC[:], p.Sender.AsSlice(), make([]byte, macBytes), p.Target.AsSlice(), p.Padding)
}

func parse(data []byte) (p Packet, valid bool) {
	const macFrom, senderFrom, targetFrom, end = 8, 14, 24, 28
	if len(data) < end || !bytes.HasPrefix(data, []byte(start)) {
		return p, false
	}
	return Packet{
		MAC:    [macBytes]byte(data[macFrom:]),
		Sender: netip.AddrFrom4([4]byte(data[senderFrom:])), Target: netip.AddrFrom4([4]byte(data[targetFrom:])),
		Padding: data[end:],
	}, true
}

// Conn is one link's ARP.
type Conn struct {
	MAC  [macBytes]byte
	link int
	file *os.File
}

func protocol() uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP))
}

// Usable returns a link's MAC, or why the link can carry no ARP now.
func Usable(index int) (mac [macBytes]byte, err error) {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return mac, fmt.Errorf("link %d: %w", index, err)
	}
	switch a := link.Attrs(); {
	case len(a.HardwareAddr) != macBytes || a.RawFlags&unix.IFF_NOARP != 0:
		return mac, fmt.Errorf("the link %s has no ARP", a.Name)
	case a.Flags&net.FlagUp == 0 || a.RawFlags&unix.IFF_LOWER_UP == 0:
		return mac, fmt.Errorf("the link %s is down", a.Name)
	}
	return [macBytes]byte(link.Attrs().HardwareAddr), nil
}

// Open needs CAP_NET_RAW.
func Open(link int) (*Conn, error) {
	mac, err := Usable(link)
	if err != nil {
		return nil, err
	}
	// With no protocol yet, it hears nothing of other links.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening a socket for ARP, which takes CAP_NET_RAW: %w", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: protocol(), Ifindex: link}); err != nil {
		return nil, errors.Join(fmt.Errorf("listening to ARP: %w", err), unix.Close(fd))
	}
	return &Conn{MAC: mac, link: link, file: os.NewFile(uintptr(fd), "ARP")}, nil
}

// Close also ends a Read.
func (c *Conn) Close() { _ = c.file.Close() }

func (c *Conn) broadcast(p Packet) error {
	raw, err := c.file.SyscallConn()
	if err != nil {
		return err
	}
	everyone := &unix.SockaddrLinklayer{Protocol: protocol(), Ifindex: c.link, Halen: macBytes, Addr: [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}}
	var unsent error
	err = raw.Control(func(fd uintptr) { unsent = unix.Sendto(int(fd), p.request(), 0, everyone) })
	return errors.Join(err, unsent)
}

// Announce has the link's hosts send here what they have for an address.
func (c *Conn) Announce(addr netip.Addr, padding []byte) error {
	return c.broadcast(Packet{c.MAC, addr, addr, padding})
}

// From returns the next packet in which another host claims an address. It is nil if none comes in time.
func (c *Conn) From(addr netip.Addr, deadline time.Time) (*Packet, error) {
	if err := c.file.SetReadDeadline(deadline); err != nil {
		return nil, err
	}
	const longest = 64
	for data := make([]byte, longest); ; {
		size, err := c.file.Read(data)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
		if p, valid := parse(data[:size]); valid && p.Sender == addr && p.MAC != c.MAC {
			return &p, nil
		}
	}
}

// Answered probes for an address as RFC 5227 does, which changes no host's cache.
func (c *Conn) Answered(addr netip.Addr) (bool, error) {
	const probes, pause = 3, 200 * time.Millisecond
	for range probes {
		if err := c.broadcast(Packet{MAC: c.MAC, Sender: netip.IPv4Unspecified(), Target: addr}); err != nil {
			return false, err
		}
		if answer, err := c.From(addr, time.Now().Add(pause)); answer != nil || err != nil {
			return answer != nil, err
		}
	}
	return false, nil
}

// Advertise is Announce for IPv6: an unsolicited neighbour advertisement to all nodes.
func Advertise(addr netip.Addr, link int) error {
	const advertisement, routerAndOverride, targetMAC, onLinkOnly = 136, 0xa0, 2, 255
	mac, err := Usable(link)
	if err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_ICMPV6)
	if err != nil {
		return err
	}
	message := slices.Concat([]byte{advertisement, 0, 0, 0, routerAndOverride, 0, 0, 0}, addr.AsSlice(), []byte{targetMAC, 1}, mac[:])
	return errors.Join(
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, onLinkOnly),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0),
		unix.Sendto(fd, message, 0, &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(link)}),
		unix.Close(fd))
}
