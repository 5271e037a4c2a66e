package nftables

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// pathRules writes the inet table. The main table's steer hook has marked a flow's
// first packet by the time that it comes here.
type pathRules struct {
	whole
	goal backend.PathGoal
	// programs holds the names of the admission chains that have been added.
	programs map[string]bool
}

const (
	raw, mangle         = -300, -150
	ctStateUntracked    = 1 << 6
	original, reply     = 0, 1
	anyTunnel           = egress.DevicePrefix + "*"
	destinationPortFrom = 2
)

func filterAt(number uint32, priority int32) nft.Hook {
	return nft.Hook{Type: "filter", Number: number, Priority: priority}
}

func inetTable(goal backend.PathGoal) *whole {
	r := pathRules{whole: whole{id: PathTable()}, goal: goal, programs: map[string]bool{}}
	if len(goal.Revisions) == 0 {
		return &r.whole
	}
	r.chain(ownerPrefix + goal.Owner)
	r.guard()
	if len(goal.Slots()) > 0 {
		r.route()
		r.source()
	}
	if len(goal.Tunnels) > 0 {
		r.outer()
	}
	return &r.whole
}

func accept(e nft.Exprs) nft.Exprs { return e.Verdict(nft.Accept, "") }

func drop(e nft.Exprs) nft.Exprs { return e.Verdict(nft.Drop, "") }

func in(name string) nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_IIFNAME).Equals(nft.Name(name)...)
}

func out(e nft.Exprs, name string) nft.Exprs {
	return e.Meta(unix.NFT_META_OIFNAME).Equals(nft.Name(name)...)
}

func going(direction byte) nft.Exprs { return nft.Exprs{}.Ct(unix.NFT_CT_DIRECTION).Equals(direction) }

func ofFamily(e nft.Exprs, f plan.Family) nft.Exprs { return headerOf(f).match(e) }

func untracked() nft.Exprs {
	return nft.Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(ctStateInvalid | ctStateUntracked)
}

func (r *pathRules) ours(e nft.Exprs) nft.Exprs {
	return e.Ct(unix.NFT_CT_MARK).AnyBit(r.goal.Mask.Flag())
}

// on matches a connection that has a slot's mark.
func (r *pathRules) on(e nft.Exprs, slot egress.Slot) nft.Exprs {
	mark := r.goal.Mask.Mark(slot)
	return e.Ct(unix.NFT_CT_MARK).Bits(mark.Mask, mark.Value)
}

// send gives the packet a slot's mark, by which it is routed.
func (r *pathRules) send(e nft.Exprs, slot egress.Slot) nft.Exprs {
	mark := r.goal.Mask.Mark(slot)
	return accept(e.SetMark(mark.Mask, mark.Value))
}

func (r *pathRules) toPort() nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(unix.IPPROTO_UDP).
		Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, destinationPortFrom, 2, unix.NFT_REG_1).Equals(nft.Port(r.goal.Port)...)
}

func sourceOf(e nft.Exprs, f plan.Family) nft.Exprs { return headerOf(f).loadSource(ofFamily(e, f)) }

func destinationOf(e nft.Exprs, f plan.Family) nft.Exprs {
	h := headerOf(f)
	return h.loadDestination(h.match(e), h.length, unix.NFT_REG_1)
}

// within returns a rule for an address that was loaded, or none if no range is of its family.
func (r *pathRules) within(loaded nft.Exprs, f plan.Family, ranges []netip.Prefix, verdict func(nft.Exprs) nft.Exprs) []nft.Exprs {
	if s := plan.SetOf(f, ranges); s != nil {
		return []nft.Exprs{verdict(loaded.InSet(r.set(s)))}
	}
	return nil
}

func goTo(chain string) func(nft.Exprs) nft.Exprs {
	return func(e nft.Exprs) nft.Exprs { return e.Verdict(unix.NFT_GOTO, chain) }
}

