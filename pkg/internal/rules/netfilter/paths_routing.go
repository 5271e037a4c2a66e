package netfilter

import (
	"math"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

func devicePrefixes() []string { return []string{egress.DevicePrefix, egress.FormerDevicePrefix} }

// routingOf returns the devices, routes and routing rules of a layout.
func routingOf(l *egress.Layout) routing.Goal {
	g := goal{layout: l, Goal: routing.Goal{DevicePrefixes: devicePrefixes()}}
	if len(l.Slots()) == 0 {
		return g.Goal
	}
	for _, f := range l.Families() {
		for _, slot := range l.Slots() {
			// With no way out left, a flow is refused rather than left to the main table.
			g.Routes = append(g.Routes, routing.Route{Table: tableOf(slot), To: everywhere(f), Kind: routing.Refuse})
			g.rule(routing.Leaving, marked(f, l.Mask.Route(slot)), tableOf(slot))
		}
		for _, u := range l.Uplinks {
			g.Copies = append(g.Copies, routing.Copy{Table: tableOf(u.Slot), Interface: u.Interface, IPv6: f == plan.IPv6})
			g.skip(f, u.Interface, u.Slot)
		}
		g.Routes = append(g.Routes, routing.Route{Table: dropTable, To: everywhere(f), Kind: routing.Drop})
		g.rule(routing.Closing, marked(f, egress.DropAll.Mark()), dropTable)
	}
	for _, t := range l.Tunnels {
		g.tunnel(t)
	}
	for _, k := range l.KillSwitches {
		g.killSwitch(k)
	}
	return g.Goal
}

type goal struct {
	routing.Goal
	layout *egress.Layout
}

// dropTable would be that of slot 0. The kill switches' come after the slots'.
const dropTable = routing.FirstTable

func tableOf(slot egress.Slot) uint32 { return routing.FirstTable + uint32(slot) }

func everywhere(f plan.Family) netip.Prefix { return routing.Everywhere(f == plan.IPv6) }

func marked(f plan.Family, m plan.Mark) routing.Match {
	return routing.Match{IPv6: f == plan.IPv6, Mark: m.Value, Mask: m.Mask}
}

func (g *goal) rule(level routing.Level, match routing.Match, table uint32) {
	if r := (routing.Rule{Level: level, Match: match, Table: table}); !slices.Contains(g.Rules, r) {
		g.Rules = append(g.Rules, r)
	}
}

// skip leaves what has come by a path to the node's own rules. It has the path's
// mark only for the sake of reverse-path checks, and must not follow it.
func (g *goal) skip(f plan.Family, link string, slot egress.Slot) {
	arriving := marked(f, g.layout.Mask.Route(slot))
	arriving.In = link
	g.rule(routing.Arriving, arriving, 0)
}

func (g *goal) tunnel(t egress.Tunnel) {
	own := g.layout.AsDevice(t)
	d := routing.Device{Name: t.Device(), MAC: egress.MACOf(t.Local), VNI: own.VNI, Port: g.layout.Port, Local: t.Local, MTU: t.MTU}
	d.Bridged = len(g.layout.Served()) > 0
	for _, f := range plan.Families() {
		if !g.layout.Carries(t, f) {
			continue
		}
		d.Addresses = append(d.Addresses, own.LinkAddress(f))
		g.Routes = append(g.Routes, routing.Route{Table: tableOf(t.Slot), To: everywhere(f), Kind: routing.Forward, Device: d.Name, Via: t.NextHop(f)})
		if t.IsServed() {
			// A netfilter rule puts the sender's address into this MAC.
			d.Neighbours = append(d.Neighbours, routing.Neighbour{Addr: t.NextHop(f), MAC: egress.MACOf(netip.IPv4Unspecified())})
			g.serve(t, f)
			continue
		}
		d.Neighbours = append(d.Neighbours, routing.Neighbour{Addr: t.NextHop(f), MAC: egress.MACOf(t.Node.Address)}, routing.Neighbour{Addr: t.GatewayEnd(f), Probed: true})
		g.skip(f, d.Name, t.Slot)
	}
	if !t.IsServed() {
		d.Remote = t.Node.Address
	}
	g.Devices = append(g.Devices, d)
}

func (g *goal) serve(t egress.Tunnel, f plan.Family) {
	to, _ := t.Node.Source(f)
	if second, found := g.layout.UplinkFor(to); found {
		g.rule(routing.Arriving, routing.Match{IPv6: f == plan.IPv6, In: t.Device()}, tableOf(second.Slot))
	} else {
		g.skip(f, t.Device(), t.Slot)
	}
	if f == plan.IPv6 {
		// The kernel sends no ICMP error unless it finds a route before any mark is set.
		g.rule(routing.Leaving, routing.Match{IPv6: true, To: t.Senders6()}, tableOf(t.Slot))
	}
	// A gateway whose netfilter rules are gone marks nothing, and so answers no probe.
	port := g.layout.Port
	unmarked := routing.Match{In: "lo", From: netip.PrefixFrom(t.Local, 32), Protocol: unix.IPPROTO_UDP, FirstPort: port, LastPort: port, Mask: math.MaxUint32}
	g.rule(routing.Closing, unmarked, dropTable)
}

// killSwitch has a table for each service, which both families share.
func (g *goal) killSwitch(k egress.KillSwitch) {
	var services []plan.Service
	for _, drop := range k.Drops {
		f := plan.FamilyOf(drop.To[0].From())
		if !slices.Contains(g.layout.Families(), f) {
			continue
		}
		if !slices.Contains(services, drop.Service) {
			services = append(services, drop.Service)
		}
		table := tableOf(egress.MaxSlots) + 1 + uint32(k.Tag)*plan.MaxServices + uint32(slices.Index(services, drop.Service))
		match := marked(f, k.Tag.Mark())
		match.Protocol = uint8(drop.Protocol)
		match.FirstPort, match.LastPort = portsOf(drop.Ports)
		g.rule(routing.Closing, match, table)
		g.Routes = append(g.Routes, dropping(table, everywhere(f), drop.To)...)
	}
}

// portsOf gives zeros, which match all, for a range that reaches the last port. A rule cannot name that one.
func portsOf(r policy.PortRange) (first, last uint16) {
	if r.Last == math.MaxUint16 {
		return 0, 0
	}
	return r.First, r.Last
}

// dropping lists the ranges, or if that is shorter their exceptions.
func dropping(table uint32, all netip.Prefix, ranges []netipx.IPRange) []routing.Route {
	var direct []routing.Route
	var rest netipx.IPSetBuilder
	rest.AddPrefix(all)
	for _, r := range ranges {
		rest.RemoveRange(r)
		for _, prefix := range r.Prefixes() {
			direct = append(direct, routing.Route{Table: table, To: prefix, Kind: routing.Drop})
		}
	}
	exceptions, _ := rest.IPSet() // every range is valid
	inverse := []routing.Route{{Table: table, To: all, Kind: routing.Drop}}
	for _, prefix := range exceptions.Prefixes() {
		inverse = append(inverse, routing.Route{Table: table, To: prefix, Kind: routing.Pass})
	}
	if len(inverse) < len(direct) {
		return inverse
	}
	return direct
}
