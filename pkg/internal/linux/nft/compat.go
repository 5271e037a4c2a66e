package nft

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// iptables-nft wraps some of its matches and targets, each with the C struct that
// it has in iptables-legacy.

// matchPorts reads struct xt_tcp, xt_udp or xt_sctp_info.
func (g *Gist) matchPorts(match expression) {
	info, destinationAt := match.data.Get(unix.NFTA_MATCH_INFO), 4
	switch match.data.Get(unix.NFTA_MATCH_NAME).Text() {
	case "tcp":
		g.Protocol = policy.TCP
	case "udp":
		g.Protocol = policy.UDP
	case "sctp":
		g.Protocol, destinationAt = policy.SCTP, 0
	default:
		return
	}
	if len(info) < destinationAt+4 {
		return
	}
	first, last := binary.NativeEndian.Uint16(info[destinationAt:]), binary.NativeEndian.Uint16(info[destinationAt+2:])
	if first == last {
		g.Port = first
	}
}

// dnatTarget reads struct nf_nat_range, or in revision 0 nf_nat_ipv4_multi_range_compat.
func dnatTarget(table TableID, target expression) netip.AddrPort {
	info := target.data.Get(unix.NFTA_TARGET_INFO)
	addrAt, addrLen, portAt := 4, 16, 36
	if table.Family == unix.NFPROTO_IPV4 {
		addrLen = 4
	}
	if target.data.Get(unix.NFTA_TARGET_REV).Uint() == 0 {
		addrAt, addrLen, portAt = 8, 4, 16
	}
	if target.data.Get(unix.NFTA_TARGET_NAME).Text() != "DNAT" || len(info) < portAt+2 {
		return netip.AddrPort{}
	}
	addr, _ := netip.AddrFromSlice(info[addrAt : addrAt+addrLen])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(info[portAt:]))
}
