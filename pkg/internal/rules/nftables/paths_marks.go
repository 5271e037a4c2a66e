package nftables

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// A reverse-path check, the kernel's or a firewall's, looks for a packet's source by the
// packet's mark. So what comes by a path has its mark before other programs' rules
// see it, and what is to go by one only after them.

func (r *pathRules) setRoute(slot egress.Slot) nft.Exprs {
	mark := r.goal.Mask.Route(slot)
	return nft.Exprs{}.SetMark(mark.Mask, mark.Value)
}

// send gives the packet the mark by which it is routed to a slot.
func (r *pathRules) send(slot egress.Slot) nft.Exprs { return accept(r.setRoute(slot)) }

// unroute leaves the packet to the node's own routing.
func (r *pathRules) unroute() nft.Exprs {
	return marked(r.goal.Mask.AnyRoute()).SetMark(r.goal.Mask.Route(0).Mask, 0)
}

// unrouteChosen is for a hook that other packets pass too. It tests the mark first, which is cheaper.
func (r *pathRules) unrouteChosen() (rules []nft.Exprs) {
	for _, chosen := range r.chosen() {
		rules = append(rules, join(marked(r.goal.Mask.AnyRoute()), chosen).SetMark(r.goal.Mask.Route(0).Mask, 0))
	}
	return rules
}

// first takes the kill switches' tags off, and admits the tunnels' packets.
func (r *pathRules) first() {
	vouched := plan.Mark{Value: egress.AnyTagValue | egress.Vouched, Mask: egress.AnyTagMask | egress.Vouched}
	rules := []nft.Exprs{marked(vouched).SetMark(egress.WholeTag, 0)}
	if len(r.goal.Tunnels) > 0 {
		var inner []nft.Exprs
		for _, t := range r.goal.Tunnels {
			inner = append(inner, accept(in(t.Device()).ReplaceMark(r.goal.Mask.Route(t.Slot).Value)))
		}
		r.chain("inner", inner...)
		rules = append(rules, join(in(anyTunnel), goTo("inner")), r.outer())
	}
	r.base("first", filterAt(unix.NF_INET_PRE_ROUTING, afterReassembly), rules...)
}

// wayBack sets the marks right again, after the places at which other programs set theirs.
func (r *pathRules) wayBack() {
	var inner, others []nft.Exprs
	for _, t := range r.goal.Tunnels {
		if !t.IsServed() {
			inner = append(inner, join(in(t.Device()), r.send(t.Slot)))
			continue
		}
		// Another program's mark may say how the node routes its containers. Ours may be restored from the connection.
		mask := r.goal.Mask.Route(0).Mask
		isFree := []nft.Exprs{marked(plan.Mark{Mask: mask}), marked(plan.Mark{Mask: mask, Value: r.goal.Mask.Mark(t.Slot).Value})}
		inner = append(inner, each(isFree, in(t.Device()), r.send(t.Slot))...)
	}
	for _, e := range r.exits() {
		if e.link.Slot != 0 {
			others = append(others, each(e.flows, in(e.link.Interface), r.send(e.link.Slot))...)
		}
	}
	for _, u := range r.goal.Uplinks {
		others = append(others, each(r.on(u.Slot), in(u.Interface), r.send(u.Slot))...)
	}
	rules := []nft.Exprs{r.expected()}
	if len(inner) > 0 {
		r.chain("back_inner", inner...)
		rules = append(rules, join(in(anyTunnel), goTo("back_inner")))
	}
	// A mark that was saved with the connection may have been restored in the other direction.
	rules = slices.Concat(rules, others, r.unrouteChosen())
	r.base("after_dnat", filterAt(unix.NF_INET_PRE_ROUTING, afterDNAT), rules...)
	if len(r.goal.Uplinks) > 0 {
		// Only conntrack can tell which of an uplink's packets are ours, so first could not mark them.
		r.base("before_mangle", filterAt(unix.NF_INET_PRE_ROUTING, afterConntrack), rules...)
	}
}

