package guard

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
)

const (
	baseChain   = "prerouting"
	checkChain  = "check"
	taggedChain = "tagged"

	// vethSet holds the veths that are checked.
	vethSet = "veths"
	// containerSet is read by no rule, only by the fast paths.
	containerSet = "containers"

	// nft's numbers for the types of keys, and how it packs those of a concatenation.
	typeIPv4, typeIPv6, typeName = 7, 8, 41
	concatShift                  = 6
)

// version is what differs between IPv4 and IPv6.
type version struct {
	// ownSet holds each veth with each address that it may send. Failing that, it
	// may send none of guardedSet, which are containers', and none of snatSet.
	ownSet, guardedSet, snatSet string

	nfproto        uint8
	etherType      uint16
	source, length uint32
	keyType        uint32
}

func versions() [2]version {
	return [2]version{
		{"own4", "guarded4", "snat4", unix.NFPROTO_IPV4, unix.ETH_P_IP, 12, 4, typeIPv4},
		{"own6", "guarded6", "snat6", unix.NFPROTO_IPV6, unix.ETH_P_IPV6, 8, 16, typeIPv6},
	}
}

func sets(family uint8) []nft.Set {
	all := []nft.Set{{Name: vethSet, KeyLen: unix.IFNAMSIZ, KeyType: typeName}}
	for _, v := range versions() {
		all = append(all,
			nft.Set{Name: v.guardedSet, KeyLen: v.length, KeyType: v.keyType},
			nft.Set{Name: v.snatSet, KeyLen: v.length, KeyType: v.keyType},
			nft.Set{Name: v.ownSet, KeyLen: unix.IFNAMSIZ + v.length, KeyType: typeName<<concatShift | v.keyType})
	}
	if family == unix.NFPROTO_INET {
		all = append(all, nft.Set{Name: containerSet, KeyLen: unix.IFNAMSIZ, KeyType: typeName})
	}
	return all
}

type chain struct {
	name  string
	hook  nft.Hook
	rules []nft.Exprs
}

// chains returns a table's chains. The inet family sees a routed veth by its own
// name and a bridged one by its bridge's, so each needs its own table.
func chains(family uint8) []chain {
	// Both families number prerouting 0. This is ahead of br_netfilter, of
	// reassembly (-400) and of conntrack, so a forged packet leaves no trace in them.
	hook := nft.Hook{Type: "filter", Number: unix.NF_INET_PRE_ROUTING, Priority: -450}
	// Some plugins name a link that many share as the node's end.
	isVeth := nft.Exprs{}.Meta(nft.MetaIIFKind).Equals(nft.Name("veth")...)
	enter := []nft.Exprs{isVeth.Meta(unix.NFT_META_IIFNAME).InSet(vethSet).Verdict(unix.NFT_GOTO, checkChain)}

	var accepts, drops []nft.Exprs
	for _, v := range versions() {
		pair := v.match(family).Meta(unix.NFT_META_IIFNAME).Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, v.source, v.length, unix.NFT_REG_2)
		accepts = append(accepts, pair.InSet(v.ownSet).Verdict(nft.Accept, ""))
		for _, set := range []string{v.guardedSet, v.snatSet} {
			source := v.match(family).Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, v.source, v.length, unix.NFT_REG_1)
			drops = append(drops, source.InSet(set).Verdict(nft.Drop, ""))
		}
	}
	// Each table decides its usual packet first: here one from another link, and on
	// a bridge a container's own.
	if family == unix.NFPROTO_INET {
		return []chain{{baseChain, hook, enter}, {name: checkChain, rules: append(accepts, drops...)}}
	}
	base, check := chain{baseChain, hook, append(accepts, enter...)}, chain{name: checkChain, rules: drops}
	for _, tag := range []uint16{unix.ETH_P_8021Q, unix.ETH_P_8021AD} {
		check.rules = append(check.rules, hasEtherType(tag).Verdict(unix.NFT_GOTO, taggedChain))
	}
	return []chain{base, check, stackedTags()}
}

// stackedTags is for frames with two VLAN tags or more. A bridge sees through only
// one, while the node strips any number with the ID 0, so those could hide a source.
// The rules need a chain of their own: nft 1.0.6 aborts when it lists them after
// a test of the protocol.
func stackedTags() chain {
	const outerTag, innerTag = 14, 0
	dropsID0 := func(header, offset uint32) nft.Exprs {
		return nft.Exprs{}.Payload(header, offset, 2, unix.NFT_REG_1).Mask([]byte{0x0f, 0xff}).Equals(0, 0).Verdict(nft.Drop, "")
	}
	return chain{name: taggedChain, rules: []nft.Exprs{
		dropsID0(unix.NFT_PAYLOAD_LL_HEADER, outerTag),
		dropsID0(unix.NFT_PAYLOAD_NETWORK_HEADER, innerTag),
	}}
}

func (v version) match(family uint8) nft.Exprs {
	if family == unix.NFPROTO_INET {
		return nft.Exprs{}.Meta(unix.NFT_META_NFPROTO).Equals(v.nfproto)
	}
	return hasEtherType(v.etherType)
}

func hasEtherType(etherType uint16) nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_PROTOCOL).Equals(binary.BigEndian.AppendUint16(nil, etherType)...)
}

// create adds the batch's table, with its sets empty.
func create(b *nft.Batch) {
	b.AddTable()
	for _, s := range sets(b.Table.Family) {
		if s.KeyType == typeName {
			b.AddNameSet(s)
		} else {
			b.AddSet(s)
		}
	}
	all := chains(b.Table.Family)
	for _, c := range all {
		if c.hook == (nft.Hook{}) {
			b.AddChain(c.name)
		} else {
			b.AddBaseChain(c.name, c.hook)
		}
	}
	for _, c := range all {
		b.AddRules(c.name, c.rules)
	}
}
