package dns

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Packet is a UDP datagram or a TCP segment.
type Packet struct {
	From, To netip.AddrPort
	Payload  []byte
	// IsFragment is set if other packets have the rest of the datagram, as on a bridge.
	IsFragment bool

	IsTCP        bool
	Sequence     uint32
	Opens, Final bool
}

// ParsePacket reads from the IP header on. The Payload is part of data.
func ParsePacket(data []byte) (p Packet, ok bool) {
	ip, ok := parseIP(data)
	if !ok {
		return p, false
	}
	const udpHeader, tcpHeader, fin, syn, rst = 8, 20, 1, 2, 4
	rest, length := ip.payload, udpHeader
	switch {
	case ip.protocol == unix.IPPROTO_UDP && len(rest) >= udpHeader:
	case ip.protocol == unix.IPPROTO_TCP && len(rest) >= tcpHeader:
		length = 4 * int(rest[12]>>4)
		if length < tcpHeader || length > len(rest) {
			return p, false
		}
		p = Packet{IsTCP: true, Sequence: binary.BigEndian.Uint32(rest[4:]), Opens: rest[13]&syn != 0, Final: rest[13]&(fin|rst) != 0}
	default:
		return p, false
	}
	p.From, p.To = netip.AddrPortFrom(ip.from, binary.BigEndian.Uint16(rest)), netip.AddrPortFrom(ip.to, binary.BigEndian.Uint16(rest[2:]))
	p.Payload, p.IsFragment = rest[length:], ip.isFragment
	return p, true
}

type ipPacket struct {
	from, to   netip.Addr
	protocol   uint8
	payload    []byte
	isFragment bool
}

// parseIP refuses all fragments but the first.
func parseIP(data []byte) (p ipPacket, ok bool) {
	const header4, header6, extension = 20, 40, 8
	number := func(b []byte) int { return int(binary.BigEndian.Uint16(b)) }
	switch {
	case len(data) >= header4 && data[0]>>4 == 4:
		const moreFragments, offset = 0x2000, 0x1fff
		start, end := 4*int(data[0]&0xf), min(number(data[2:]), len(data))
		if start < header4 || start > end || number(data[6:])&offset != 0 {
			return p, false
		}
		return ipPacket{netip.AddrFrom4([4]byte(data[12:])), netip.AddrFrom4([4]byte(data[16:])), data[9], data[start:end], number(data[6:])&moreFragments != 0}, true
	case len(data) < header6 || data[0]>>4 != 6:
		return p, false
	}
	p = ipPacket{from: netip.AddrFrom16([16]byte(data[8:])), to: netip.AddrFrom16([16]byte(data[24:])), protocol: data[6]}
	p.payload = data[header6:min(header6+number(data[4:]), len(data))]
	for len(p.payload) >= extension {
		length := extension
		switch p.protocol {
		case unix.IPPROTO_FRAGMENT:
			if number(p.payload[2:])>>3 != 0 {
				return p, false
			}
			p.isFragment = p.payload[3]&1 != 0
		case unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_DSTOPTS:
			length = min(extension*(1+int(p.payload[1])), len(p.payload))
		default:
			return p, true
		}
		p.protocol, p.payload = p.payload[0], p.payload[length:]
	}
	return p, true
}
