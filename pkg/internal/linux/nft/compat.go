package nft

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// iptables-nft wraps some of its matches and targets, each with the C struct that
// it has in iptables-legacy.

// matchExtension reads struct xt_tcp, xt_udp or xt_sctp_info, as far as its destination port.
func (s *Summary) matchExtension(match expression) {
	s.Partial = s.Partial || match.target != "comment"
	info, destinationAt := match.value, 4
	switch match.target {
	case "tcp":
		s.Protocol = policy.TCP
	case "udp":
		s.Protocol = policy.UDP
	case "sctp":
		s.Protocol, destinationAt = policy.SCTP, 0
	default:
		return
	}
	if len(info) < destinationAt+4 {
		return
	}
	first, last := binary.NativeEndian.Uint16(info[destinationAt:]), binary.NativeEndian.Uint16(info[destinationAt+2:])
	if first == last {
		s.Port = first
	}
}

// dnatTarget reads struct nf_nat_range, or in revision 0 nf_nat_ipv4_multi_range_compat.
func dnatTarget(table TableID, x expression) netip.AddrPort {
	info := x.value
	addrAt, addrLen, portAt := 4, 16, 36
	if table.Family == unix.NFPROTO_IPV4 {
		addrLen = 4
	}
	if x.kind == 0 {
		addrAt, addrLen, portAt = 8, 4, 16
	}
	if x.target != "DNAT" || len(info) < portAt+2 {
		return netip.AddrPort{}
	}
	addr, _ := netip.AddrFromSlice(info[addrAt : addrAt+addrLen])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(info[portAt:]))
}

func targetEffect(x expression) Effect {
	// CT's options start with 16 bits of flags, the lowest of which is --notrack.
	if x.target == "CT" && bytes.HasPrefix(x.value, binary.NativeEndian.AppendUint16(nil, 1)) {
		return Untracks
	}
	return EffectOfTarget(x.target)
}

// EffectOfTarget returns what one of iptables' targets does.
func EffectOfTarget(name string) Effect {
	return map[string]Effect{
		"ACCEPT": Accepts, "DROP": Drops, "REJECT": Rejects, "RETURN": Returns, "MASQUERADE": Masquerades, "SNAT": SNATs,
		"DNAT": DNATs, "REDIRECT": DNATs, "NETMAP": NetMaps, "NOTRACK": Untracks, "NFQUEUE": Delegates, "QUEUE": Delegates,
	}[name]
}
