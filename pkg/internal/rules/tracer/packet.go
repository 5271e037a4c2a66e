package tracer

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/policy"
)

// packet is the first of a connection. It is known by a random cookie, in a
// place that no translation rewrites.
type packet struct {
	from, to netip.AddrPort
	protocol uint8
	cookie   [8]byte
	patience time.Duration
	// decoy, if set, is the source that the node's NAT rules and our steering see.
	decoy netip.Addr
	// isReply makes it the answer to such a packet.
	isReply bool
	// vni, if set, makes a UDP packet a tunnel's own.
	vni uint32
	// solicits makes an ICMPv6 packet a neighbour solicitation.
	solicits bool
}

// LastHops ends a packet at the next router, should it come after our tables have gone.
const LastHops = 2

func newPacket(flow policy.Flow, patience time.Duration) packet {
	p := packet{to: netip.AddrPortFrom(flow.Destination, flow.Port), protocol: uint8(flow.Protocol), patience: patience}
	_, _ = rand.Read(p.cookie[:]) // it never fails
	// Above the ephemeral ports, no earlier connection's translation is inherited.
	const firstPort, ports = 61000, 4536
	p.from = netip.AddrPortFrom(flow.Source, firstPort+binary.BigEndian.Uint16(p.cookie[:])%ports)
	switch {
	case flow.Protocol != 0:
	case flow.Source.Is4():
		p.protocol = unix.IPPROTO_ICMP
	default:
		p.protocol = unix.IPPROTO_ICMPV6
	}
	return p
}

func (p packet) hasPorts() bool {
	return p.protocol != unix.IPPROTO_ICMP && p.protocol != unix.IPPROTO_ICMPV6
}

// cookieOffset counts from the start of the transport header.
func (p packet) cookieOffset() int {
	switch {
	case p.protocol == unix.IPPROTO_TCP:
		return 4 // the sequence and acknowledgement numbers
	case p.protocol == unix.IPPROTO_SCTP:
		return 16 // INIT's tag and window
	case p.vni != 0:
		return 16 // what follows VXLAN's header
	}
	return 8 // the payload
}

// match starts a rule that holds for this packet alone.
func (p packet) match() nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(p.protocol).
		Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, uint32(p.cookieOffset()), uint32(len(p.cookie)), unix.NFT_REG_1).Equals(p.cookie[:]...)
}

// isIn reports whether an event shows the cookie, of which SCTP's show only half.
func (p packet) isIn(event nft.TraceEvent) bool {
	shown := event.Transport[min(p.cookieOffset(), len(event.Transport)):]
	shown = shown[:min(len(shown), len(p.cookie))]
	return len(shown) >= len(p.cookie)/2 && bytes.HasPrefix(p.cookie[:], shown)
}

// endsIn returns the packet's source and destination at an event that shows it.
func (p packet) endsIn(event nft.TraceEvent) (from, to netip.AddrPort) {
	var fromPort, toPort uint16
	if p.hasPorts() {
		fromPort, toPort = binary.BigEndian.Uint16(event.Transport), binary.BigEndian.Uint16(event.Transport[2:])
	}
	return netip.AddrPortFrom(event.Source, fromPort), netip.AddrPortFrom(event.Destination, toPort)
}

// encode returns all that follows the IP header. conntrack checks the sums.
func (p packet) encode() []byte {
	ports := slices.Concat(nft.Port(p.from.Port()), nft.Port(p.to.Port()))
	switch p.protocol {
	case unix.IPPROTO_TCP:
		const fiveWords, syn, ack = 5 << 4, 0x02, 0x10
		flags := byte(syn)
		if p.isReply {
			flags |= ack
		}
		return p.withChecksum(slices.Concat(ports, p.cookie[:], []byte{fiveWords, flags, 0xff, 0xff, 0, 0, 0, 0}), 16)
	case unix.IPPROTO_UDP:
		payload := p.cookie[:]
		if p.vni != 0 {
			const hasVNI = 0x08
			payload = slices.Concat(binary.BigEndian.AppendUint32([]byte{hasVNI, 0, 0, 0}, p.vni<<8), payload)
		}
		return p.withChecksum(slices.Concat(ports, []byte{0, byte(8 + len(payload)), 0, 0}, payload), 6)
	case unix.IPPROTO_SCTP:
		const initChunk, length = 1, 20
		streamsAndTSN := []byte{0, 1, 0, 1, 0, 0, 0, 1}
		data := slices.Concat(ports, make([]byte, 8), []byte{initChunk, 0, 0, length}, p.cookie[:], streamsAndTSN)
		binary.LittleEndian.PutUint32(data[8:], crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
		return data
	}
	if p.solicits {
		const solicitation = 135
		return p.withChecksum(slices.Concat([]byte{solicitation}, make([]byte, 7), p.cookie[:], make([]byte, 8)), 2)
	}
	echoRequest := byte(8)
	if p.protocol == unix.IPPROTO_ICMPV6 {
		echoRequest = 128
	}
	return p.withChecksum(slices.Concat([]byte{echoRequest, 0, 0, 0}, ports, p.cookie[:]), 2)
}

func (p packet) withChecksum(data []byte, at int) []byte {
	summed := data
	if p.protocol != unix.IPPROTO_ICMP {
		summed = slices.Concat(p.from.Addr().AsSlice(), p.to.Addr().AsSlice(), []byte{0, p.protocol, 0, byte(len(data))}, data)
	}
	binary.BigEndian.PutUint16(data[at:], checksum(summed))
	return data
}

func checksum(data []byte) uint16 {
	sum := 0
	for word := range slices.Chunk(data, 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	// This is the one's complement sum, and never 0, which to UDP means none.
	return ^uint16(sum % 0xffff)
}

// withIPHeader returns the whole packet, for a link to receive.
func (p packet) withIPHeader() []byte {
	data, ends := p.encode(), slices.Concat(p.from.Addr().AsSlice(), p.to.Addr().AsSlice())
	hops := byte(LastHops)
	if p.solicits {
		hops = 255
	}
	if p.from.Addr().Is6() {
		return slices.Concat([]byte{6 << 4, 0, 0, 0, 0, byte(len(data)), p.protocol, hops}, ends, data)
	}
	const fiveWords = 4<<4 | 5
	header := slices.Concat([]byte{fiveWords, 0, 0, byte(20 + len(data)), 0, 0, 0, 0, hops, p.protocol, 0, 0}, ends)
	binary.BigEndian.PutUint16(header[10:], checksum(header))
	return append(header, data...)
}

var errKeptBack = errors.New("the sender's own rules or routes stop the packet")

// send must run in the sender's namespace.
func (p packet) send() error {
	domain := unix.AF_INET6
	if p.from.Addr().Is4() {
		domain = unix.AF_INET
	}
	fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, int(p.protocol))
	if err != nil {
		return fmt.Errorf("opening a raw socket, which takes CAP_NET_RAW: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	if p.patience < Patience {
		if err := limitHops(fd, domain); err != nil {
			return err
		}
	}
	if err := unix.Bind(fd, socketAddress(p.from.Addr())); err != nil {
		return fmt.Errorf("sending from %s: %w", p.from.Addr(), err)
	}
	if err := unix.Sendto(fd, p.encode(), 0, socketAddress(p.to.Addr())); err != nil {
		return fmt.Errorf("%w: %w", errKeptBack, err)
	}
	return nil
}

func socketAddress(addr netip.Addr) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4()}
	}
	return &unix.SockaddrInet6{Addr: addr.As16()}
}