// route gives each packet of a chosen connection the mark that routes it.
func (r *pathRules) route() {
	ownFlows := r.ownIfHeld()
	for _, g := range r.goal.Groups {
		for _, f := range r.ownFamilies(g) {
			ownFlows = append(ownFlows, join(withStatus(ctStatusConfirmed, 0), labelled(egress.Label{Path: g.Slot}), ofFamily(f), label(egress.Label{Own: true})))
		}
	}
	r.chain("chosen", append(ownFlows, r.byDirection("route", r.outward(), r.homeward())...)...)
	chosen := each(r.chosen(), goTo("chosen"))
	r.base("route", filterAt(unix.NF_INET_PRE_ROUTING, afterAll), append(r.arrivals(), chosen...)...)

	// The node itself sends ICMP errors about a connection, and all that IPVS passes on. That
	// has its mark already, and the kernel routes a packet again only if the mark changes.
	r.base("first_local", filterAt(unix.NF_INET_LOCAL_OUT, raw), append(r.outerLocal(), r.unrouteChosen()...)...)
	r.base("route_local", nft.Hook{Type: "route", Number: unix.NF_INET_LOCAL_OUT, Priority: afterAll}, chosen...)
}

func (r *pathRules) outward() (rules []nft.Exprs) {
	for _, t := range r.remotes() {
		rules = append(rules, each(r.pinnedTo(t), r.send(t.Slot))...)
	}
	for _, e := range r.exits() {
		if e.link.Slot != 0 {
			rules = append(rules, each(e.flows, r.send(e.link.Slot))...)
		} else {
			rules = append(rules, each(e.flows, accept(nil))...)
		}
	}
	for _, g := range r.goal.Groups {
		for _, f := range r.goal.Families() {
			rules = append(rules, each(r.on(g.Slot), ofFamily(f), r.spread(g, f))...)
		}
	}
	for _, u := range r.goal.Uplinks {
		rules = append(rules, each(r.on(u.Slot), r.send(u.Slot))...)
	}
	return append(rules, drop(nil))
}

// homeward leaves an uplink's packets the mark that wayBack gave them.
func (r *pathRules) homeward() (rules []nft.Exprs) {
	for _, t := range r.goal.Served() {
		rules = append(rules, each(r.on(t.Slot), r.send(t.Slot))...)
	}
	return append(rules, accept(nil))
}

// spread returns the action for a group's flows that are not tied to a tunnel. A hash of the
// container and the server picks one that answers, so a server sees one address of a container.
func (r *pathRules) spread(g egress.Group, f plan.Family) nft.Exprs {
	tunnels := r.goal.Exits(g, f)
	switch _, own := g.OwnSource(f); {
	case own:
		// It is from before the node became a gateway, and has the tunnel's source.
		return drop(nil)
	case len(tunnels) == 0:
		return r.send(g.Slot)
	case len(tunnels) == 1:
		return r.send(tunnels[0].Slot)
	}
	// Nodes may have the same container addresses, so each has seeds of its own.
	seed := binary.BigEndian.Uint32(tunnels[0].Local.AsSlice()) << 2
	picks := func(round uint32, i int) nft.Exprs {
		return ofFamily(f).HashEnds(f == plan.IPv6, seed+round, uint32(len(tunnels))).Equals(nft.Number(uint32(i))...)
	}
	var firstChoice, secondChoice, anyThatAnswers, cordoned, noneAnswers []nft.Exprs
	for i, t := range tunnels {
		take := join(answers(t), r.send(t.Slot))
		noneAnswers = append(noneAnswers, join(picks(1, i), r.send(t.Slot)))
		if t.Node.Cordoned {
			cordoned = append(cordoned, take)
			continue
		}
		firstChoice = append(firstChoice, join(picks(1, i), take))
		secondChoice = append(secondChoice, join(picks(2, i), take))
		anyThatAnswers = append(anyThatAnswers, take)
	}
	name := "spread" + suffix(f) + "_" + slotName(g.Slot)
	r.chain(name, slices.Concat(firstChoice, secondChoice, anyThatAnswers, cordoned, noneAnswers)...)
	return goTo(name)
}
