package nftables

import (
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// baseChain is how a plan.Hook is reached. The chain has the hook's name.
type baseChain struct {
	nft.Hook
	// ctStates, unless 0, lets only packets in one of these states through.
	ctStates uint32
	// firstPackets turns away those of connections that conntrack has confirmed.
	firstPackets bool
}

const (
	dstnat, srcnat = -100, 100
	ctStateInvalid = 1 << 0
)

var baseChains = [plan.Hooks]baseChain{
	plan.Early:      {Hook: nft.Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: srcnat - 20}},
	plan.Late:       {Hook: nft.Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: srcnat + 20}},
	plan.Invalid:    {Hook: nft.Hook{Type: "filter", Number: unix.NF_INET_POST_ROUTING}, ctStates: ctStateInvalid},
	plan.Steer:      {Hook: nft.Hook{Type: "filter", Number: unix.NF_INET_PRE_ROUTING, Priority: dstnat + 10}, firstPackets: true},
	plan.SteerLocal: {Hook: filterAt(unix.NF_INET_LOCAL_OUT, dstnat+10), firstPackets: true},
	plan.Vouch:      {Hook: filterAt(unix.NF_INET_PRE_ROUTING, beforeAll-1)},
	// Ahead of the gateways' rules, which drop a chosen packet that leaves by another way.
	plan.Recall: {Hook: nft.Hook{Type: "filter", Number: unix.NF_INET_FORWARD, Priority: mangle - 10}, firstPackets: true},
}

// hookRules returns the rules of a base chain, which send each container
// address to its program.
func hookRules(hook plan.Hook) []nft.Exprs {
	var rules []nft.Exprs
	if baseChains[hook].firstPackets {
		// A packet with no connection goes on, and so cannot slip past a gateway.
		rules = append(rules, nft.Exprs{}.Ct(unix.NFT_CT_STATUS).AnyBit(ctStatusConfirmed).Verdict(unix.NFT_RETURN, ""))
	}
	for _, f := range plan.Families() {
		h := headerOf(f)
		if hook.SkipsSelfTraffic() {
			afterSource := uint32(unix.NFT_REG32_00) + h.length/4
			self := h.loadDestination(h.loadSource(h.match(nil)), h.length, afterSource)
			rules = append(rules, self.InSet(selfName(f)).Verdict(unix.NFT_RETURN, ""))
		}
		var dispatch nft.Exprs
		if states := baseChains[hook].ctStates; states != 0 {
			dispatch = dispatch.Ct(unix.NFT_CT_STATE).AnyBit(states)
		}
		rules = append(rules, h.loadSource(h.match(dispatch)).VerdictMap(mapName(hook, f)))
	}
	return rules
}
