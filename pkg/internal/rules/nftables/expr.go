package nftables

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// exprs is a rule's list of expressions. The builders emit what nft does for
// the same rule, so that a saved and reloaded rule set still passes CHECK.
// (google/nftables' encoder drops the flags of a masquerade with ports.)
type exprs nfnetlink.Attrs

type attrs = nfnetlink.Attrs

const (
	verdictDrop    = 0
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

func (e exprs) add(name string, data attrs) exprs {
	return exprs(attrs(e).Nest(unix.NFTA_LIST_ELEM, attrs{}.PutText(unix.NFTA_EXPR_NAME, name).Nest(unix.NFTA_EXPR_DATA, data)))
}

func (e exprs) meta(key uint32) exprs {
	return e.add("meta", attrs{}.PutUint32(unix.NFTA_META_KEY, key).PutUint32(unix.NFTA_META_DREG, unix.NFT_REG_1))
}

func (e exprs) ct(key uint32) exprs {
	return e.add("ct", attrs{}.PutUint32(unix.NFTA_CT_KEY, key).PutUint32(unix.NFTA_CT_DREG, unix.NFT_REG_1))
}

func (e exprs) payload(base, offset, length, register uint32) exprs {
	return e.add("payload", attrs{}.PutUint32(unix.NFTA_PAYLOAD_DREG, register).PutUint32(unix.NFTA_PAYLOAD_BASE, base).
		PutUint32(unix.NFTA_PAYLOAD_OFFSET, offset).PutUint32(unix.NFTA_PAYLOAD_LEN, length))
}

func (e exprs) cmp(op uint32, data []byte) exprs {
	return e.add("cmp", attrs{}.PutUint32(unix.NFTA_CMP_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_CMP_OP, op).
		Nest(unix.NFTA_CMP_DATA, value(data)))
}

func (e exprs) equals(data ...byte) exprs { return e.cmp(unix.NFT_CMP_EQ, data) }

func (e exprs) mask(mask []byte) exprs {
	return e.add("bitwise", attrs{}.PutUint32(unix.NFTA_BITWISE_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_BITWISE_DREG, unix.NFT_REG_1).
		PutUint32(unix.NFTA_BITWISE_LEN, uint32(len(mask))).
		Nest(unix.NFTA_BITWISE_MASK, value(mask)).Nest(unix.NFTA_BITWISE_XOR, value(make([]byte, len(mask)))))
}

func (e exprs) anyBit(bits uint32) exprs {
	return e.mask(binary.NativeEndian.AppendUint32(nil, bits)).cmp(unix.NFT_CMP_NEQ, make([]byte, 4))
}

// chance matches n times in outOf.
func (e exprs) chance(n, outOf uint32) exprs {
	e = e.add("numgen", attrs{}.PutUint32(unix.NFTA_NG_DREG, unix.NFT_REG_1).PutUint32(unix.NFTA_NG_MODULUS, outOf).
		PutUint32(unix.NFTA_NG_TYPE, unix.NFT_NG_RANDOM))
	// cmp orders by bytes, so the number must be big-endian first.
	e = e.add("byteorder", attrs{}.PutUint32(unix.NFTA_BYTEORDER_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_BYTEORDER_DREG, unix.NFT_REG_1).
		PutUint32(unix.NFTA_BYTEORDER_OP, unix.NFT_BYTEORDER_HTON).PutUint32(unix.NFTA_BYTEORDER_LEN, 4).PutUint32(unix.NFTA_BYTEORDER_SIZE, 4))
	return e.cmp(unix.NFT_CMP_LT, binary.BigEndian.AppendUint32(nil, n))
}

func lookupOf(set string) attrs {
	return attrs{}.PutText(unix.NFTA_LOOKUP_SET, set).PutUint32(unix.NFTA_LOOKUP_SREG, unix.NFT_REG_1)
}

func (e exprs) inSet(set string) exprs { return e.add("lookup", lookupOf(set)) }

func (e exprs) verdictMap(set string) exprs {
	return e.add("lookup", lookupOf(set).PutUint32(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_VERDICT))
}

func (e exprs) immediate(register uint32, data attrs) exprs {
	return e.add("immediate", attrs{}.PutUint32(unix.NFTA_IMMEDIATE_DREG, register).Nest(unix.NFTA_IMMEDIATE_DATA, data))
}

func (e exprs) verdict(code int32, chain string) exprs {
	return e.immediate(unix.NFT_REG_VERDICT, verdictData(code, chain))
}

// expression is one step of a rule that the kernel listed.
type expression struct {
	name string
	data attrs
}

func (e exprs) list() []expression {
	var list []expression
	for _, item := range attrs(e).All() {
		list = append(list, expression{item.Get(unix.NFTA_EXPR_NAME).Text(), item.Get(unix.NFTA_EXPR_DATA)})
	}
	return list
}

// uses returns the chain and the set that the rule names, if any.
func (e exprs) uses() (chain, set string) {
	for _, x := range e.list() {
		switch x.name {
		case "immediate":
			chain = x.data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT).Get(unix.NFTA_VERDICT_CHAIN).Text()
		case "lookup":
			set = x.data.Get(unix.NFTA_LOOKUP_SET).Text()
		}
	}
	return chain, set
}

