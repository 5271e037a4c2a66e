package nftables

import (
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// How rules know a chosen connection. Each match is a list of alternatives,
// since those that release 0.2.0 began have a mark and no label.

const wholeSlot = 0xff

// labelled matches a chosen connection whose label has the fields that are set in want.
func labelled(want egress.Label) nft.Exprs {
	mask := want
	if want.Path != 0 {
		mask.Path = wholeSlot
	}
	if want.Pin != 0 {
		mask.Pin = wholeSlot
	}
	return labelledAs(mask, want)
}

func labelledAs(mask, want egress.Label) nft.Exprs {
	mask.Chosen, mask.Recalled, want.Chosen = true, true, true
	return nft.Exprs{}.HasLabels(mask.Bits(), want.Bits())
}

func unlabelled() nft.Exprs {
	return nft.Exprs{}.HasLabels(egress.Label{Chosen: true}.Bits(), nft.Labels{})
}

func label(l egress.Label) nft.Exprs { return nft.Exprs{}.AddLabels(l.Bits()) }

// renderDivert first loads something of the connection, which ends the rule if there is none.
func renderDivert(e nft.Exprs, path plan.Path) nft.Exprs {
	e = join(e, unlabelled())
	if path.Mark.Mask != 0 {
		e = e.SetConnMark(path.Mark.Mask, path.Mark.Value)
	}
	return accept(join(e, label(egress.Label{Chosen: true, Path: egress.Slot(path.Slot)})))
}

func renderUndivert(e nft.Exprs, mask egress.Mask) nft.Exprs {
	return accept(join(e.SetMark(mask.Route(0).Mask, 0).SetConnMark(uint32(mask), 0), label(egress.Label{Recalled: true})))
}

func (r *pathRules) inherited(slots ...egress.Slot) (matches []nft.Exprs) {
	if !r.goal.GoesByMarks() {
		return nil
	}
	for _, slot := range slots {
		matches = append(matches, join(unlabelled(), connMarked(r.goal.Mask.Mark(slot))))
	}
	return matches
}

func (r *pathRules) chosen() []nft.Exprs {
	return append([]nft.Exprs{labelled(egress.Label{})}, r.inherited(r.goal.Slots()...)...)
}

// on matches the connections of a group, an uplink or a served tunnel, but for those that are pinned.
func (r *pathRules) on(slot egress.Slot) []nft.Exprs {
	unpinned := labelledAs(egress.Label{Path: wholeSlot, Pin: wholeSlot}, egress.Label{Path: slot})
	return append([]nft.Exprs{unpinned}, r.inherited(slot)...)
}

func (r *pathRules) pinnedTo(t egress.Tunnel) []nft.Exprs {
	return append([]nft.Exprs{labelled(egress.Label{Pin: t.Slot})}, r.inherited(t.Slot)...)
}

// exit is flows of one family for which this node is the gateway: a sender's, or its own containers'.
type exit struct {
	flows  []nft.Exprs
	family plan.Family
	to     policy.Pool
	ports  []policy.PortRange
	// link is the second link by which they must leave, or zero.
	link egress.Uplink
	// tunnel is the one by which a sender's come, or zero.
	tunnel egress.Tunnel
}

func (r *pathRules) exits() (all []exit) {
	add := func(flows []nft.Exprs, f plan.Family, to policy.Pool, ports []policy.PortRange, t egress.Tunnel) {
		var link egress.Uplink
		if len(to.Addresses) > 0 {
			link, _ = r.goal.UplinkFor(to.Addresses[0])
		}
		all = append(all, exit{each(flows, ofFamily(f)), f, to, ports, link, t})
	}
	for _, t := range r.goal.Served() {
		for _, f := range r.carried(t) {
			add(r.on(t.Slot), f, t.Node.Pool(f), t.Ports, t)
		}
	}
	for _, g := range r.goal.Groups {
		for _, f := range r.ownFamilies(g) {
			add(append([]nft.Exprs{labelled(egress.Label{Path: g.Slot, Own: true})}, r.inherited(g.Slot)...), f, g.OwnPool(f), g.Ports, egress.Tunnel{})
		}
		for _, f := range r.goal.Families() {
			if to, mayHold := g.FloatingSource(f); mayHold {
				add([]nft.Exprs{labelled(egress.Label{Path: g.Slot, Own: true})}, f, poolOf(to), g.Ports, egress.Tunnel{})
			}
		}
	}
	return all
}

func (r *pathRules) ownFamilies(g egress.Group) []plan.Family {
	return slices.DeleteFunc(plan.Families(), func(f plan.Family) bool {
		_, own := g.OwnSource(f)
		return !own
	})
}

// byDirection returns rules that tell a packet for the far end from one for the container.
func (r *pathRules) byDirection(name string, outward, homeward []nft.Exprs) []nft.Exprs {
	there, back, turned := name+"_out", name+"_home", name+"_inward"
	r.chain(there, outward...)
	r.chain(back, homeward...)
	r.chain(turned, join(going(reply), goTo(there)), goTo(back))
	return []nft.Exprs{join(labelled(egress.Label{Inward: true}), goTo(turned)), join(going(reply), goTo(back)), goTo(there)}
}

// expected gives a connection that a helper expects the path of its master, from
// which it has the mark and no label.
func (r *pathRules) expected() nft.Exprs {
	rules := []nft.Exprs{labelled(egress.Label{}).Verdict(unix.NFT_RETURN, "")}
	adopt := func(slot egress.Slot, l egress.Label, inward ...nft.Exprs) {
		master, leave := connMarked(r.goal.Mask.Mark(slot)), nft.Exprs{}.Verdict(unix.NFT_RETURN, "")
		l.Chosen = true
		outward := join(master, label(l), leave)
		l.Inward = true
		rules = append(append(rules, each(inward, master, label(l), leave)...), outward)
	}
	for _, t := range r.goal.Served() {
		adopt(t.Slot, egress.Label{Path: t.Slot}, not(unix.NFT_META_IIFNAME, t.Device()))
	}
	for _, t := range r.remotes() {
		adopt(t.Slot, egress.Label{Pin: t.Slot}, in(t.Device()))
	}
	for _, g := range r.goal.Groups {
		adopt(g.Slot, egress.Label{Path: g.Slot}, in(anyTunnel), withStatus(ctStatusSNAT|ctStatusDNAT, ctStatusDNAT))
	}
	for _, u := range r.goal.Uplinks {
		adopt(u.Slot, egress.Label{Path: u.Slot}, in(u.Interface))
	}
	r.chain("expected", rules...)
	return join(withStatus(ctStatusExpected|ctStatusConfirmed, ctStatusExpected), jump("expected"))
}

func slotName(slot egress.Slot) string { return strconv.Itoa(int(slot)) }
