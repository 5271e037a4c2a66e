package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// Flow is a new connection as POSTROUTING sees it, so after any DNAT.
type Flow struct {
	Source, Destination netip.Addr
	Protocol            Protocol
	Port                uint16
	Mark                uint32
	DNATed              bool
	OutInterface        string
	// Host, if set, is a name by which the container knows Destination, beside those of NamesOf.
	Host string
	// IPsec is set if one of the node's IPsec policies covers the flow with the container's own address.
	IPsec bool
}

// Verdict is what happens to a flow's source address.
type Verdict string

const (
	// Keep binds the flow to the container's own address.
	Keep Verdict = "keep"
	// Masquerade gives it the address of the outgoing interface.
	Masquerade Verdict = "masquerade"
	// FixedSource gives it the address of an snat entry.
	FixedSource Verdict = "snat"
	// Gateway sends it out by another node, which gives it that node's address.
	Gateway Verdict = "gateway"
	// Yield leaves it to the node's other rules.
	Yield Verdict = "yield"
)

// Decision is a verdict and what led to it.
type Decision struct {
	Verdict Verdict
	// Setting is the deciding key, or a few words for a fixed rule.
	Setting string
	// Layer and Range are set when a list or an snat entry decided.
	Layer  Layer
	Range  netip.Prefix
	Origin Origin
	// To is the source address, for FixedSource. It is zero for a pool that rotates.
	To netip.Addr
	// Pool is set if the entry has several addresses.
	Pool Pool
	// Host is the name by which an snat entry has the destination.
	Host string
	// Gateway names the group of nodes, for Gateway.
	Gateway string
	// Interface is set if an snat entry chooses the uplink.
	Interface string
	// Ports limits the new source port; nil for no limit.
	Ports []PortRange
	// Late is set for the plain masquerade, which other rules may overrule.
	Late bool
	// Otherwise is set for a flow that yields for its mark alone. It takes effect
	// if none of the node's other rules translates the flow.
	Otherwise *Decision
}

// Allows reports whether an open connection may have a fixed source: To, or any address of the pool.
func (d Decision) Allows(source netip.Addr) bool { return source == d.To || d.Pool.Has(source) }

// Decide returns the fate of a flow from container c.
func (p *Policy) Decide(c Container, f Flow) Decision {
	d, fixed := p.decideFixed(c, f)
	if !fixed {
		d = p.decideByDestination(c, f)
	}
	if d.Verdict == Keep && c.Relay != "" && f.OutInterface == c.Relay {
		return Decision{Verdict: Masquerade, Setting: "rootless"}
	}
	return d
}

func (p *Policy) decideByDestination(c Container, f Flow) Decision {
	d, listed := p.decideByLists(f.Destination)
	if !listed {
		d, listed = p.decideBuiltIn(c, f)
	}
	first := slices.IndexFunc(p.SNAT, func(entry SNAT) bool { return p.matches(entry, f) && !p.spares(entry, c, f) })
	switch {
	case listed && d.Verdict != Masquerade:
		if i := slices.IndexFunc(p.SNAT, func(entry SNAT) bool { return p.overrules(entry, f, d) }); i >= 0 {
			return p.translate(p.SNAT[i], c, f)
		}
		return d
	case first >= 0 && (listed || p.Masquerade || p.Served):
		return p.translate(p.SNAT[first], c, f)
	case listed:
		return p.shape(d, f)
	case p.Masquerade:
		return p.shape(Decision{Verdict: Masquerade, Setting: "masquerade", Origin: p.MasqueradeOrigin, Late: true}, f)
	}
	return Decision{Verdict: Yield, Setting: "masquerade", Origin: p.MasqueradeOrigin}
}

// spares reports whether an entry that would divert all destinations leaves this one alone.
func (p *Policy) spares(entry SNAT, c Container, f Flow) bool {
	if !entry.Diverts() || !entry.Everywhere() {
		return false
	}
	holds := func(ranges []Range) bool { return longestMatch(ranges, f.Destination).Prefix.IsValid() }
	return holds(p.Fleet) || holds(p.Pods) || holds(p.BuiltInRanges(c))
}

