package nftables

import (
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// bridgeOutput sees each frame that the node itself sends to a bridge's port.
func bridgeOutput() nft.Hook {
	const localOut, filter = 3, -200 // from linux/netfilter_bridge.h
	return filterAt(localOut, filter)
}

// backToSender copies the end of the destination into its MAC. A sender's MAC ends
// in its address, and VXLAN has learnt where that MAC is.
func backToSender(f plan.Family) nft.Exprs {
	h := headerOf(f)
	return nft.Exprs{}.Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, h.source+2*h.length-4, 4, unix.NFT_REG_1).StorePayload(unix.NFT_PAYLOAD_LL_HEADER, 2, 4)
}

// bridgeTable is for a gateway. It gives all that enters a tunnel, probes too,
// a mark, without which a routing rule drops the outer packet.
func bridgeTable(l *egress.Layout) *whole {
	w := &whole{id: frameTable()}
	if len(l.Served()) == 0 {
		return w
	}
	carrying := func(protocol uint16) nft.Exprs {
		return nft.Exprs{}.Meta(unix.NFT_META_PROTOCOL).Equals(etherType(protocol)...)
	}
	to6 := func(start []byte) nft.Exprs {
		return headerOf(plan.IPv6).loadDestination(carrying(unix.ETH_P_IPV6), uint32(len(start)), unix.NFT_REG_1).Equals(start...)
	}
	// Beside a match on the protocol, nft would list these in a form that it cannot load.
	for _, f := range plan.Families() {
		w.chain("back"+suffix(f), backToSender(f))
	}
	w.chain("answers", drop(carrying(unix.ETH_P_ARP)), drop(to6([]byte{0xfe, 0x80})))
	var ports []nft.Exprs
	for _, t := range l.Tunnels {
		ports = append(ports, join(out(routing.PortOf(t.Device())), goTo(t.Device())))
		var rules []nft.Exprs
		if t.IsServed() {
			w.sets = append(w.sets, withheldSet(t))
			rules = []nft.Exprs{
				nft.Exprs{}.Meta(unix.NFT_META_PROTOCOL).InSet(withheldSet(t).Name).Verdict(unix.NFT_JUMP, "answers"),
				carrying(unix.ETH_P_IP).Verdict(unix.NFT_JUMP, "back4"),
				to6(egress.AllSenders6().Addr().AsSlice()[:8]).Verdict(unix.NFT_JUMP, "back6"),
			}
		}
		if name := "probe_" + t.Device(); l.IsTwin(t) {
			w.chain(name, probeAsAnySender(t))
			rules = []nft.Exprs{join(carrying(unix.ETH_P_ARP), jump(name))}
		}
		w.chain(t.Device(), append(rules, nft.Exprs{}.ReplaceMark(l.Mask.Route(0).Value))...)
	}
	w.base("output", bridgeOutput(), ports...)
	return w
}
