package egress

import (
	"net/netip"
	"slices"
)

// GoesByCluster reports whether the gateway's nodes or its senders come from Kubernetes.
// They change under running containers, whose rules stay as they are.
func (g *Gateway) GoesByCluster() bool { return g != nil && (g.Selector != "" || g.FromNodes) }

// IsElected reports whether a Lease says which node holds the gateway's floating address.
func (g *Gateway) IsElected() bool { return g.Selector != "" && g.Floats() }

// Selectors lists those of the gateways.
func (s *Settings) Selectors() (selectors []string) {
	for _, g := range s.Gateways {
		if g.Selector != "" {
			selectors = append(selectors, g.Selector)
		}
	}
	return selectors
}

// AdmitsNodes reports whether a gateway's from has kubernetes-nodes.
func (s *Settings) AdmitsNodes() bool {
	return slices.ContainsFunc(s.Gateways, func(g Gateway) bool { return g.FromNodes })
}

// Filled returns a copy in which fill has completed each gateway that goes by the
// cluster, or s if there is none. A gateway keeps its path's ID whatever fill does.
func (s *Settings) Filled(fill func(*Gateway)) *Settings {
	filled := s
	for i := range s.Gateways {
		if !s.Gateways[i].GoesByCluster() {
			continue
		}
		if filled == s {
			filled = new(*s)
			filled.Gateways = slices.Clone(s.Gateways)
		}
		g := &filled.Gateways[i]
		g.ID = g.pathID()
		fill(g)
	}
	return filled
}

// Selection names the version of a selector's Nodes that a layout was made from. ID is "" if they were not known.
type Selection struct {
	Selector string `json:"selector"`
	ID       string `json:"id"`
}

// ClusterNodes is what a layout keeps of kubernetes-nodes. All of them would be too many for each ADD to read.
type ClusterNodes struct {
	// Version is that of their file, and "" while there is none.
	Version string `json:"version"`
	// Own holds the addresses by which this node is one of them.
	Own []netip.Addr `json:"own,omitempty"`
	// Other is another's address, with the length of the narrowest range that has them all.
	Other netip.Prefix `json:"other,omitzero"`
}

// SummarizeNodes takes the addresses of all Nodes, and those of this one.
func SummarizeNodes(nodes []netip.Prefix, held []netip.Addr) *ClusterNodes {
	summary := &ClusterNodes{}
	var other netip.Addr
	var all netip.Prefix
	for _, node := range nodes {
		addr := node.Addr()
		switch {
		case !addr.Is4():
			continue
		case slices.Contains(held, addr):
			summary.Own = append(summary.Own, addr)
		case !other.IsValid():
			other = addr
		}
		if !all.IsValid() {
			all = node
		}
		for !all.Contains(addr) {
			all = netip.PrefixFrom(all.Addr(), all.Bits()-1)
		}
	}
	if other.IsValid() {
		summary.Other = netip.PrefixFrom(other, all.Bits())
	}
	return summary
}

// NodesOf returns those that a gateway has in the layout, as far as this node knows them. l may be nil.
func (l *Layout) NodesOf(gateway string) (nodes []Node) {
	add := func(n Node) {
		if n.Address.IsValid() && !slices.ContainsFunc(nodes, func(known Node) bool { return known.Address == n.Address }) {
			nodes = append(nodes, n)
		}
	}
	if l == nil {
		return nil
	}
	for _, t := range l.Tunnels {
		switch {
		case t.Gateway != gateway:
		case !t.Floats:
			add(t.Node)
		case t.Candidate != t.Node.Address:
			add(Node{Address: t.Candidate})
		}
	}
	return nodes
}

// Elected lists the floating addresses that a Lease may give this node.
func (l *Layout) Elected() (addrs []netip.Addr) {
	for _, t := range l.Tunnels {
		if t.Elected != "" {
			addrs = append(addrs, t.Node.To...)
		}
	}
	return addrs
}
