package egress

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// Host is what is asked of the node's network stack.
type Host interface {
	// Addresses lists the node's IPv4 addresses.
	Addresses() []netip.Addr
	// Toward returns the source and the MTU with which the node reaches an
	// address, or for one of its own the MTU of that link. They are zero if unknown.
	Toward(netip.Addr) (source netip.Addr, mtu int)
	HasIPv6() bool
}

// Source is a stored policy that has a part in the layout.
type Source struct {
	Network, Revision string
	Settings          *Settings
	// Entries holds the diverting snat entries of the live containers that have it.
	Entries []policy.SNAT
	// Current is set for a network's present policy. Only that makes a node a gateway.
	Current bool
}

// Build returns the layout for some sources, with no slots yet. A group that the
// node may not use gets no tunnel, and so refuses its flows.
func Build(host Host, sources []Source, containers []netip.Prefix) *Layout {
	l := &Layout{IPv6: host.HasIPv6()}
	for _, source := range sources {
		l.Revisions = append(l.Revisions, source.Revision)
		for _, g := range source.Settings.Gateways {
			l.Ends = append(l.Ends, g.From...)
			for _, n := range g.Nodes {
				l.Ends = append(l.Ends, netip.PrefixFrom(n.Address, 32))
				if source.Current && slices.Contains(host.Addresses(), n.Address) {
					l.serve(host, &g, n, source.Revision)
				}
			}
		}
		for _, entry := range source.Entries {
			l.use(host, source.Settings, entry)
		}
	}
	if len(l.Served()) > 0 {
		l.Containers = sorted(containers)
	}
	l.Ends = sorted(l.Ends)
	slices.SortFunc(l.Groups, func(a, b Group) int { return cmp.Compare(a.ID, b.ID) })
	slices.SortFunc(l.Tunnels, func(a, b Tunnel) int { return cmp.Compare(a.VNI, b.VNI) })
	slices.SortFunc(l.Uplinks, func(a, b Uplink) int { return cmp.Compare(a.Interface, b.Interface) })
	return l
}

func sorted(prefixes []netip.Prefix) []netip.Prefix {
	return slices.Compact(slices.SortedFunc(slices.Values(prefixes), netip.Prefix.Compare))
}

func (l *Layout) serve(host Host, g *Gateway, n Node, revision string) {
	t := l.tunnel(host, g, n, n.Address)
	t.From, t.Check = sorted(slices.Concat(t.From, g.From)), cmp.Or(t.Check, g.Check)
	t.Revisions = append(t.Revisions, revision)
}

func (l *Layout) use(host Host, s *Settings, entry policy.SNAT) {
	if uplink := (Uplink{Interface: entry.Interface}); entry.Interface != "" && !slices.Contains(l.Uplinks, uplink) {
		l.Uplinks = append(l.Uplinks, uplink)
	}
	g, id := s.Gateway(entry.Gateway), pathID(s, entry)
	if g == nil || slices.ContainsFunc(l.Groups, func(known Group) bool { return known.ID == id }) {
		return
	}
	group, others := g.split(host)
	group.ID = id
	for _, n := range others {
		if local := g.localToward(host, n); local.IsValid() {
			group.Tunnels = append(group.Tunnels, l.tunnel(host, g, n, local).VNI)
		}
	}
	l.Groups = append(l.Groups, group)
}

// split returns the group with the node's own part in it, and the other nodes
// that serve a family which that does not.
func (g *Gateway) split(host Host) (group Group, others []Node) {
	group.Name = g.Name
	for _, n := range g.Nodes {
		if slices.Contains(host.Addresses(), n.Address) {
			group.Own = append(group.Own, n)
		}
	}
	for _, n := range g.Nodes {
		if slices.ContainsFunc(plan.Families(), func(f plan.Family) bool {
			_, own := group.OwnSource(f)
			_, served := n.Source(f)
			return served && !own
		}) {
			others = append(others, n)
		}
	}
	return group, others
}

// localToward returns the address from which the node may send to n, or none.
func (g *Gateway) localToward(host Host, n Node) netip.Addr {
	routed, _ := host.Toward(n.Address)
	for _, addr := range append([]netip.Addr{routed}, host.Addresses()...) {
		if g.Admits(addr) {
			return addr
		}
	}
	return netip.Addr{}
}

// Reach reports whether the node needs a tunnel to use the gateway, or why it cannot.
func (g *Gateway) Reach(host Host) (needsTunnel bool, err error) {
	group, others := g.split(host)
	admitted := slices.ContainsFunc(host.Addresses(), g.Admits)
	if len(group.Own) == 0 && !admitted {
		return false, fmt.Errorf("none of its addresses is in the gateway's from, %v", g.From[:min(len(g.From), 5)])
	}
	return admitted && len(others) > 0, nil
}

// tunnel returns the one to n, and adds it if it is new.
func (l *Layout) tunnel(host Host, g *Gateway, n Node, local netip.Addr) *Tunnel {
	const ethernet, overhead, leastForIPv6 = 1500, 50, 1280
	i := slices.IndexFunc(l.Tunnels, func(t Tunnel) bool { return t.VNI == g.VNI(n) })
	if i < 0 {
		// Beyond the gateway a jumbo frame is of no use.
		_, mtu := host.Toward(n.Address)
		mtu = max(min(cmp.Or(mtu, ethernet)-overhead, ethernet), leastForIPv6)
		i, l.Tunnels = len(l.Tunnels), append(l.Tunnels, Tunnel{VNI: g.VNI(n), Gateway: g.Name, Node: n, Local: local, MTU: mtu})
	}
	return &l.Tunnels[i]
}