// decideFixed holds the rules that no list can overrule.
func (p *Policy) decideFixed(c Container, f Flow) (Decision, bool) {
	registered := slices.ContainsFunc(c.Addresses, func(own netip.Prefix) bool { return own.Addr() == f.Source })
	inSubnet := slices.ContainsFunc(c.Addresses, func(own netip.Prefix) bool {
		return !own.IsSingleIP() && own.Contains(f.Destination)
	})
	switch {
	case !registered:
		return Decision{Verdict: Yield, Setting: "not the container's address"}, true
	case f.Source.Is6() && !p.EnableIPv6:
		return Decision{Verdict: Yield, Setting: "enableIPv6"}, true
	case f.Mark&p.YieldMark != 0:
		return p.decideMarked(c, f), true
	case f.Destination == f.Source, f.DNATed && inSubnet:
		return Decision{Verdict: Yield, Setting: "hairpin"}, true
	case inSubnet:
		return p.decideNearby(f, "own subnet"), true
	case anyContains(GroupDestinations(), f.Destination):
		return p.decideNearby(f, "multicast or broadcast"), true
	}
	return Decision{}, false
}

// decideNearby is for destinations that we never translate. On a served network
// we bind them only if a list names them.
func (p *Policy) decideNearby(f Flow, setting string) Decision {
	if _, listed := p.decideByLists(f.Destination); p.Served && !listed {
		return Decision{Verdict: Yield, Setting: setting}
	}
	return Decision{Verdict: Keep, Setting: setting}
}

// decideMarked lets other rules go first. A mark is only a hint that one of them
// wants the flow: a VPN or a policy route may use the same bits.
func (p *Policy) decideMarked(c Container, f Flow) Decision {
	d := Decision{Verdict: Yield, Setting: "yieldMark"}
	f.Mark = 0
	unmarked := p.Decide(c, f)
	if unmarked.Verdict == Gateway {
		// Another rule's source would be of no use in the tunnel.
		return unmarked
	}
	if unmarked.Verdict != Yield {
		d.Interface, d.Otherwise = unmarked.Interface, &unmarked
	}
	return d
}

func (p *Policy) decideByLists(dst netip.Addr) (Decision, bool) {
	for _, l := range []struct {
		name  Layer
		lists Lists
	}{{RequestLayer, p.Request}, {WorkloadLayer, p.Workload}, {NetworkLayer, p.Network}} {
		keep, masq := longestMatch(l.lists.Keep, dst), longestMatch(l.lists.Masquerade, dst)
		switch {
		case masq.Prefix.Bits() > keep.Prefix.Bits():
			return Decision{Verdict: Masquerade, Setting: "masqueradeCIDRs", Layer: l.name, Range: masq.Prefix, Origin: masq.Origin}, true
		case keep.Prefix.IsValid():
			return Decision{Verdict: Keep, Setting: "nonMasqueradeCIDRs", Layer: l.name, Range: keep.Prefix, Origin: keep.Origin}, true
		}
	}
	return Decision{}, false
}

// decideBuiltIn keeps the source of the lowest layer's flows, or on a served network yields them.
func (p *Policy) decideBuiltIn(c Container, f Flow) (Decision, bool) {
	d := Decision{Verdict: Keep, Layer: BuiltInLayer}
	if p.Served {
		d.Verdict = Yield
	}
	pod, other := longestMatch(p.Pods, f.Destination), longestMatch(p.BuiltInRanges(c), f.Destination)
	switch {
	case f.IPsec:
		d.Setting = "IPsec"
	case pod.Prefix.IsValid():
		d.Setting, d.Range = "kubernetes-pods", pod.Prefix
	case other.Prefix.IsValid():
		d.Setting, d.Range = builtInSetting(other.Prefix), other.Prefix
	default:
		return Decision{}, false
	}
	return d, true
}

