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
	// SecondLink names the link that holds an address, if that leads everywhere and is not
	// the node's usual way out. It cannot tell while the address or that link's route is away.
	SecondLink(netip.Addr) (name string, isKnown bool)
}

// Source is a stored policy that has a part in the layout.
type Source struct {
	Network, Revision string
	Settings          *Settings
	ToPorts           []policy.PortRange
	// Entries holds the diverting snat entries of the live containers that have it.
	Entries []policy.SNAT
	// Current is set for a network's present policy. Only that makes a node a gateway.
	Current bool
}

// Build returns the layout for some sources, with no slots yet. A group that the
// node may not use gets no tunnel, and so refuses its flows. Of old, which
// may be nil, it keeps what open connections rely on.
func Build(host Host, sources []Source, containers []netip.Prefix, old *Layout) *Layout {
	l := builder{Layout: &Layout{IPv6: host.HasIPv6(), Labels: true}, host: host, old: cmp.Or(old, &Layout{})}
	for _, source := range sources {
		l.Revisions = append(l.Revisions, source.Revision)
		for _, g := range source.Settings.Gateways {
			l.Ends = append(l.Ends, g.From...)
			for _, n := range slices.Concat(g.Nodes, g.Exits()) {
				l.Ends = append(l.Ends, netip.PrefixFrom(n.Address, 32))
			}
			for _, n := range g.Exits() {
				if source.Current && g.isAt(host, n) {
					l.serve(&g, n, source)
				}
			}
		}
		for _, entry := range source.Entries {
			l.use(source, entry)
		}
	}
	if len(l.Served()) > 0 {
		l.Containers = sorted(containers)
	}
	l.Ends = sorted(l.Ends)
	slices.SortFunc(l.Groups, func(a, b Group) int { return cmp.Compare(a.ID, b.ID) })
	slices.SortFunc(l.Tunnels, func(a, b Tunnel) int { return cmp.Or(cmp.Compare(a.VNI, b.VNI), a.Candidate.Compare(b.Candidate)) })
	slices.SortFunc(l.Uplinks, func(a, b Uplink) int { return cmp.Compare(a.Interface, b.Interface) })
	slices.SortFunc(l.SecondLinks, func(a, b SecondLink) int { return a.To.Compare(b.To) })
	return l.Layout
}

type builder struct {
	*Layout
	host Host
	old  *Layout
}

func sorted(prefixes []netip.Prefix) []netip.Prefix {
	return slices.Compact(slices.SortedFunc(slices.Values(prefixes), netip.Prefix.Compare))
}

// isAt reports whether this node is one of the gateway's exits, or stands by to be.
func (g *Gateway) isAt(host Host, exit Node) bool {
	if g.Floats() {
		return g.MemberAmong(host.Addresses()).IsValid()
	}
	return slices.Contains(host.Addresses(), exit.Address)
}

func (l builder) serve(g *Gateway, n Node, source Source) {
	t := l.tunnel(g, n, n.Address)
	t.From, t.Check = sorted(slices.Concat(t.From, g.senders())), cmp.Or(t.Check, g.Check)
	if len(t.Revisions) == 0 {
		// The tunnel may have come from a running container's older policy, with another pool.
		t.Node, t.Ports = n, source.ToPorts
	}
	t.Revisions = append(t.Revisions, source.Revision)
	t.Shared = g.Shared(n)
	if g.Floats() {
		t.Candidate, t.Elected = g.MemberAmong(l.host.Addresses()), g.Selector
	}
	l.findSecondLinks(g, n)
}

func (l builder) findSecondLinks(g *Gateway, own Node) {
	for _, f := range plan.Families() {
		// A pool leaves by the link of its first address.
		to, _ := own.Source(f)
		if !to.IsValid() {
			continue
		}
		name, isKnown := l.host.SecondLink(to)
		if g.Floats() && !isKnown {
			// A standby would hold it on the link by which it reaches the holder.
			beside, _ := l.host.Toward(to)
			name, isKnown = l.host.SecondLink(cmp.Or(beside, to))
		}
		if before, had := l.old.UplinkFor(to); had && !isKnown {
			name = before.Interface
		}
		if second := (SecondLink{to, name}); name != "" && !slices.Contains(l.SecondLinks, second) {
			l.SecondLinks = append(l.SecondLinks, second)
			l.uplink(name)
		}
	}
}

