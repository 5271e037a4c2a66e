package facts

import (
	"fmt"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/egress"
)

// Choice is what the cluster makes of one gateway's nodeSelector.
type Choice struct {
	Gateway *egress.Gateway
	// Selection is nil while it is not known, and Unread says why if its file is bad.
	Selection *Selection
	Unread    error
	// Room is the most Nodes that can serve.
	Room int
}

// Choose is for one of the gateways of some settings, which has a selector.
func (s Cluster) Choose(settings *egress.Settings, g *egress.Gateway) Choice {
	c := Choice{Gateway: g, Room: settings.Room}
	if g.Floats() {
		c.Room = egress.MaxSlots // they share one tunnel
	}
	c.Selection, c.Unread = s.Selection(g.Selector)
	return c
}

// Choices returns that of each gateway with a selector.
func (s Cluster) Choices(settings *egress.Settings) (all []Choice) {
	for i, g := range settings.Gateways {
		if g.Selector != "" {
			all = append(all, s.Choose(settings, &settings.Gateways[i]))
		}
	}
	return all
}

// Serving returns the first by name, as many as there is room for.
func (c Choice) Serving() []SelectedNode {
	if c.Selection == nil {
		return nil
	}
	return c.Selection.Nodes[:min(len(c.Selection.Nodes), c.Room)]
}

// Nodes returns Serving as a policy would have listed them.
func (c Choice) Nodes() (nodes []egress.Node) {
	for _, n := range c.Serving() {
		// A Node that is gone may still be listed, with the address of its replacement.
		if i := slices.IndexFunc(nodes, func(known egress.Node) bool { return known.Address == n.Address }); i >= 0 {
			nodes[i].Cordoned = nodes[i].Cordoned && n.Cordoned
		} else {
			nodes = append(nodes, egress.Node{Address: n.Address, Cordoned: n.Cordoned})
		}
	}
	slices.SortFunc(nodes, func(a, b egress.Node) int { return a.Address.Compare(b.Address) })
	return nodes
}

// IsEmpty reports whether it is known that no Node matches.
func (c Choice) IsEmpty() bool { return c.Selection != nil && c.Selection.Count == 0 }

// IsCut reports whether more match than can serve.
func (c Choice) IsCut() bool { return c.Selection != nil && c.Selection.Count > c.Room }

// Trouble says what is amiss, in words that stay the same while it lasts. It is "" if nothing is.
func (c Choice) Trouble() string {
	of := fmt.Sprintf("the nodeSelector %s of the gateway %s", c.Gateway.Selector, c.Gateway.Name)
	switch {
	case c.Unread != nil:
		return fmt.Sprintf("the Nodes for %s cannot be read: %v", of, c.Unread)
	case c.Selection == nil:
		return fmt.Sprintf("ip-masq-kube has not listed the Nodes for %s yet", of)
	case c.IsEmpty():
		return fmt.Sprintf("no Node with an IPv4 InternalIP matches %s, so its connections are dropped", of)
	case c.IsCut() && c.Gateway.Floats():
		return fmt.Sprintf("more than %d Nodes match %s, and only the first by name may hold its address", c.Room, of)
	case c.IsCut():
		return fmt.Sprintf("more Nodes match %s than gatewayMark has bits for, so only the first %d by name are used", of, c.Room)
	}
	return ""
}

// WithNodes gives each gateway with a selector its Nodes. While they are not known it keeps those that
// it has in a layout, which may be nil, so that an edit of the selector ends no connection by itself.
func (s Cluster) WithNodes(settings *egress.Settings, l *egress.Layout) *egress.Settings {
	return settings.Filled(func(g *egress.Gateway) {
		if g.Selector != "" {
			s.Choose(settings, g).Fill(l)
		}
	})
}

// Fill is WithNodes for the choice's own gateway, which must be a copy.
func (c Choice) Fill(l *egress.Layout) {
	c.Gateway.Nodes = c.Nodes()
	if c.Selection == nil {
		c.Gateway.Nodes = l.NodesOf(c.Gateway.Name)
	}
}

// Describe names the Nodes that serve, or says why there are none.
func (c Choice) Describe() string {
	var nodes []string
	for _, n := range c.Serving() {
		if n.Cordoned {
			nodes = append(nodes, fmt.Sprintf("%s (%s, cordoned)", n.Name, n.Address))
		} else {
			nodes = append(nodes, fmt.Sprintf("%s (%s)", n.Name, n.Address))
		}
	}
	if nodes == nil {
		return c.Trouble()
	}
	return strings.TrimSuffix(fmt.Sprintf("the gateway %s has %s; %s", c.Gateway.Name, strings.Join(nodes, ", "), c.Trouble()), "; ")
}
