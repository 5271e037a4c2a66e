package nftables

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// The rules of a node that may hold a floating address. They are the same whether it does or not.

// ownIfHeld returns the rules that let a new connection of the node's own containers leave directly
// while it has the address. fib looks up only a packet's addresses, so the packet borrows that one.
func (r *pathRules) ownIfHeld() (rules []nft.Exprs) {
	for _, g := range r.goal.Groups {
		for _, f := range r.goal.Families() {
			to, mayHold := g.FloatingSource(f)
			if !mayHold {
				continue
			}
			name, ipv6 := "held"+suffix(f)+"_"+slotName(g.Slot), f == plan.IPv6
			r.chain(name,
				ofFamily(f).Address(to).StoreSource(ipv6),
				join(nft.Exprs{}.FromLocal(), label(egress.Label{Own: true})),
				ofFamily(f).OriginalSource(ipv6).StoreSource(ipv6))
			rules = append(rules, join(withStatus(ctStatusConfirmed, 0), labelled(egress.Label{Path: g.Slot}), ofFamily(f), jump(name)))
		}
	}
	return rules
}

// keepingPorts returns the chain in which a holder translates. It keeps the port that the sender
// has chosen at random, so the next holder gives an open connection the same.
func (r *pathRules) keepingPorts(t egress.Tunnel, f plan.Family) string {
	to, _ := t.Node.Source(f)
	snat := func(ports policy.PortRange) nft.Exprs {
		return ofFamily(f).Address(to).SNAT(headerOf(f).proto, nft.Translation{Ports: ports})
	}
	name := "keep" + suffix(f) + "_" + t.Device()
	if len(t.Ports) == 0 {
		r.chain(name, snat(policy.PortRange{}))
		return name
	}
	var rules []nft.Exprs
	for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP} {
		for _, ports := range t.Ports {
			rules = append(rules, join(renderPorts(ofProtocol(protocol), sourcePortFrom, ports), snat(ports)))
		}
	}
	r.chain(name, append(rules, jump(r.program(plan.GatewaySource(f, t.Node.Pool(f), t.Ports), r.programs)))...)
	return name
}

func poolOf(addr netip.Addr) policy.Pool { return policy.Pool{Addresses: []netip.Addr{addr}} }

// strays drops what a server sends to a new holder before the client has, and which the node
// would answer with a reset. An elected holder takes no connection at all on the address.
func (r *pathRules) strays() {
	const ctStateNew = 1 << 3
	unknown := nft.Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(ctStateNew | ctStateInvalid)
	notOpening := tcpFlags(tcpSYN|tcpACK).Cmp(unix.NFT_CMP_NEQ, []byte{tcpSYN})
	var late, early []nft.Exprs
	for _, t := range r.goal.Served() {
		for _, to := range t.Node.To {
			switch {
			case t.Elected != "":
				early = append(early, drop(join(unknown, toAddress(to), notICMP(plan.FamilyOf(to)))))
			case t.Floats:
				late = append(late, drop(join(unknown, toAddress(to), notOpening)))
			}
		}
	}
	if len(late) > 0 {
		// IPVS may serve on the same address, and takes its packets first.
		r.base("strays", filterAt(unix.NF_INET_LOCAL_IN, afterAll), late...)
	}
	if len(early) > 0 {
		// That is ahead of the DNAT of a NodePort or a hostPort.
		r.base("closed", filterAt(unix.NF_INET_PRE_ROUTING, mangle), early...)
	}
}

// staleSet holds the families in which a sender's packet has lately been outside its connection's window.
func staleSet(t egress.Tunnel) nft.Set {
	set := answeringSet(t)
	set.Name = "stale_" + t.Device()
	return set
}

// noteStale goes by bare ACKs, since one with no entry would start a new one, and not be invalid.
func (r *pathRules) noteStale(t egress.Tunnel) []nft.Exprs {
	if !t.Floats {
		return nil
	}
	r.sets = append(r.sets, staleSet(t))
	isBareACK := tcpFlags(tcpFIN | tcpSYN | tcpRST | tcpACK).Equals(tcpACK)
	return []nft.Exprs{join(nft.Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(ctStateInvalid), isBareACK).Meta(unix.NFT_META_NFPROTO).Refresh(staleSet(t).Name)}
}

// IsStale reports whether a floating tunnel has lately brought a packet that its entry knew nothing of.
func (t PathTables) IsStale(tunnel egress.Tunnel) (bool, error) {
	elements, err := PathTable().Elements(t.Conn, staleSet(tunnel).Name)
	return len(elements) > 0, err
}

const tcpFIN, tcpSYN, tcpRST, tcpACK = 0x01, 0x02, 0x04, 0x10

func tcpFlags(mask byte) nft.Exprs {
	const flagsFrom = 13
	return ofProtocol(unix.IPPROTO_TCP).Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, flagsFrom, 1, unix.NFT_REG_1).Mask([]byte{mask})
}

func toAddress(addr netip.Addr) nft.Exprs {
	return destinationOf(plan.FamilyOf(addr)).Equals(addr.AsSlice()...)
}

func notICMP(f plan.Family) nft.Exprs {
	protocol := byte(unix.IPPROTO_ICMP)
	if f == plan.IPv6 {
		protocol = unix.IPPROTO_ICMPV6
	}
	return nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Cmp(unix.NFT_CMP_NEQ, []byte{protocol})
}

// setVNI rewrites an outer packet between a twin's true VNI and its device's.
func setVNI(t egress.Tunnel) nft.Exprs {
	word := binary.BigEndian.AppendUint32(nil, t.VNI<<8)
	return nft.Exprs{}.Bytes(word...).StorePayload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, vniFrom, uint32(len(word)))
}

// probeAsAnySender gives a twin's ARP the source of any other sender's. The holder
// has a twin too, and would not answer one from its own address.
func probeAsAnySender(t egress.Tunnel) nft.Exprs {
	const senderFrom = 14
	return nft.Exprs{}.Address(t.AnySender(plan.IPv4)).StorePayload(unix.NFT_PAYLOAD_NETWORK_HEADER, senderFrom, 4)
}
