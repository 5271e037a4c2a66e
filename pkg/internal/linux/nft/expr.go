package nft

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// Exprs is a rule's list of expressions. The builders emit what nft does for
// the same rule, so that a saved and reloaded rule set still passes CHECK.
// (google/nftables' encoder drops the flags of a masquerade with ports.)
type Exprs nfnetlink.Attrs

type attrs = nfnetlink.Attrs

// The verdicts that x/sys/unix has no name for.
const (
	Drop   = 0
	Accept = 1
)

const (
	natPortsGiven  = 1 << 1
	natRandomFully = 1 << 4
)

func value(data []byte) attrs { return attrs{}.Put(unix.NFTA_DATA_VALUE, data) }

func verdictData(code int32, chain string) attrs {
	verdict := attrs{}.PutUint32(unix.NFTA_VERDICT_CODE, uint32(code))
	if chain != "" {
		verdict = verdict.PutText(unix.NFTA_VERDICT_CHAIN, chain)
	}
	return attrs{}.Nest(unix.NFTA_DATA_VERDICT, verdict)
}

func (e Exprs) add(name string, data attrs) Exprs {
	return Exprs(attrs(e).Nest(unix.NFTA_LIST_ELEM, attrs{}.PutText(unix.NFTA_EXPR_NAME, name).Nest(unix.NFTA_EXPR_DATA, data)))
}

// Meta loads a property of the packet.
func (e Exprs) Meta(key uint32) Exprs {
	return e.add("meta", attrs{}.PutUint32(unix.NFTA_META_KEY, key).PutUint32(unix.NFTA_META_DREG, unix.NFT_REG_1))
}

// Ct loads a property of the packet's connection.
func (e Exprs) Ct(key uint32) Exprs {
	return e.add("ct", attrs{}.PutUint32(unix.NFTA_CT_KEY, key).PutUint32(unix.NFTA_CT_DREG, unix.NFT_REG_1))
}

// IPsec matches if the packet's route leads into an IPsec transformation.
func (e Exprs) IPsec() Exprs {
	const xfrm = 4 // NFT_RT_XFRM
	return e.add("rt", attrs{}.PutUint32(unix.NFTA_RT_KEY, xfrm).PutUint32(unix.NFTA_RT_DREG, unix.NFT_REG_1)).Equals(1)
}

// Payload loads bytes of a header.
func (e Exprs) Payload(base, offset, length, register uint32) Exprs {
	return e.add("payload", attrs{}.PutUint32(unix.NFTA_PAYLOAD_DREG, register).PutUint32(unix.NFTA_PAYLOAD_BASE, base).
		PutUint32(unix.NFTA_PAYLOAD_OFFSET, offset).PutUint32(unix.NFTA_PAYLOAD_LEN, length))
}

// Cmp compares what was loaded.
func (e Exprs) Cmp(op uint32, data []byte) Exprs {
	return e.add("cmp", attrs{}.PutUint32(unix.NFTA_CMP_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_CMP_OP, op).
		Nest(unix.NFTA_CMP_DATA, value(data)))
}

// Equals matches if what was loaded starts with data.
func (e Exprs) Equals(data ...byte) Exprs { return e.Cmp(unix.NFT_CMP_EQ, data) }

// Mask clears bits of what was loaded.
func (e Exprs) Mask(mask []byte) Exprs { return e.bitwise(mask, make([]byte, len(mask))) }

func (e Exprs) bitwise(mask, xor []byte) Exprs {
	return e.add("bitwise", attrs{}.PutUint32(unix.NFTA_BITWISE_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_BITWISE_DREG, unix.NFT_REG_1).
		PutUint32(unix.NFTA_BITWISE_LEN, uint32(len(mask))).
		Nest(unix.NFTA_BITWISE_MASK, value(mask)).Nest(unix.NFTA_BITWISE_XOR, value(xor)))
}

// AnyBit matches if the number that was loaded has one of the bits.
func (e Exprs) AnyBit(bits uint32) Exprs {
	return e.Mask(binary.NativeEndian.AppendUint32(nil, bits)).Cmp(unix.NFT_CMP_NEQ, make([]byte, 4))
}

// Chance matches n times in outOf.
func (e Exprs) Chance(n, outOf uint32) Exprs {
	e = e.add("numgen", attrs{}.PutUint32(unix.NFTA_NG_DREG, unix.NFT_REG_1).PutUint32(unix.NFTA_NG_MODULUS, outOf).
		PutUint32(unix.NFTA_NG_TYPE, unix.NFT_NG_RANDOM))
	// cmp orders by bytes, so the number must be big-endian first.
	e = e.add("byteorder", attrs{}.PutUint32(unix.NFTA_BYTEORDER_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_BYTEORDER_DREG, unix.NFT_REG_1).
		PutUint32(unix.NFTA_BYTEORDER_OP, unix.NFT_BYTEORDER_HTON).PutUint32(unix.NFTA_BYTEORDER_LEN, 4).PutUint32(unix.NFTA_BYTEORDER_SIZE, 4))
	return e.Cmp(unix.NFT_CMP_LT, binary.BigEndian.AppendUint32(nil, n))
}

