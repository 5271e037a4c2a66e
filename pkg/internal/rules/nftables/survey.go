package nftables

import (
	"fmt"
	"math/bits"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// NATChain is another program's base chain for source NAT.
type NATChain struct {
	Table    TableID
	Name     string
	Priority int32
}

// OtherNATChains lists the source NAT chains outside our table.
func OtherNATChains(conn *nfnetlink.Conn) ([]NATChain, error) {
	replies, err := conn.Dump(nfnetlink.Message{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETCHAIN})
	if nfnetlink.Unsupported(err) {
		return nil, nil
	}
	var chains []NATChain
	for _, m := range replies {
		table, hook := TableID{m.Family, m.Attrs.Get(unix.NFTA_CHAIN_TABLE).Text()}, m.Attrs.Get(unix.NFTA_CHAIN_HOOK)
		if table != Ours() && m.Attrs.Get(unix.NFTA_CHAIN_TYPE).Text() == "nat" && hook.Get(unix.NFTA_HOOK_HOOKNUM).Uint() == unix.NF_INET_POST_ROUTING {
			chains = append(chains, NATChain{table, m.Attrs.Get(unix.NFTA_CHAIN_NAME).Text(), int32(hook.Get(unix.NFTA_HOOK_PRIORITY).Uint())})
		}
	}
	return chains, err
}

// String returns the table as nft's commands name it.
func (t TableID) String() string {
	switch t.Family {
	case unix.NFPROTO_IPV4:
		return "ip " + t.Name
	case unix.NFPROTO_IPV6:
		return "ip6 " + t.Name
	case unix.NFPROTO_INET:
		return "inet " + t.Name
	}
	return fmt.Sprintf("%d %s", t.Family, t.Name)
}

// Handle returns the number by which nft can delete the rule.
func (r Rule) Handle() uint64 { return r.handle.Uint() }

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
}

// Gist reads the rule.
func (r Rule) Gist() Gist {
	var g Gist
	var loaded expression
	var mask attrs
	for _, x := range r.exprs.list() {
		switch x.name {
		case "payload", "meta", "ct":
			loaded, mask = x, nil
			g.Marked = g.Marked || x.name == "meta" && x.data.Get(unix.NFTA_META_KEY).Uint() == unix.NFT_META_MARK
		case "bitwise":
			mask = x.data.Get(unix.NFTA_BITWISE_MASK).Get(unix.NFTA_DATA_VALUE)
		case "cmp":
			g.compare(r.Table, loaded, mask, x)
		case "xfrm", "rt":
			loaded, g.IPsec = x, true
		case "masq", "nat":
			g.Translates = true
		case "immediate":
			const accept = 1
			verdict := x.data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
			code := int32(verdict.Get(unix.NFTA_VERDICT_CODE).Uint())
			g.Accepts, g.Returns, g.Next = code == accept, code == unix.NFT_RETURN, verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
		}
	}
	return g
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
