package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// leavesFromHere reports whether a group's new connections take no tunnel now.
func leavesFromHere(g egress.Group, f plan.Family) bool {
	_, own := g.OwnSource(f)
	to, mayHold := g.FloatingSource(f)
	return own || mayHold && links.IsLocal(to)
}

// checkHolders finds a floating address on a node that the policy does not let hold it.
func (e *exam) checkHolders() {
	for _, n := range e.Networks {
		if n.Current == nil {
			continue
		}
		for _, g := range n.Current.Settings.Egress.Gateways {
			if g.Floats() && links.IsLocal(g.Floating[0]) && !slices.ContainsFunc(g.Members(), links.IsLocal) {
				e.say(Fault, fmt.Sprintf("this node holds %s, the floating address of the gateway %s, and is not listed in its \"nodes\", so its connections are dropped", g.Floating[0], g.Name),
					`# add this node to "nodes", or move the address to a node that is listed`)
			}
		}
	}
}

// checkCandidate is for a tunnel that this node serves while it holds the floating address.
func (e *exam) checkCandidate(t egress.Tunnel) {
	const pickUp = "net.netfilter.nf_conntrack_tcp_loose"
	if isSetTo(0, pickUp) {
		e.say(Warning, "nf_conntrack_tcp_loose is 0, so open TCP connections end when a floating address moves to this node", setTo(1, pickUp))
	}
	held := slices.IndexFunc(t.Node.To, links.IsLocal)
	lacking := slices.IndexFunc(t.Node.To, func(addr netip.Addr) bool { return !links.IsLocal(addr) })
	if held >= 0 && lacking >= 0 {
		e.say(Warning, fmt.Sprintf("this node holds %s and lacks %s, so IPv6 connections by the gateway %s get no replies", t.Node.To[held], t.Node.To[lacking], t.Gateway),
			"# move both addresses together; in keepalived, use one vrrp_instance and virtual_ipaddress_excluded")
	}
}

func (e *exam) saySilentHolder(l *egress.Layout, t egress.Tunnel) {
	e.say(Fault, fmt.Sprintf("no node answers at %s, the floating address of the gateway %s. None may hold it, or the holder may lack this policy, "+
		"fail its check or be unable to forward, or a firewall may be in the way", t.Node.Address, t.Gateway),
		fmt.Sprintf("# on the node that should hold it: ip-masq doctor\n# in the network between: allow UDP port %d from %s to %s, and back", l.Port, t.Local, t.Node.Address))
}

// lacksShared reports whether a served tunnel rightly fails its check, while another node has its to.
func lacksShared(t egress.Tunnel) bool {
	return t.Check.IsValid() && len(t.Shared) > 0 && !slices.ContainsFunc(t.Shared, links.IsLocal)
}

// roleIn says what is well with a tunnel, or gives "" for a holder's unused twin.
func roleIn(l *egress.Layout, t egress.Tunnel) string {
	holds := t.Floats && links.IsLocal(t.Node.Address)
	switch {
	case !t.IsServed() && holds:
		return ""
	case !t.IsServed():
		return fmt.Sprintf("%s answers for %s", t.Node.Address, t.Gateway)
	case t.Floats && !holds:
		return fmt.Sprintf("this node stands by for %s, and does not hold %s", t.Gateway, t.Local)
	case lacksShared(t):
		return fmt.Sprintf("this node stands by for %s, and does not hold %s", t.Gateway, t.Shared[0])
	}
	return fmt.Sprintf("this node is a gateway of %s, if the network lets UDP port %d pass between %s and the senders", t.Gateway, l.Port, t.Local)
}