// guard keeps what is forwarded from the tunnels' port, and a marked flow from
// any way but its own, whatever has become of the routes.
func (r *pathRules) guard() {
	var rules []nft.Exprs
	if len(r.goal.Ends) > 0 {
		rules = append(rules, r.toPort().Verdict(unix.NFT_JUMP, "port"))
		r.chain("port", append([]nft.Exprs{going(reply).Verdict(unix.NFT_RETURN, "")}, r.within(destinationOf(nil, plan.IPv4), plan.IPv4, r.goal.Ends, drop)...)...)
	}
	if len(r.goal.Tunnels) > 0 {
		const flagsFrom, syn = 13, 0x02
		rules = append(rules, nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(unix.IPPROTO_TCP).
			Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, flagsFrom, 1, unix.NFT_REG_1).Mask([]byte{syn}).Cmp(unix.NFT_CMP_NEQ, []byte{0}).Verdict(unix.NFT_JUMP, "clamp"))
		r.clamp()
	}
	if len(r.goal.Slots()) > 0 {
		rules = append(rules, goTo("diverted")(r.ours(going(original))), drop(untracked().Meta(unix.NFT_META_MARK).AnyBit(r.goal.Mask.Flag())))
		r.diverted()
	}
	r.base("guard", filterAt(unix.NF_INET_FORWARD, mangle), rules...)
}

// clamp works both ways, since a server that drops ICMP would stall a large transfer.
func (r *pathRules) clamp() {
	var rules []nft.Exprs
	for _, t := range r.goal.Tunnels {
		for _, f := range r.goal.Families() {
			const tcpHeader = 20
			ipHeader := 20
			if f == plan.IPv6 {
				ipHeader = 40
			}
			size := uint16(t.MTU - ipHeader - tcpHeader)
			rules = append(rules, ofFamily(in(t.Device()), f).ClampMSS(size), ofFamily(out(nil, t.Device()), f).ClampMSS(size))
		}
	}
	r.chain("clamp", rules...)
}

func (r *pathRules) diverted() {
	rules := []nft.Exprs{drop(out(in(anyTunnel), anyTunnel))}
	for _, t := range r.goal.Tunnels {
		if t.IsServed() {
			rules = append(rules, accept(in(t.Device())))
		} else {
			rules = append(rules, accept(out(nil, t.Device())))
		}
	}
	r.eachOwn(func(flow nft.Exprs, _ plan.Family, _ netip.Addr) { rules = append(rules, accept(flow)) })
	for _, u := range r.goal.Uplinks {
		rules = append(rules, accept(out(r.on(nil, u.Slot), u.Interface)))
	}
	r.chain("diverted", append(rules, drop(nil))...)
}

// eachOwn visits the flows of the node's containers for which it is itself the gateway.
func (r *pathRules) eachOwn(visit func(flow nft.Exprs, f plan.Family, to netip.Addr)) {
	for _, g := range r.goal.Groups {
		for _, f := range plan.Families() {
			if to, own := g.OwnSource(f); own {
				visit(ofFamily(r.on(nil, g.Slot), f), f, to)
			}
		}
	}
}

// route gives each packet of a diverted connection the mark that routes it.
func (r *pathRules) route() {
	var arrivals, replies, onward []nft.Exprs
	r.eachOwn(func(flow nft.Exprs, _ plan.Family, _ netip.Addr) {
		onward = append(onward, accept(flow.SetMark(uint32(r.goal.Mask), 0)))
	})
	for _, t := range r.goal.Tunnels {
		arrivals = append(arrivals, goTo("from_"+t.Device())(in(t.Device())))
		if t.IsServed() {
			r.admit(t)
			replies = append(replies, r.send(r.on(nil, t.Slot), t.Slot))
		} else {
			r.pin(t)
			onward = append(onward, r.send(r.on(nil, t.Slot), t.Slot))
		}
	}
	for _, g := range r.goal.Groups {
		onward = append(onward, r.send(r.on(nil, g.Slot), g.Slot))
	}
	for _, u := range r.goal.Uplinks {
		// Where the uplink has src_valid_mark, the mark lets a reply pass rp_filter.
		replies = append(replies, r.send(r.on(in(u.Interface), u.Slot), u.Slot))
		onward = append(onward, r.send(r.on(nil, u.Slot), u.Slot))
	}
	r.chain("arrivals", append(arrivals, drop(nil))...)
	r.chain("replies", append(replies, accept(nil))...)
	r.chain("marked", append([]nft.Exprs{goTo("replies")(going(reply))}, onward...)...)
	r.base("route", filterAt(unix.NF_INET_PRE_ROUTING, dstnat+20), goTo("arrivals")(in(anyTunnel)), goTo("marked")(r.ours(nil)))
}

