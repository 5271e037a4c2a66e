package egress

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/plan"
)

// A gateway with a floating address has one exit, which is wherever that address is. A node
// that may hold it, a candidate, has the same layout whether it does or not: the tunnel that it
// would serve, and for its own containers a twin that leads to the holder. So a move needs no sync.

// Floats reports whether the gateway has a floating address.
func (g *Gateway) Floats() bool { return len(g.Floating) > 0 }

// Exits lists the nodes to which senders tunnel.
func (g *Gateway) Exits() []Node {
	if g.Floats() {
		return []Node{{Address: g.Floating[0], To: g.Floating}}
	}
	return g.Nodes
}

// Members lists the addresses, any of which makes a node a part of the gateway.
func (g *Gateway) Members() (addrs []netip.Addr) {
	for _, n := range g.Nodes {
		addrs = append(addrs, n.Address)
	}
	// An elected holder serves until it has handed over, selected or not.
	if g.Floats() && (len(g.Nodes) == 0 || g.Selector != "") {
		addrs = append(addrs, g.Floating[0])
	}
	return addrs
}

// MemberAmong returns the first of Members that is among a node's addresses, or none.
func (g *Gateway) MemberAmong(held []netip.Addr) netip.Addr {
	for _, addr := range g.Members() {
		if slices.Contains(held, addr) {
			return addr
		}
	}
	return netip.Addr{}
}

// senders returns from, and the candidates that it leaves out, since a standby is a sender too.
func (g *Gateway) senders() []netip.Prefix {
	all := slices.Clip(g.From)
	for _, n := range g.Nodes {
		if g.Floats() && !slices.ContainsFunc(g.From, func(p netip.Prefix) bool { return p.Contains(n.Address) }) {
			all = append(all, netip.PrefixFrom(n.Address, 32))
		}
	}
	return all
}

// FloatingSource returns the group's floating address of a family, if this node may hold it.
func (g Group) FloatingSource(f plan.Family) (to netip.Addr, mayHold bool) {
	if i := slices.IndexFunc(g.Floating, func(addr netip.Addr) bool { return plan.FamilyOf(addr) == f }); i >= 0 && g.Candidate.IsValid() {
		return g.Floating[i], true
	}
	return netip.Addr{}, false
}

// IsCandidate reports whether this node may hold any floating address. l may be nil.
func (l *Layout) IsCandidate() bool {
	return l != nil && (slices.ContainsFunc(l.Tunnels, func(t Tunnel) bool { return t.Candidate.IsValid() }) ||
		slices.ContainsFunc(l.Groups, func(g Group) bool { return g.Candidate.IsValid() }))
}

// IsTwin reports whether a tunnel leads to a floating address for which this node has a served one too.
func (l *Layout) IsTwin(t Tunnel) bool {
	return t.Floats && !t.IsServed() && slices.ContainsFunc(l.Tunnels, func(other Tunnel) bool { return other.VNI == t.VNI && other.IsServed() })
}

// A floating tunnel's VNI has the first of these bits and not the second, and its twin's device has
// them the other way round. Both are the top bit of a 16-bit word, so the swap keeps a packet's checksum.
const topVNIBit, twinVNIBit = 1 << 23, 1 << 7

// AsDevice returns a tunnel with the VNI, and so the link address, that its device has. Two devices
// of one node can share neither, so a twin has its own, and rules put the true ones in its packets.
func (l *Layout) AsDevice(t Tunnel) Tunnel {
	if l.IsTwin(t) {
		t.VNI ^= topVNIBit | twinVNIBit
	}
	return t
}

// GroupAt returns the group that has a slot, or the zero value.
func (l *Layout) GroupAt(slot Slot) Group {
	if i := slices.IndexFunc(l.Groups, func(g Group) bool { return g.Slot == slot }); i >= 0 {
		return l.Groups[i]
	}
	return Group{}
}

// Shared lists those of n's fixed addresses that another of the gateway's nodes has too.
func (g *Gateway) Shared(n Node) (shared []netip.Addr) {
	others := map[netip.Addr]bool{}
	for _, other := range g.Nodes {
		for _, to := range other.To {
			others[to] = others[to] || other.Address != n.Address
		}
	}
	for _, to := range n.To {
		if others[to] {
			shared = append(shared, to)
		}
	}
	return shared
}
