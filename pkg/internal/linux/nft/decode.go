package nft

import (
	"bytes"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// expression is one step of a rule, without its registers and without the
// defaults that the kernel fills in.
type expression struct {
	name string
	// kind is a load's key or header, an operator, a NAT's type, a verdict or an extension's revision.
	kind                  uint64
	offset, length, flags uint64
	// value is also an extension's C struct.
	value, mask attrs
	// target names a chain, a set or one of iptables' extensions.
	target string
}

// decode is small enough to be inlined, so that the usual rule's list stays on the caller's stack.
func (e Exprs) decode() []expression {
	const usual = 16
	return e.appendDecoded(make([]expression, 0, usual))
}

func (e Exprs) appendDecoded(list []expression) []expression {
	for _, item := range attrs(e).All() {
		name, a := item.Get(unix.NFTA_EXPR_NAME).Text(), item.Get(unix.NFTA_EXPR_DATA)
		if name != "range" || a.Get(unix.NFTA_RANGE_OP).Uint() != unix.NFT_RANGE_EQ {
			list = append(list, decodeExpression(name, a))
			continue
		}
		// We write two comparisons, and from version 1.1 on nft reloads them as a range.
		list = append(list,
			expression{name: "cmp", kind: unix.NFT_CMP_GTE, value: a.Get(unix.NFTA_RANGE_FROM_DATA).Get(unix.NFTA_DATA_VALUE)},
			expression{name: "cmp", kind: unix.NFT_CMP_LTE, value: a.Get(unix.NFTA_RANGE_TO_DATA).Get(unix.NFTA_DATA_VALUE)})
	}
	return list
}

func decodeExpression(name string, a attrs) expression {
	x := expression{name: name}
	number := func(kind uint16) uint64 { return a.Get(kind).Uint() }
	data := func(kind uint16) attrs { return a.Get(kind).Get(unix.NFTA_DATA_VALUE) }
	switch name {
	case "meta":
		x.kind, x.flags = number(unix.NFTA_META_KEY), number(unix.NFTA_META_SREG)
	case "ct":
		x.kind, x.flags = number(unix.NFTA_CT_KEY), number(unix.NFTA_CT_SREG)
	case "rt":
		x.kind = number(unix.NFTA_RT_KEY)
	case "fib":
		x.kind, x.flags = number(unix.NFTA_FIB_RESULT), number(unix.NFTA_FIB_FLAGS)
	case "exthdr":
		x.kind, x.offset, x.length = number(unix.NFTA_EXTHDR_TYPE), number(unix.NFTA_EXTHDR_OFFSET), number(unix.NFTA_EXTHDR_LEN)
	case "payload":
		x.kind, x.offset, x.length = number(unix.NFTA_PAYLOAD_BASE), number(unix.NFTA_PAYLOAD_OFFSET), number(unix.NFTA_PAYLOAD_LEN)
	case "numgen":
		x.kind, x.length = number(unix.NFTA_NG_TYPE), number(unix.NFTA_NG_MODULUS)
	case "hash":
		x.kind, x.length = number(unix.NFTA_HASH_SEED), number(unix.NFTA_HASH_MODULUS)
	case "dynset":
		x.kind, x.target = number(unix.NFTA_DYNSET_OP), a.Get(unix.NFTA_DYNSET_SET_NAME).Text()
	case "cmp":
		x.kind, x.value = number(unix.NFTA_CMP_OP), data(unix.NFTA_CMP_DATA)
	case "bitwise":
		x.mask, x.value = data(unix.NFTA_BITWISE_MASK), data(unix.NFTA_BITWISE_XOR)
	case "immediate":
		x.value = data(unix.NFTA_IMMEDIATE_DATA)
		if verdict := a.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT); verdict != nil {
			x.name, x.kind, x.target = "verdict", verdict.Get(unix.NFTA_VERDICT_CODE).Uint(), verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
		}
	case "lookup":
		x.flags, x.target = number(unix.NFTA_LOOKUP_FLAGS), a.Get(unix.NFTA_LOOKUP_SET).Text()
		if register := a.Get(unix.NFTA_LOOKUP_DREG); register != nil && register.Uint() == unix.NFT_REG_VERDICT {
			x.name = "vmap"
		}
	case "nat":
		x.kind, x.flags = number(unix.NFTA_NAT_TYPE), number(unix.NFTA_NAT_FLAGS)&natRandomFully
	case "masq":
		x.flags = number(unix.NFTA_MASQ_FLAGS) & natRandomFully
	case "match":
		x.value, x.target = a.Get(unix.NFTA_MATCH_INFO), a.Get(unix.NFTA_MATCH_NAME).Text()
	case "target":
		x.kind, x.value, x.target = number(unix.NFTA_TARGET_REV), a.Get(unix.NFTA_TARGET_INFO), a.Get(unix.NFTA_TARGET_NAME).Text()
	}
	return x
}

// Equal reports whether two rules mean the same, as one that we wrote and its listing by the kernel do.
func (e Exprs) Equal(other Exprs) bool {
	return slices.EqualFunc(e.decode(), other.decode(), func(a, b expression) bool {
		return a.name == b.name && a.kind == b.kind && a.offset == b.offset && a.length == b.length && a.flags == b.flags &&
			bytes.Equal(a.value, b.value) && bytes.Equal(a.mask, b.mask) && a.target == b.target
	})
}

// Uses returns the chain and the set that the rule names, if any.
func (e Exprs) Uses() (chain, set string) {
	for _, x := range e.decode() {
		switch x.name {
		case "verdict":
			chain = x.target
		case "lookup", "vmap":
			set = x.target
		}
	}
	return chain, set
}

// IsNative reports whether the rule has nft's own NAT or conntrack expressions, which iptables cannot read.
func (e Exprs) IsNative() bool {
	return slices.ContainsFunc(e.decode(), func(x expression) bool { return slices.Contains([]string{"nat", "masq", "redir", "ct"}, x.name) })
}

// Operands returns the addresses that a rule compares with or translates to.
func (r Rule) Operands() (addrs []netip.Addr) {
	for _, x := range r.Exprs.decode() {
		if addr, ok := netip.AddrFromSlice(x.value); ok && (x.name == "cmp" || x.name == "immediate") {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