func (l builder) uplink(name string) {
	if uplink := (Uplink{Interface: name}); !slices.Contains(l.Uplinks, uplink) {
		l.Uplinks = append(l.Uplinks, uplink)
	}
}

func (l builder) use(source Source, entry policy.SNAT) {
	if entry.Interface != "" {
		l.uplink(entry.Interface)
	}
	g, id := source.Settings.Gateway(entry.Gateway), pathID(source.Settings, entry)
	if g == nil || slices.ContainsFunc(l.Groups, func(known Group) bool { return known.ID == id }) {
		return
	}
	group, others := g.split(l.host)
	group.ID = id
	for _, n := range g.Exits() {
		if g.isAt(l.host, n) {
			group.Ports = source.ToPorts
			l.findSecondLinks(g, n)
		}
		isNeeded := slices.ContainsFunc(others, func(other Node) bool { return other.Address == n.Address })
		// A sender that becomes one of the nodes keeps its tunnels, for the connections in them.
		before := l.before(g, n, false)
		isKept := before.Local.IsValid() && !before.IsServed() && !slices.Contains(l.host.Addresses(), n.Address)
		if !isNeeded && !isKept {
			continue
		}
		if local := l.localToward(g, n); local.IsValid() {
			t := l.tunnel(g, n, local)
			if t.Floats {
				t.Ports = source.ToPorts
			}
			group.Tunnels = append(group.Tunnels, t.VNI)
		}
	}
	l.Groups = append(l.Groups, group)
}

// before returns the old layout's tunnel to n, or the zero value.
func (l builder) before(g *Gateway, n Node, served bool) Tunnel {
	if i := l.old.find(g.VNI(n), served); i >= 0 {
		return l.old.Tunnels[i]
	}
	return Tunnel{}
}

// find returns a tunnel's index, or -1. Only a floating one can be both served and sent by.
func (l *Layout) find(vni uint32, served bool) int {
	return slices.IndexFunc(l.Tunnels, func(t Tunnel) bool { return t.VNI == vni && (!t.Floats || t.IsServed() == served) })
}

// split returns the group with the node's own part in it, and the other nodes
// that serve a family which that does not.
func (g *Gateway) split(host Host) (group Group, others []Node) {
	group.Name = g.Name
	if g.Floats() {
		group.Floating, group.Candidate = g.Floating, g.MemberAmong(host.Addresses())
		return group, g.Exits()
	}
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
// Open connections have the one that it had, so that comes first.
func (l builder) localToward(g *Gateway, n Node) netip.Addr {
	routed, _ := l.host.Toward(n.Address)
	held := l.host.Addresses()
	for _, addr := range append([]netip.Addr{l.before(g, n, false).Local, routed, g.MemberAmong(held)}, held...) {
		if g.Admits(addr) && (addr == routed || slices.Contains(held, addr)) {
			return addr
		}
	}
	return netip.Addr{}
}

// Reach reports whether the node needs a tunnel to use the gateway, or why it cannot.
func (g *Gateway) Reach(host Host) (needsTunnel bool, err error) {
	group, others := g.split(host)
	admitted := slices.ContainsFunc(host.Addresses(), g.Admits)
	if len(group.Own) == 0 && !group.Candidate.IsValid() && !admitted {
		return false, fmt.Errorf("none of its addresses is in the gateway's \"from\", which is %v", g.From[:min(len(g.From), 5)])
	}
	return admitted && len(others) > 0, nil
}

// tunnel returns the one to n, and adds it if it is new.
func (l builder) tunnel(g *Gateway, n Node, local netip.Addr) *Tunnel {
	const ethernet, overhead, leastForIPv6 = 1500, 50, 1280
	served := local == n.Address
	i := l.find(g.VNI(n), served)
	if i < 0 {
		// Beyond the gateway a jumbo frame is of no use.
		mtu := cmp.Or(l.before(g, n, served).MTU, ethernet-overhead)
		if _, outer := l.host.Toward(n.Address); outer != 0 {
			mtu = max(min(outer-overhead, ethernet), leastForIPv6)
		}
		i, l.Tunnels = len(l.Tunnels), append(l.Tunnels, Tunnel{VNI: g.VNI(n), Gateway: g.Name, Node: n, Local: local, MTU: mtu, Floats: g.Floats()})
	}
	return &l.Tunnels[i]
}
