package nftables

import (
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// header says where a family keeps its addresses.
type header struct {
	proto          byte
	source, length uint32
	// keyType is nft's number for the address type, which only nft reads.
	keyType uint32
}

func headerOf(f plan.Family) header {
	if f == plan.IPv4 {
		return header{proto: unix.NFPROTO_IPV4, source: 12, length: 4, keyType: 7}
	}
	return header{proto: unix.NFPROTO_IPV6, source: 8, length: 16, keyType: 8}
}

func (h header) match(e nft.Exprs) nft.Exprs { return e.Meta(unix.NFT_META_NFPROTO).Equals(h.proto) }

func (h header) loadSource(e nft.Exprs) nft.Exprs {
	return e.Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, h.source, h.length, unix.NFT_REG_1)
}

func (h header) loadDestination(e nft.Exprs, length, register uint32) nft.Exprs {
	return e.Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, h.source+h.length, length, register)
}

func suffix(f plan.Family) string { return strconv.Itoa(int(f)) }

func chainName(c *plan.Chain) string { return c.Role + suffix(c.Family) + "_" + c.Hash }

func rangesPrefix(f plan.Family) string { return "cidrs" + suffix(f) + "_" }

func setName(s *plan.Set) string {
	if s.IsLearnt() {
		return learntPrefix(s.Family) + s.Hash
	}
	return rangesPrefix(s.Family) + s.Hash
}

// mapName names the map from container address to its program at a hook.
func mapName(h plan.Hook, f plan.Family) string { return h.String() + suffix(f) }

// selfName names the set that pairs each container address with itself.
func selfName(f plan.Family) string { return "self" + suffix(f) }

const ctStatusExpected, ctStatusConfirmed, ctStatusSNAT, ctStatusDNAT = 1 << 0, 1 << 3, 1 << 4, 1 << 5

func chainRules(c *plan.Chain) []nft.Exprs {
	rules := make([]nft.Exprs, len(c.Rules))
	for i, r := range c.Rules {
		rules[i] = renderAction(renderMatches(r, headerOf(c.Family)), r, headerOf(c.Family))
	}
	return rules
}

func renderMatches(r plan.Rule, h header) nft.Exprs {
	var e nft.Exprs
	if r.AnyMark != 0 {
		e = e.Meta(unix.NFT_META_MARK).AnyBit(r.AnyMark)
	}
	if r.Diverted {
		e = append(e, labelled(egress.Label{})...)
	}
	if r.Takes != 0 {
		e = append(e, labelled(egress.Label{Path: egress.Slot(r.Takes)})...)
	}
	if r.ToNode {
		e = e.ToLocal()
	}
	if r.To.Bits() > 0 {
		e = renderPrefix(h.match(e), r.To, h)
	}
	if r.ToSet != nil && r.ToSet.IsLearnt() {
		e = matchLearnt(h.match(e), r.ToSet, h)
	} else if r.ToSet != nil {
		e = h.loadDestination(h.match(e), h.length, unix.NFT_REG_1).InSet(setName(r.ToSet))
	}
	if r.DNATed {
		e = e.Ct(unix.NFT_CT_STATUS).AnyBit(ctStatusDNAT)
	}
	if r.IPsec {
		e = e.IPsec()
	}
	if r.Out != "" {
		e = e.Meta(unix.NFT_META_OIFNAME).Equals(nft.Name(r.Out)...)
	}
	if r.Protocol != 0 {
		e = e.Meta(unix.NFT_META_L4PROTO).Equals(byte(r.Protocol))
	}
	if r.Ports != (policy.PortRange{}) {
		e = renderPorts(e, destinationPortFrom, r.Ports)
	}
	if r.OutOf != 0 {
		e = e.Chance(r.Chance, r.OutOf)
	}
	if r.Every != 0 {
		e = e.Every(r.Every)
	}
	return e
}

func renderPorts(e nft.Exprs, offset uint32, ports policy.PortRange) nft.Exprs {
	e = e.Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, offset, 2, unix.NFT_REG_1)
	if ports.First == ports.Last {
		return e.Equals(nft.Port(ports.First)...)
	}
	return e.Cmp(unix.NFT_CMP_GTE, nft.Port(ports.First)).Cmp(unix.NFT_CMP_LTE, nft.Port(ports.Last))
}

func renderPrefix(e nft.Exprs, p netip.Prefix, h header) nft.Exprs {
	addr := p.Addr().AsSlice()
	if p.Bits()%8 == 0 {
		return h.loadDestination(e, uint32(p.Bits()/8), unix.NFT_REG_1).Equals(addr[:p.Bits()/8]...)
	}
	return h.loadDestination(e, h.length, unix.NFT_REG_1).Mask(net.CIDRMask(p.Bits(), p.Addr().BitLen())).Equals(addr...)
}

func renderAction(e nft.Exprs, r plan.Rule, h header) nft.Exprs {
	translation := nft.Translation{Ports: r.SourcePorts, Random: r.Random}
	switch r.Action {
	case plan.Jump:
		return e.Verdict(unix.NFT_JUMP, chainName(r.Chain))
	case plan.Goto:
		return e.Verdict(unix.NFT_GOTO, chainName(r.Chain))
	case plan.Drop:
		return e.Verdict(nft.Drop, "")
	case plan.Accept:
		return e.Verdict(nft.Accept, "")
	case plan.Divert:
		return renderDivert(e, r.Path)
	case plan.Undivert:
		return renderUndivert(e, egress.Mask(r.Path.Mark.Mask))
	case plan.VouchFor:
		return e.Meta(unix.NFT_META_MARK).Bits(egress.AnyTagMask, egress.AnyTagValue).SetMark(egress.Vouched, egress.Vouched)
	case plan.Keep:
		if r.To.Bits() <= 0 && r.ToSet == nil {
			e = h.match(e)
		}
		return h.loadSource(e).SNAT(h.proto, translation)
	case plan.SNAT:
		if r.Pool != nil {
			return loadFromPool(e, r.Pool).SNAT(h.proto, translation)
		}
		return e.Address(r.Source).SNAT(h.proto, translation)
	case plan.Masquerade:
		return e.Masquerade(translation)
	default:
		return e.Verdict(unix.NFT_RETURN, "")
	}
}
