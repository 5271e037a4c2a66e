package nft

import (
	"math/bits"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// Gist is what can be told of another program's rule. Matches that it does
// not describe, negated ones among them, count as holding.
type Gist struct {
	Source, Destination netip.Prefix
	Protocol            policy.Protocol
	Port                uint16
	Out                 string
	// Marked and IPsec are set if the rule tests a mark or an IPsec policy.
	Marked, IPsec bool

	Translates, Accepts, Returns bool
	Next                         string
	// To is where a DNAT leads. Its port is 0 if the rule keeps the port.
	To netip.AddrPort
}

// Gist reads the rule.
func (r Rule) Gist() Gist {
	var g Gist
	var loaded expression
	var mask attrs
	constants := map[uint64]attrs{} // by register
	for _, x := range r.Exprs.list() {
		switch x.name {
		case "payload", "meta", "ct":
			loaded, mask = x, nil
			g.Marked = g.Marked || x.name == "meta" && x.data.Get(unix.NFTA_META_KEY).Uint() == unix.NFT_META_MARK
		case "bitwise":
			mask = x.data.Get(unix.NFTA_BITWISE_MASK).Get(unix.NFTA_DATA_VALUE)
		case "cmp":
			g.compare(r.Table, loaded, mask, x)
		case "match":
			g.matchPorts(x)
		case "target":
			g.To = dnatTarget(r.Table, x)
		case "xfrm", "rt":
			loaded, g.IPsec = x, true
		case "masq", "nat":
			g.Translates = true
			if x.name == "nat" && x.data.Get(unix.NFTA_NAT_TYPE).Uint() == unix.NFT_NAT_DNAT {
				g.To = targetOf(x, constants)
			}
		case "immediate":
			constants[x.data.Get(unix.NFTA_IMMEDIATE_DREG).Uint()] = x.data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VALUE)
			verdict := x.data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
			code := int32(verdict.Get(unix.NFTA_VERDICT_CODE).Uint())
			g.Accepts, g.Returns, g.Next = code == Accept, code == unix.NFT_RETURN, verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
		}
	}
	return g
}

func targetOf(nat expression, constants map[uint64]attrs) netip.AddrPort {
	addr, ok := netip.AddrFromSlice(constants[nat.data.Get(unix.NFTA_NAT_REG_ADDR_MIN).Uint()])
	if !ok {
		return netip.AddrPort{}
	}
	port := constants[nat.data.Get(unix.NFTA_NAT_REG_PROTO_MIN).Uint()]
	return netip.AddrPortFrom(addr, uint16(port.Uint()))
}

func (g *Gist) compare(table TableID, loaded expression, mask attrs, cmp expression) {
	data := cmp.data.Get(unix.NFTA_CMP_DATA).Get(unix.NFTA_DATA_VALUE)
	key := loaded.data.Get(unix.NFTA_META_KEY).Uint()
	if loaded.name == "meta" && key == unix.NFT_META_OIFNAME {
		g.Out = data.Text()
	}
	if cmp.data.Get(unix.NFTA_CMP_OP).Uint() != unix.NFT_CMP_EQ {
		return
	}
	if loaded.name == "meta" && key == unix.NFT_META_L4PROTO {
		g.Protocol = policy.Protocol(data.Uint())
	}
	if loaded.name != "payload" {
		return
	}
	offset := loaded.data.Get(unix.NFTA_PAYLOAD_OFFSET).Uint()
	if loaded.data.Get(unix.NFTA_PAYLOAD_BASE).Uint() == unix.NFT_PAYLOAD_TRANSPORT_HEADER {
		if offset == 2 {
			g.Port = uint16(data.Uint())
		}
		return
	}
	switch v4, v6 := table.Family != unix.NFPROTO_IPV6, table.Family != unix.NFPROTO_IPV4; {
	case table.Family == unix.NFPROTO_IPV4 && offset == 9:
		g.Protocol = policy.Protocol(data.Uint())
	case v4 && offset == 12:
		g.Source = prefixFrom(data, mask, 4)
	case v4 && offset == 16:
		g.Destination = prefixFrom(data, mask, 4)
	case v6 && offset == 8:
		g.Source = prefixFrom(data, mask, 16)
	case v6 && offset == 24:
		g.Destination = prefixFrom(data, mask, 16)
	}
}

// prefixFrom undoes nft's two forms of a prefix: a short load, or a mask.
func prefixFrom(data, mask attrs, size int) netip.Prefix {
	length := 8 * len(data)
	if mask != nil {
		length = 0
		for _, b := range mask {
			length += bits.OnesCount8(b)
		}
	}
	whole := make([]byte, size)
	copy(whole, data)
	addr, _ := netip.AddrFromSlice(whole)
	return netip.PrefixFrom(addr, length)
}

// Operands returns the addresses that a rule compares with or translates to.
func (r Rule) Operands() []netip.Addr {
	var addrs []netip.Addr
	for _, x := range r.Exprs.list() {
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
