// Package dnshold is what the kernel does with a resolver's reply to a container whose policy has hosts.
// While the watcher shows that it is alive, each reply waits in a queue until its addresses are learnt.
// Otherwise only the replies for listed names go there, and so are lost, and all other DNS works.
//
// An inet table sees what the node routes or sends. A bridge table has the same rules, for
// a resolver on the container's own bridge while br_netfilter is off.
package dnshold

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

const (
	port = 53
	// aliveFor is how long other DNS may wait for a watcher that has died or hangs.
	aliveFor = 2900 * time.Millisecond
	// entry is the base chain that sees the replies.
	entry = "replies"
	// beats is the one that sees the heartbeat.
	beats = "heartbeat"

	udpHeader, dnsHeader = 8, 12
)

// heartbeat is where the watcher sends a packet to show that it is alive. A commit
// as often would make every long run of nft or iptables-nft on the node start again, for ever.
func heartbeat() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 105, 112, 109}), port)
}

// aliveSet holds the DNS port while the watcher is alive.
func aliveSet() nft.Set {
	const typePort = 13
	return nft.Set{Name: "alive", Flags: unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL, KeyLen: 2, KeyType: typePort, Timeout: aliveFor}
}

func askerSet(f plan.Family) nft.Set {
	const typeIPv4, typeIPv6 = 7, 8
	if f == plan.IPv4 {
		return nft.Set{Name: "askers4", KeyLen: 4, KeyType: typeIPv4}
	}
	return nft.Set{Name: "askers6", KeyLen: 16, KeyType: typeIPv6}
}

type chain struct {
	name  string
	hook  nft.Hook
	rules []nft.Exprs
}

func transport(e nft.Exprs, offset, length int) nft.Exprs {
	return e.Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, uint32(offset), uint32(length), unix.NFT_REG_1)
}

func over(protocol byte) nft.Exprs { return nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(protocol) }

func goTo(e nft.Exprs, chain string) nft.Exprs { return e.Verdict(unix.NFT_GOTO, chain) }

func jump(e nft.Exprs, chain string) nft.Exprs { return e.Verdict(unix.NFT_JUMP, chain) }

func accept(e nft.Exprs) nft.Exprs { return e.Verdict(nft.Accept, "") }

// chainsOf returns the rules of the inet or the bridge table.
func chainsOf(family uint8, goal backend.DNSGoal, queue uint16) []chain {
	// After source NAT, where a Service's reply has the Service's address again.
	hook, asked := nft.Hook{Type: "filter", Number: unix.NF_INET_POST_ROUTING, Priority: backend.SourceNATPriority + 40}, "asked"
	var chains []chain
	if family == unix.NFPROTO_BRIDGE {
		// Conntrack does not see these frames.
		hook, asked = nft.Hook{Type: "filter", Number: unix.NF_INET_FORWARD}, "reply"
	} else {
		chains = []chain{askedChain()}
	}
	if canQueue(family, goal.Queueing) {
		chains = append(chains, heartbeatChain(family))
	}
	fromPort := func(protocol byte) nft.Exprs {
		return goTo(transport(over(protocol), 0, 2).Equals(nft.Port(port)...), "askers")
	}
	chains = append(chains,
		chain{entry, hook, []nft.Exprs{fromPort(unix.IPPROTO_UDP), fromPort(unix.IPPROTO_TCP)}},
		chain{name: "askers", rules: []nft.Exprs{goTo(toAsker(family, plan.IPv4), asked), goTo(toAsker(family, plan.IPv6), asked)}},
		chain{name: "hold", rules: []nft.Exprs{holdRule(family, goal.Queueing, queue)}})
	return append(chains, replyChains(goal)...)
}

func canQueue(family uint8, queueing backend.Queueing) bool {
	return family == unix.NFPROTO_INET || queueing == backend.NativeQueue
}

func toAsker(family uint8, f plan.Family) nft.Exprs {
	return destination(family, f).InSet(askerSet(f).Name)
}