// Operands returns the addresses that a rule compares with or translates to.
func (r Rule) Operands() []netip.Addr {
	var addrs []netip.Addr
	for _, x := range r.exprs.list() {
		var data attrs
		switch x.name {
		case "cmp":
			data = x.data.Get(unix.NFTA_CMP_DATA)
		case "immediate":
			data = x.data.Get(unix.NFTA_IMMEDIATE_DATA)
		}
		if addr, ok := netip.AddrFromSlice(data.Get(unix.NFTA_DATA_VALUE)); ok {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// meaning is the same for a rule as we wrote it and as the kernel lists it,
// with its defaults filled in.
func (e exprs) meaning() string {
	var text strings.Builder
	for _, x := range e.list() {
		text.WriteString(";" + x.name)
		numbers := func(kinds ...uint16) {
			for _, kind := range kinds {
				fmt.Fprintf(&text, " %d", x.data.Get(kind).Uint())
			}
		}
		data := func(kind uint16) {
			verdict := x.data.Get(kind).Get(unix.NFTA_DATA_VERDICT)
			fmt.Fprintf(&text, " %x %d %s", x.data.Get(kind).Get(unix.NFTA_DATA_VALUE),
				verdict.Get(unix.NFTA_VERDICT_CODE).Uint(), verdict.Get(unix.NFTA_VERDICT_CHAIN).Text())
		}
		switch x.name {
		case "meta":
			numbers(unix.NFTA_META_KEY)
		case "ct":
			numbers(unix.NFTA_CT_KEY)
		case "payload":
			numbers(unix.NFTA_PAYLOAD_BASE, unix.NFTA_PAYLOAD_OFFSET, unix.NFTA_PAYLOAD_LEN)
		case "numgen":
			numbers(unix.NFTA_NG_MODULUS, unix.NFTA_NG_TYPE)
		case "cmp":
			numbers(unix.NFTA_CMP_OP)
			data(unix.NFTA_CMP_DATA)
		case "bitwise":
			data(unix.NFTA_BITWISE_MASK)
		case "immediate":
			data(unix.NFTA_IMMEDIATE_DATA)
		case "lookup":
			numbers(unix.NFTA_LOOKUP_FLAGS)
			text.WriteString(x.data.Get(unix.NFTA_LOOKUP_SET).Text())
		case "nat":
			numbers(unix.NFTA_NAT_TYPE)
			fmt.Fprint(&text, x.data.Get(unix.NFTA_NAT_FLAGS).Uint()&natRandomFully)
		case "masq":
			fmt.Fprint(&text, x.data.Get(unix.NFTA_MASQ_FLAGS).Uint()&natRandomFully)
		}
	}
	return text.String()
}
