package nftables

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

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

func (h header) match(e exprs) exprs { return e.meta(unix.NFT_META_NFPROTO).equals(h.proto) }

func (h header) loadSource(e exprs) exprs {
	return e.payload(unix.NFT_PAYLOAD_NETWORK_HEADER, h.source, h.length, unix.NFT_REG_1)
}

func (h header) loadDestination(e exprs, length, register uint32) exprs {
	return e.payload(unix.NFT_PAYLOAD_NETWORK_HEADER, h.source+h.length, length, register)
}

func suffix(f plan.Family) string { return strconv.Itoa(int(f)) }

func chainName(c *plan.Chain) string { return c.Role + suffix(c.Family) + "_" + c.Hash }

func setName(s *plan.Set) string { return "cidrs" + suffix(s.Family) + "_" + s.Hash }

// mapName names the map from container address to its program at a hook.
func mapName(h plan.Hook, f plan.Family) string { return h.String() + suffix(f) }

// selfName names the set that pairs each container address with itself.
func selfName(f plan.Family) string { return "self" + suffix(f) }

const (
	ctStateInvalid = 1 << 0
	ctStatusDNAT   = 1 << 5
)

// hookRules returns the rules of a base chain.
func hookRules(hook plan.Hook) []exprs {
	var rules []exprs
	for _, f := range plan.Families() {
		h := headerOf(f)
		var dispatch exprs
		if hook == plan.Invalid {
			dispatch = dispatch.ct(unix.NFT_CT_STATE).anyBit(ctStateInvalid)
		} else {
			afterSource := uint32(unix.NFT_REG32_00) + h.length/4
			self := h.loadDestination(h.loadSource(h.match(nil)), h.length, afterSource)
			rules = append(rules, self.inSet(selfName(f)).verdict(unix.NFT_RETURN, ""))
		}
		rules = append(rules, h.loadSource(h.match(dispatch)).verdictMap(mapName(hook, f)))
	}
	return rules
}

func chainRules(c *plan.Chain) []exprs {
	rules := make([]exprs, len(c.Rules))
	for i, r := range c.Rules {
		rules[i] = renderAction(renderMatches(r, headerOf(c.Family)), r, headerOf(c.Family))
	}
	return rules
}

func port(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }

func renderMatches(r plan.Rule, h header) exprs {
	var e exprs
	if r.AnyMark != 0 {
		e = e.meta(unix.NFT_META_MARK).anyBit(r.AnyMark)
	}
	if r.To.Bits() > 0 {
		e = renderPrefix(h.match(e), r.To, h)
	}
	if r.ToSet != nil {
		e = h.loadDestination(h.match(e), h.length, unix.NFT_REG_1).inSet(setName(r.ToSet))
	}
	if r.DNATed {
		e = e.ct(unix.NFT_CT_STATUS).anyBit(ctStatusDNAT)
	}
	if r.Out != "" {
		name, wild := strings.CutSuffix(r.Out, "*")
		if !wild {
			name += strings.Repeat("\x00", unix.IFNAMSIZ-len(name))
		}
		e = e.meta(unix.NFT_META_OIFNAME).equals([]byte(name)...)
	}
	if r.Protocol != 0 {
		e = e.meta(unix.NFT_META_L4PROTO).equals(byte(r.Protocol))
	}
	if r.Ports != (policy.PortRange{}) {
		const destinationPortOffset = 2
		e = e.payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, destinationPortOffset, 2, unix.NFT_REG_1)
		if r.Ports.First == r.Ports.Last {
			e = e.equals(port(r.Ports.First)...)
		} else {
			e = e.cmp(unix.NFT_CMP_GTE, port(r.Ports.First)).cmp(unix.NFT_CMP_LTE, port(r.Ports.Last))
		}
	}
	if r.OutOf != 0 {
		e = e.chance(r.Chance, r.OutOf)
	}
	return e
}

func renderPrefix(e exprs, p netip.Prefix, h header) exprs {
	addr := p.Addr().AsSlice()
	if p.Bits()%8 == 0 {
		return h.loadDestination(e, uint32(p.Bits()/8), unix.NFT_REG_1).equals(addr[:p.Bits()/8]...)
	}
	return h.loadDestination(e, h.length, unix.NFT_REG_1).mask(net.CIDRMask(p.Bits(), p.Addr().BitLen())).equals(addr...)
}

func renderAction(e exprs, r plan.Rule, h header) exprs {
	var flags uint32
	if r.Random {
		flags = natRandomFully
	}
	snat := attrs{}.PutUint32(unix.NFTA_NAT_TYPE, unix.NFT_NAT_SNAT).PutUint32(unix.NFTA_NAT_FAMILY, uint32(h.proto)).
		PutUint32(unix.NFTA_NAT_REG_ADDR_MIN, unix.NFT_REG_1).PutUint32(unix.NFTA_NAT_FLAGS, flags)

	switch r.Action {
	case plan.Jump:
		return e.verdict(unix.NFT_JUMP, chainName(r.Chain))
	case plan.Goto:
		return e.verdict(unix.NFT_GOTO, chainName(r.Chain))
	case plan.Drop:
		return e.verdict(verdictDrop, "")
	case plan.Keep:
		if r.To.Bits() <= 0 && r.ToSet == nil {
			e = h.match(e)
		}
		return h.loadSource(e).add("nat", snat)
	case plan.SNAT:
		e = e.immediate(unix.NFT_REG_1, value(r.Source.AsSlice()))
		e, snat = withPorts(e, snat, r.SourcePorts, unix.NFT_REG_2, unix.NFTA_NAT_REG_PROTO_MIN, unix.NFTA_NAT_REG_PROTO_MAX)
		return e.add("nat", snat)
	case plan.Masquerade:
		if r.SourcePorts != (policy.PortRange{}) {
			// Unlike snat, masquerade ignores its ports without this flag.
			flags |= natPortsGiven
		}
		masq := attrs{}.PutUint32(unix.NFTA_MASQ_FLAGS, flags)
		e, masq = withPorts(e, masq, r.SourcePorts, unix.NFT_REG_1, unix.NFTA_MASQ_REG_PROTO_MIN, unix.NFTA_MASQ_REG_PROTO_MAX)
		return e.add("masq", masq)
	default:
		return e.verdict(unix.NFT_RETURN, "")
	}
}

// withPorts loads a port range from register on, and points nat at it.
func withPorts(e exprs, nat attrs, ports policy.PortRange, register uint32, minAttr, maxAttr uint16) (exprs, attrs) {
	if ports == (policy.PortRange{}) {
		return e, nat
	}
	e, nat = e.immediate(register, value(port(ports.First))), nat.PutUint32(minAttr, register)
	if ports.Last != ports.First {
		e, nat = e.immediate(register+1, value(port(ports.Last))), nat.PutUint32(maxAttr, register+1)
	}
	return e, nat
}