const solicitation, advertisement = 135, 136

func neighbourDiscovery(kind byte) nft.Exprs {
	return accept(ofFamily(nil, plan.IPv6).Meta(unix.NFT_META_L4PROTO).Equals(unix.IPPROTO_ICMPV6).
		Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, unix.NFT_REG_1).Equals(kind))
}

// pin takes only replies from a gateway, and ties a TCP flow to the one that answered it.
func (r *pathRules) pin(t egress.Tunnel) {
	mark := r.goal.Mask.Mark(t.Slot)
	rules := []nft.Exprs{r.send(r.on(going(reply), t.Slot), t.Slot)}
	for _, g := range r.goal.Groups {
		if slices.Contains(g.Tunnels, t.VNI) {
			tcp := r.on(going(reply), g.Slot).Meta(unix.NFT_META_L4PROTO).Equals(unix.IPPROTO_TCP)
			rules = append(rules, r.send(tcp.SetConnMark(mark.Mask, mark.Value), t.Slot), r.send(r.on(going(reply), g.Slot), t.Slot))
		}
	}
	r.chain("from_"+t.Device(), append(rules, neighbourDiscovery(advertisement), neighbourDiscovery(solicitation), drop(nil))...)
}

// admit lets through only what the gateway's own policy could have sent.
func (r *pathRules) admit(t egress.Tunnel) {
	senders := "senders_" + t.Device()
	rules := []nft.Exprs{
		r.send(r.on(going(original), t.Slot).Ct(unix.NFT_CT_STATUS).AnyBit(ctStatusConfirmed), t.Slot),
		neighbourDiscovery(solicitation),
		drop(untracked()),
		drop(nft.Exprs{}.Ct(unix.NFT_CT_STATUS).AnyBit(ctStatusConfirmed | ctStatusDNAT)),
	}
	for _, f := range plan.Families() {
		if r.goal.Carries(t, f) {
			rules = append(rules, r.within(destinationOf(nil, f), f, r.goal.Containers, drop)...)
			rules = append(rules, r.within(sourceOf(nil, f), f, append(slices.Clip(t.From), t.Senders6()), goTo(senders))...)
		}
	}
	r.chain("from_"+t.Device(), append(rules, drop(nil))...)

	var tries []nft.Exprs
	for _, c := range r.goal.Admission[t.Slot] {
		tries = append(tries, ofFamily(nil, c.Family).Verdict(unix.NFT_JUMP, r.program(c, r.programs)))
	}
	r.chains = append(r.chains, wholeChain{name: senders, rules: append(tries, drop(nil)), unknown: r.goal.Admission == nil})
}

// source binds a gateway's flows before any other NAT rule sees them.
func (r *pathRules) source() {
	translate := func(flow nft.Exprs, f plan.Family, to netip.Addr) nft.Exprs {
		if !to.IsValid() {
			return flow.Masquerade(nft.Translation{Random: true})
		}
		return flow.Address(to).SNAT(headerOf(f).proto, nft.Translation{Random: true})
	}
	var rules []nft.Exprs
	r.eachOwn(func(flow nft.Exprs, f plan.Family, to netip.Addr) { rules = append(rules, translate(flow, f, to)) })
	for _, t := range r.goal.Tunnels {
		for _, f := range plan.Families() {
			switch to, _ := t.Node.Source(f); {
			case !r.goal.Carries(t, f):
			case t.IsServed():
				rules = append(rules, translate(ofFamily(r.on(nil, t.Slot), f), f, to))
			default:
				rules = append(rules, translate(ofFamily(r.ours(out(nil, t.Device())), f), f, t.InnerSource(f)))
			}
		}
	}
	if len(rules) > 0 {
		r.base("source", nft.Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: srcnat - 30}, rules...)
	}
}