// Every matches the first packet, and then each nth.
func (e Exprs) Every(n uint32) Exprs {
	return e.add("numgen", attrs{}.PutUint32(unix.NFTA_NG_DREG, unix.NFT_REG_1).PutUint32(unix.NFTA_NG_MODULUS, n).
		PutUint32(unix.NFTA_NG_TYPE, unix.NFT_NG_INCREMENTAL)).Equals(Number(0)...)
}

func lookupOf(set string) attrs {
	return attrs{}.PutText(unix.NFTA_LOOKUP_SET, set).PutUint32(unix.NFTA_LOOKUP_SREG, unix.NFT_REG_1)
}

// InSet matches if what was loaded is in the set.
func (e Exprs) InSet(set string) Exprs { return e.add("lookup", lookupOf(set)) }

// Map replaces what was loaded by the value that the map holds for it.
func (e Exprs) Map(set string) Exprs {
	return e.add("lookup", lookupOf(set).PutUint32(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_1))
}

// VerdictMap takes the verdict that the map holds for what was loaded.
func (e Exprs) VerdictMap(set string) Exprs {
	return e.add("lookup", lookupOf(set).PutUint32(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_VERDICT))
}

func (e Exprs) immediate(register uint32, data attrs) Exprs {
	return e.add("immediate", attrs{}.PutUint32(unix.NFTA_IMMEDIATE_DREG, register).Nest(unix.NFTA_IMMEDIATE_DATA, data))
}

// Verdict ends the rule. Only a jump or a goto names a chain.
func (e Exprs) Verdict(code int32, chain string) Exprs {
	return e.immediate(unix.NFT_REG_VERDICT, verdictData(code, chain))
}

// Translation is how a NAT statement chooses the source port.
type Translation struct {
	// Ports is zero where any port will do.
	Ports  policy.PortRange
	Random bool
}

func (t Translation) flags() uint32 {
	if t.Random {
		return natRandomFully
	}
	return 0
}

// Port returns a port as the kernel compares it.
func Port(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }

// Address loads a constant address.
func (e Exprs) Address(addr netip.Addr) Exprs {
	return e.immediate(unix.NFT_REG_1, value(addr.AsSlice()))
}

// SNAT translates the source to the address that was loaded.
func (e Exprs) SNAT(family uint8, t Translation) Exprs {
	snat := attrs{}.PutUint32(unix.NFTA_NAT_TYPE, unix.NFT_NAT_SNAT).PutUint32(unix.NFTA_NAT_FAMILY, uint32(family)).
		PutUint32(unix.NFTA_NAT_REG_ADDR_MIN, unix.NFT_REG_1).PutUint32(unix.NFTA_NAT_FLAGS, t.flags())
	e, snat = withPorts(e, snat, t.Ports, unix.NFT_REG_2, unix.NFTA_NAT_REG_PROTO_MIN, unix.NFTA_NAT_REG_PROTO_MAX)
	return e.add("nat", snat)
}

// Masquerade translates the source to the outgoing interface's address.
func (e Exprs) Masquerade(t Translation) Exprs {
	flags := t.flags()
	if t.Ports != (policy.PortRange{}) {
		// Unlike snat, masquerade ignores its ports without this flag.
		flags |= natPortsGiven
	}
	masq := attrs{}.PutUint32(unix.NFTA_MASQ_FLAGS, flags)
	e, masq = withPorts(e, masq, t.Ports, unix.NFT_REG_1, unix.NFTA_MASQ_REG_PROTO_MIN, unix.NFTA_MASQ_REG_PROTO_MAX)
	return e.add("masq", masq)
}

// withPorts loads a port range from register on, and points nat at it.
func withPorts(e Exprs, nat attrs, ports policy.PortRange, register uint32, minAttr, maxAttr uint16) (Exprs, attrs) {
	if ports == (policy.PortRange{}) {
		return e, nat
	}
	e, nat = e.immediate(register, value(Port(ports.First))), nat.PutUint32(minAttr, register)
	if ports.Last != ports.First {
		e, nat = e.immediate(register+1, value(Port(ports.Last))), nat.PutUint32(maxAttr, register+1)
	}
	return e, nat
}
