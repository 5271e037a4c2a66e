package lab

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ForgedPort is where datagrams with a chosen source go.
const ForgedPort = 7000

const forgedText, finalText = "forged", "the end"

// SeenWhenSending sends one datagram from any source, and returns the source that
// the outside saw, or "" if it did not arrive. The sender has NET_RAW for IPv4, and
// no capability at all for IPv6.
func (c *Container) SeenWhenSending(source, destination string) (string, error) {
	from, to := netip.MustParseAddr(source), netip.MustParseAddr(destination)
	return c.observe(to, func() error {
		capabilities, option := uint32(0), unix.IP_FREEBIND
		if from.Is4() {
			capabilities, option = 1<<unix.CAP_NET_RAW, unix.IP_TRANSPARENT
		}
		data := [2]unix.CapUserData{{Effective: capabilities, Permitted: capabilities}}
		if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0]); err != nil {
			return err
		}
		return sendDatagram(netip.AddrPortFrom(from, nextUDPPort()), to, option, forgedText)
	})
}

// Tag is a VLAN tag.
type Tag struct{ Protocol, ID uint16 }

// SeenWhenTagging is SeenWhenSending for an IPv4 frame with VLAN tags, to the node's link of that name.
func (c *Container) SeenWhenTagging(source, destination, nodeLink string, tags ...Tag) (string, error) {
	var nextHop netlink.Link
	err := c.node.Do(func() (err error) {
		nextHop, err = netlink.LinkByName(nodeLink)
		return err
	})
	if err != nil {
		return "", err
	}
	from, to := netip.MustParseAddr(source), netip.MustParseAddr(destination)
	return c.observe(to, func() error {
		own, err := netlink.LinkByName(c.IfName)
		if err != nil {
			return err
		}
		frame := slices.Concat(nextHop.Attrs().HardwareAddr, own.Attrs().HardwareAddr, TaggedDatagram(from, to, forgedText, tags...))
		socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		err = unix.Sendto(socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: own.Attrs().Index})
		return errors.Join(err, unix.Close(socket))
	})
}

// observe runs send in the container. An honest datagram follows by the same way,
// so that its arrival, and no time-out, shows that the first was dropped.
func (c *Container) observe(to netip.Addr, send func() error) (seen string, err error) {
	// No datagram is to wait for a neighbour's answer.
	if _, err := c.SeenAs(Flow{Protocol: UDP, To: to.String()}); err != nil {
		return "", err
	}
	var listener *net.UDPConn
	err = c.outside.Do(func() (err error) {
		listener, err = net.ListenUDP("udp", &net.UDPAddr{Port: ForgedPort})
		return err
	})
	if err != nil {
		return "", err
	}
	defer func() { _ = listener.Close() }()
	err = c.Do(func() error {
		// One CPU's queue keeps the two in order.
		if err := stayOnOneCPU(); err != nil {
			return err
		}
		if err := send(); err != nil {
			return err
		}
		return sendDatagram(netip.AddrPort{}, to, unix.IP_FREEBIND, finalText)
	})
	if err = errors.Join(err, listener.SetDeadline(time.Now().Add(10*time.Second))); err != nil {
		return "", err
	}
	for text := make([]byte, 16); ; {
		n, source, err := listener.ReadFromUDPAddrPort(text)
		if err != nil || string(text[:n]) == finalText {
			return seen, err
		}
		seen = source.Addr().Unmap().String()
	}
}

func stayOnOneCPU() error {
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return err
	}
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	one.Set(cpu)
	return unix.SchedSetaffinity(0, &one)
}

// sendDatagram sets an option of SOL_IP first. The kernel chooses a source that is zero.
func sendDatagram(from netip.AddrPort, to netip.Addr, option int, text string) error {
	domain := unix.AF_INET6
	if to.Is4() {
		domain = unix.AF_INET
	}
	socket, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(socket) }()
	err = unix.SetsockoptInt(socket, unix.SOL_IP, option, 1)
	if err == nil && from.IsValid() {
		err = unix.Bind(socket, sockaddr(from))
	}
	if err != nil {
		return err
	}
	return unix.Sendto(socket, []byte(text), 0, sockaddr(netip.AddrPortFrom(to, ForgedPort)))
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// TaggedDatagram returns what follows the MAC addresses in a frame with an IPv4 datagram to ForgedPort.
func TaggedDatagram(from, to netip.Addr, text string, tags ...Tag) (frame []byte) {
	for _, tag := range tags {
		frame = appendWords(frame, tag.Protocol, tag.ID)
	}
	return append(appendWords(frame, unix.ETH_P_IP), udpPacket(from, to, text)...)
}

func udpPacket(from, to netip.Addr, text string) []byte {
	const ipHeader, udpHeader, timeToLive, checksumAt = 20, 8, 64, 10
	length := uint16(udpHeader + len(text))
	packet := appendWords(nil, 0x4500, ipHeader+length, 0, 0, timeToLive<<8|unix.IPPROTO_UDP, 0)
	packet = slices.Concat(packet, from.AsSlice(), to.AsSlice())
	sum := 0
	for word := range slices.Chunk(packet, 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	binary.BigEndian.PutUint16(packet[checksumAt:], ^uint16(sum%0xffff))
	return append(appendWords(packet, nextUDPPort(), ForgedPort, length, 0), text...)
}

func appendWords(b []byte, words ...uint16) []byte {
	for _, word := range words {
		b = binary.BigEndian.AppendUint16(b, word)
	}
	return b
}