// outer admits the tunnels' own packets. It goes by the VNI too, since any
// masqueraded flow may happen to have the port.
func (r *pathRules) outer() {
	const vniFrom = 12
	var arriving, leaving []nft.Exprs
	for _, t := range r.goal.Tunnels {
		name, peers := "outer_"+t.Device(), []netip.Prefix{netip.PrefixFrom(t.Node.Address, 32)}
		ofTunnel := func() nft.Exprs {
			return r.toPort().Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, vniFrom, 3, unix.NFT_REG_1).Equals(byte(t.VNI>>16), byte(t.VNI>>8), byte(t.VNI))
		}
		arriving, leaving = append(arriving, goTo(name)(ofTunnel())), append(leaving, accept(ofTunnel().NoTrack()))

		rules := []nft.Exprs{drop(destinationOf(nil, plan.IPv4).Cmp(unix.NFT_CMP_NEQ, t.Local.AsSlice()))}
		for _, kind := range []string{"bridge", "veth"} {
			// A container could claim a peer's address. An uplink of these kinds passes.
			rules = append(rules, drop(nft.Exprs{}.Meta(nft.MetaIIFKind).Equals(nft.Name(kind)...).NoWayBack()))
		}
		if t.IsServed() {
			rules, peers = append(rules, r.within(sourceOf(nil, plan.IPv4), plan.IPv4, r.goal.Containers, drop)...), t.From
		}
		rules = append(rules, r.within(sourceOf(nil, plan.IPv4), plan.IPv4, peers, func(e nft.Exprs) nft.Exprs { return accept(e.NoTrack()) })...)
		r.chain(name, append(rules, drop(nil))...)
	}
	r.base("outer", filterAt(unix.NF_INET_PRE_ROUTING, raw), arriving...)
	r.base("outer_out", filterAt(unix.NF_INET_LOCAL_OUT, raw), leaving...)
	// Only the kernel's routing knows all that is the node's own.
	r.base("input", filterAt(unix.NF_INET_LOCAL_IN, mangle), drop(r.ours(in(anyTunnel))), drop(r.toPort().Ct(unix.NFT_CT_STATUS).AnyBit(ctStatusDNAT)))
	if len(r.goal.Served()) == 0 {
		// The outer packet would be routed by the inner one's mark.
		r.base("unmark", filterAt(unix.NF_INET_POST_ROUTING, srcnat+30), out(nil, anyTunnel).ReplaceMark(0))
	}
}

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
// the bare flag, without which a routing rule refuses the outer packet.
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
		ports = append(ports, goTo(t.Device())(out(nil, routing.PortOf(t.Device()))))
		var rules []nft.Exprs
		if t.IsServed() {
			w.sets = append(w.sets, withheldSet(t))
			rules = []nft.Exprs{
				nft.Exprs{}.Meta(unix.NFT_META_PROTOCOL).InSet(withheldSet(t).Name).Verdict(unix.NFT_JUMP, "answers"),
				carrying(unix.ETH_P_IP).Verdict(unix.NFT_JUMP, "back4"),
				to6(t.Senders6().Addr().AsSlice()[:12]).Verdict(unix.NFT_JUMP, "back6"),
			}
		}
		w.chain(t.Device(), append(rules, nft.Exprs{}.ReplaceMark(l.Mask.Flag()))...)
	}
	w.base("output", bridgeOutput(), ports...)
	return w
}