// destination loads that of a packet of one IP version.
func destination(family uint8, f plan.Family) nft.Exprs {
	nfproto, etherType, offset := byte(unix.NFPROTO_IPV4), uint16(unix.ETH_P_IP), uint32(16)
	if f == plan.IPv6 {
		nfproto, etherType, offset = unix.NFPROTO_IPV6, unix.ETH_P_IPV6, 24
	}
	match := nft.Exprs{}.Meta(unix.NFT_META_NFPROTO).Equals(nfproto)
	if family == unix.NFPROTO_BRIDGE {
		match = nft.Exprs{}.Meta(unix.NFT_META_PROTOCOL).Equals(binary.BigEndian.AppendUint16(nil, etherType)...)
	}
	return match.Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, offset, askerSet(f).KeyLen, unix.NFT_REG_1)
}

// askedChain passes over what nobody asked for. A cache on the node may answer untracked.
func askedChain() chain {
	const reply, untracked = 1, 1 << 6
	return chain{name: "asked", rules: []nft.Exprs{
		goTo(nft.Exprs{}.Ct(unix.NFT_CT_DIRECTION).Equals(reply), "reply"),
		accept(nft.Exprs{}.Meta(unix.NFT_META_IIF).Cmp(unix.NFT_CMP_NEQ, nft.Number(0))),
		goTo(nft.Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(untracked), "reply"),
	}}
}

func heartbeatChain(family uint8) chain {
	const beforeAll = -460
	rule := destination(family, plan.IPv4).Equals(heartbeat().Addr().AsSlice()...)
	if family == unix.NFPROTO_INET {
		// Any user can send to that address, but not onto a bridge.
		rule = rule.Meta(unix.NFT_META_SKUID).Equals(nft.Number(0)...)
	}
	rule = transport(append(rule, over(unix.IPPROTO_UDP)...), 2, 2).Refresh(aliveSet().Name).Verdict(nft.Drop, "")
	return chain{beats, nft.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_OUT, Priority: beforeAll}, []nft.Exprs{rule}}
}

// holdRule never bypasses the queue, which would let a listed name's reply through unlearnt.
func holdRule(family uint8, queueing backend.Queueing, queue uint16) nft.Exprs {
	switch {
	case queueing == backend.NativeQueue:
		return nft.Exprs{}.Queue(queue)
	case !canQueue(family, queueing):
		return nft.Exprs{}.Verdict(nft.Drop, "")
	}
	return nft.Exprs{}.QueueByTarget(queue)
}

// replyChains find a listed name without the watcher. A rule can only load from a fixed
// offset, so there is a chain of the exact names for each place at which a question may start.
func replyChains(goal backend.DNSGoal) (chains []chain) {
	exact := func(offset int) string {
		name := "exact" + strconv.Itoa(offset)
		chains = append(chains, chain{name: name, rules: exactRules(goal.Hosts, offset)})
		return name
	}
	const answerCount, dataOffset, flags, syn = udpHeader + 6, 12, 13, 2
	reply := []nft.Exprs{
		accept(transport(over(unix.IPPROTO_UDP), answerCount, 2).Equals(0, 0)),
		goTo(transport(nil, 0, 2).InSet(aliveSet().Name), "hold"),
		jump(nil, "wildcards"),
		goTo(over(unix.IPPROTO_UDP), exact(udpHeader+dnsHeader)),
		accept(transport(over(unix.IPPROTO_TCP), flags, 1).Mask([]byte{syn}).Cmp(unix.NFT_CMP_NEQ, []byte{0})),
	}
	// With timestamps or without, and with a message's length in the same segment or the one before.
	for _, header := range []int{20, 32} {
		name := "tcp" + strconv.Itoa(header)
		starts := []nft.Exprs{jump(nil, exact(header+dnsHeader)), jump(nil, exact(header+2+dnsHeader))}
		chains = append(chains, chain{name: name, rules: starts})
		reply = append(reply, goTo(transport(nil, dataOffset, 1).Mask([]byte{0xf0}).Equals(byte(header/4<<4)), name))
	}
	return append(chains, chain{name: "reply", rules: append(reply, goTo(nil, "hold"))}, chain{name: "wildcards", rules: wildcardRules(goal.Hosts)})
}
