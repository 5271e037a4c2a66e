package nft

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// expression is one step of a rule that the kernel listed.
type expression struct {
	name string
	data attrs
}

func (e Exprs) list() []expression {
	var list []expression
	for _, item := range attrs(e).All() {
		list = append(list, expression{item.Get(unix.NFTA_EXPR_NAME).Text(), item.Get(unix.NFTA_EXPR_DATA)})
	}
	return list
}

// Uses returns the chain and the set that the rule names, if any.
func (e Exprs) Uses() (chain, set string) {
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

// IsNative reports whether the rule has nft's own NAT or conntrack expressions, which iptables cannot read.
func (e Exprs) IsNative() bool {
	return slices.ContainsFunc(e.list(), func(x expression) bool { return slices.Contains([]string{"nat", "masq", "redir", "ct"}, x.name) })
}

// Meaning is the same for a rule as we wrote it and as the kernel lists it,
// with its defaults filled in.
func (e Exprs) Meaning() string {
	var text strings.Builder
	for _, x := range splitRanges(e.list()) {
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
			numbers(unix.NFTA_META_KEY, unix.NFTA_META_SREG)
		case "ct":
			numbers(unix.NFTA_CT_KEY, unix.NFTA_CT_SREG)
		case "rt":
			numbers(unix.NFTA_RT_KEY)
		case "fib":
			numbers(unix.NFTA_FIB_RESULT, unix.NFTA_FIB_FLAGS)
		case "exthdr":
			numbers(unix.NFTA_EXTHDR_TYPE, unix.NFTA_EXTHDR_OFFSET, unix.NFTA_EXTHDR_LEN)
		case "payload":
			numbers(unix.NFTA_PAYLOAD_BASE, unix.NFTA_PAYLOAD_OFFSET, unix.NFTA_PAYLOAD_LEN)
		case "numgen":
			numbers(unix.NFTA_NG_MODULUS, unix.NFTA_NG_TYPE)
		case "cmp":
			numbers(unix.NFTA_CMP_OP)
			data(unix.NFTA_CMP_DATA)
		case "bitwise":
			data(unix.NFTA_BITWISE_MASK)
			data(unix.NFTA_BITWISE_XOR)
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

// splitRanges spells each range as two comparisons. We write those, and from
// version 1.1 on nft reloads them as a range.
func splitRanges(list []expression) []expression {
	var split []expression
	for _, x := range list {
		if x.name != "range" || x.data.Get(unix.NFTA_RANGE_OP).Uint() != unix.NFT_RANGE_EQ {
			split = append(split, x)
			continue
		}
		from := x.data.Get(unix.NFTA_RANGE_FROM_DATA).Get(unix.NFTA_DATA_VALUE)
		to := x.data.Get(unix.NFTA_RANGE_TO_DATA).Get(unix.NFTA_DATA_VALUE)
		split = append(split, Exprs{}.Cmp(unix.NFT_CMP_GTE, from).Cmp(unix.NFT_CMP_LTE, to).list()...)
	}
	return split
}
