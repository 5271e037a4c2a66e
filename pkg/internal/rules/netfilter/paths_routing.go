package netfilter

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// The priorities of our routing rules.
const (
	// These hold a gateway shut while its netfilter rules are gone.
	shutPriority = routing.FirstPriority + iota
	// A reply carries its path's mark for rp_filter's sake, and must not follow it.
	homePriority
	markPriority
)

// routingOf returns the devices, routes and routing rules of a layout.
func routingOf(l *egress.Layout) routing.Goal {
	g := goal{layout: l, Goal: routing.Goal{DevicePrefix: egress.DevicePrefix}}
	for _, t := range l.Tunnels {
		g.tunnel(t)
	}
	for _, f := range l.Families() {
		for _, slot := range l.Slots() {
			// With no way out left, a flow is refused rather than left to the main table.
			g.Routes = append(g.Routes, routing.Route{Table: tableOf(slot), To: everywhere(f)})
			g.rule(f, slot, routing.Rule{Priority: markPriority, Table: tableOf(slot)})
		}
		for _, group := range l.Groups {
			g.group(group, f)
		}
		for _, u := range l.Uplinks {
			g.Copies = append(g.Copies, routing.Copy{Table: tableOf(u.Slot), Interface: u.Interface, IPv6: f == plan.IPv6})
			g.rule(f, u.Slot, routing.Rule{Priority: homePriority, In: u.Interface, Table: unix.RT_TABLE_MAIN})
		}
	}
	return g.Goal
}

type goal struct {
	routing.Goal
	layout *egress.Layout
}

func tableOf(slot egress.Slot) uint32 { return routing.FirstTable + uint32(slot) }

func everywhere(f plan.Family) netip.Prefix { return routing.Everywhere(f == plan.IPv6) }

// nexthopOf numbers a tunnel's two nexthops 0 and 1, and a group's 2.
func nexthopOf(slot egress.Slot, f plan.Family, n int) uint32 {
	return routing.FirstNexthop + 10*uint32(slot) + 2*uint32(f-plan.IPv4) + uint32(n)
}

// rule adds one for a slot's mark, or with 0 one that has its own.
func (g *goal) rule(f plan.Family, slot egress.Slot, r routing.Rule) {
	if r.IPv6 = f == plan.IPv6; slot != 0 {
		mark := g.layout.Mask.Mark(slot)
		r.Mark, r.Mask = mark.Value, mark.Mask
	}
	if !slices.Contains(g.Rules, r) {
		g.Rules = append(g.Rules, r)
	}
}

func (g *goal) tunnel(t egress.Tunnel) {
	d := routing.Device{Name: t.Device(), MAC: egress.MACOf(t.Local), VNI: t.VNI, Port: g.layout.Port, Local: t.Local, MTU: t.MTU}
	d.Bridged = len(g.layout.Served()) > 0
	for _, f := range plan.Families() {
		if !g.layout.Carries(t, f) {
			continue
		}
		next := routing.Neighbour{Addr: t.GatewayEnd(f), Probed: true}
		if t.IsServed() {
			// A netfilter rule puts the sender's address into this MAC.
			next = routing.Neighbour{Addr: t.AnySender(f), MAC: egress.MACOf(netip.IPv4Unspecified())}
			g.shut(t, f)
		}
		d.Addresses, d.Neighbours = append(d.Addresses, t.LinkAddress(f)), append(d.Neighbours, next)
		g.Routes = append(g.Routes, routing.Route{Table: tableOf(t.Slot), To: everywhere(f), Device: d.Name, Via: next.Addr})
		g.rule(f, 0, routing.Rule{Priority: homePriority, In: d.Name, Table: unix.RT_TABLE_MAIN})
	}
	if !t.IsServed() {
		d.Remote = t.Node.Address
	}
	g.Devices = append(g.Devices, d)
}

// shut makes a gateway whose netfilter rules are gone answer no probe and forward
// no IPv6. For IPv4 the like would fail replies' reverse-path check, so rp_filter must do.
func (g *goal) shut(t egress.Tunnel, f plan.Family) {
	unmarked := routing.Rule{Priority: shutPriority, Mask: g.layout.Mask.Flag()}
	outer, inner := unmarked, unmarked
	outer.In, outer.From, outer.UDPPort = "lo", netip.PrefixFrom(t.Local, 32), g.layout.Port
	g.rule(plan.IPv4, 0, outer)
	if f == plan.IPv6 {
		inner.In = t.Device()
		g.rule(f, 0, inner)
		// For the gateway's own ICMP errors, which have no mark.
		g.rule(f, 0, routing.Rule{Priority: markPriority, To: t.Senders6(), Table: tableOf(t.Slot)})
	}
}

// group lists each exit twice. An older kernel goes on using a group's last member
// when that is silent, and so that one gets a small share.
func (g *goal) group(group egress.Group, f plan.Family) {
	spread := routing.Nexthop{ID: nexthopOf(group.Slot, f, 2)}
	for n, weight := range []int{256, 1} {
		for _, t := range g.layout.Exits(group, f) {
			hop := routing.Nexthop{ID: nexthopOf(t.Slot, f, n), Device: t.Device(), Via: t.GatewayEnd(f)}
			if !slices.ContainsFunc(g.Nexthops, func(known routing.Nexthop) bool { return known.ID == hop.ID }) {
				g.Nexthops = append(g.Nexthops, hop)
			}
			spread.Members = append(spread.Members, routing.Member{ID: hop.ID, Weight: weight})
		}
	}
	if spread.Members != nil {
		g.Nexthops = append(g.Nexthops, spread)
		g.Routes = append(g.Routes, routing.Route{Table: tableOf(group.Slot), To: everywhere(f), Nexthop: spread.ID})
	}
}