func builtInSetting(prefix netip.Prefix) string {
	switch prefix {
	case linkLocal4:
		return "masqLinkLocal"
	case linkLocal6:
		return "masqLinkLocalIPv6"
	}
	return "cluster range"
}

// longestMatch returns the zero Range, whose Bits is -1, when none holds dst.
func longestMatch(ranges []Range, dst netip.Addr) Range {
	var best Range
	for _, r := range ranges {
		if r.Prefix.Bits() > best.Prefix.Bits() && r.Prefix.Contains(dst) {
			best = r
		}
	}
	return best
}

// MasqueradesOn reports whether masqueradeInterfaces lets an interface's flows be masqueraded.
func (p *Policy) MasqueradesOn(name string) bool {
	return len(p.Interfaces) == 0 || slices.ContainsFunc(p.Interfaces, func(pattern string) bool {
		prefix, wild := strings.CutSuffix(pattern, "*")
		return pattern == name || wild && strings.HasPrefix(name, prefix)
	})
}

// translate gives a flow to an snat entry.
func (p *Policy) translate(entry SNAT, c Container, f Flow) Decision {
	d := Decision{Verdict: FixedSource, Setting: "snat", Layer: entry.Layer, Origin: entry.Origin, To: entry.To, Host: p.hostFor(entry, f)}
	if entry.Gateway != "" {
		d.Verdict, d.Gateway, d.Ports = Gateway, entry.Gateway, p.portsFor(f)
		return d
	}
	switch {
	case !entry.To.IsValid():
		d.Verdict = Masquerade
	case entry.Pool.IsPlural() && c.OneOfPool:
		d.To, d.Pool = entry.Pool.OfContainer(c), entry.Pool
	case entry.Pool.IsPlural():
		d.To, d.Pool = entry.Pool.Between(f.Source, f.Destination), entry.Pool
	}
	if entry.Interface != "" && !f.Destination.IsLinkLocalUnicast() {
		d.Interface, f.OutInterface = entry.Interface, entry.Interface
	}
	return p.shape(d, f)
}

// shape applies the settings that say how a flow is translated.
func (p *Policy) shape(d Decision, f Flow) Decision {
	if !p.MasqueradesOn(f.OutInterface) {
		return Decision{Verdict: Keep, Setting: "masqueradeInterfaces"}
	}
	d.Ports = p.portsFor(f)
	d.Late = d.Late && d.Ports == nil && !p.RandomFully.Explicit()
	return d
}

func (p *Policy) portsFor(f Flow) []PortRange {
	if len(p.ToPorts) > 0 && (f.Protocol == TCP || f.Protocol == UDP || f.Protocol == SCTP) {
		return p.ToPorts
	}
	return nil
}

func (p *Policy) matches(s SNAT, f Flow) bool {
	holdsPort := func(r PortRange) bool { return r.First <= f.Port && f.Port <= r.Last }
	// What is link-local means something else on another node.
	concerned := s.Concerns(f.Source) && (s.Gateway == "" || !f.Destination.IsLinkLocalUnicast())
	return concerned &&
		(s.Protocol == 0 || s.Protocol == f.Protocol) &&
		(len(s.Ports) == 0 || slices.ContainsFunc(s.Ports, holdsPort)) &&
		(s.Everywhere() || anyContains(s.Destinations, f.Destination) || p.hostFor(s, f) != "")
}

// overrules reports whether an entry takes the flow from an exemption: by a
// destination strictly inside it, in the entry's own layer or a lower one.
func (p *Policy) overrules(entry SNAT, f Flow, exemption Decision) bool {
	inside := func(p netip.Prefix) bool { return p.Bits() > exemption.Range.Bits() && p.Contains(f.Destination) }
	return !f.IPsec && entry.Layer.Covers(exemption.Layer) && p.matches(entry, f) &&
		(slices.ContainsFunc(entry.Destinations, inside) || !exemption.Range.IsSingleIP() && p.hostFor(entry, f) != "")
}

func anyContains(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}
