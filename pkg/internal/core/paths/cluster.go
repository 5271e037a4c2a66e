package paths

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/facts"
)

// filling gives gateways what the cluster says of them, and notes for the layout what that was.
type filling struct {
	*Keeper
	selections []egress.Selection
	nodes      *egress.ClusterNodes
	trouble    error
}

func (f *filling) fill(s *egress.Settings) *egress.Settings {
	return s.Filled(func(g *egress.Gateway) {
		if g.Selector != "" {
			f.selectNodes(s, g)
		}
		if g.FromNodes {
			g.OwnAsNode = f.clusterNodes().Own
		}
		if err := checkElected(g); err != nil {
			// With no way out, its connections are refused.
			g.Nodes, g.Floating, f.trouble = nil, nil, err
		}
	})
}

func (f *filling) selectNodes(s *egress.Settings, g *egress.Gateway) {
	choice := f.Node.Revisions.Cluster().Choose(s, g)
	choice.Fill(f.Node.State.Paths)
	if seen := (egress.Selection{Selector: g.Selector, ID: idOf(choice.Selection)}); !slices.Contains(f.selections, seen) {
		f.selections = append(f.selections, seen)
	}
}

func idOf(s *facts.Selection) string {
	if s == nil {
		return ""
	}
	return s.ID
}

// clusterNodes parses the ranges only in a sync, or if they have changed.
func (f *filling) clusterNodes() *egress.ClusterNodes {
	if f.nodes != nil {
		return f.nodes
	}
	old := cmp.Or(f.Node.State.Paths, &egress.Layout{})
	// Taken first, so that a change during the reading is not missed.
	version := f.Node.Revisions.Cluster().RangesVersion()
	if old.Nodes != nil && !f.Reviews && old.Nodes.Version == version {
		f.nodes = old.Nodes
		return f.nodes
	}
	if ranges, _ := f.todaysRanges(); ranges != nil {
		f.nodes = egress.SummarizeNodes(ranges.Nodes, f.stack().Addresses())
	} else {
		// Until they are known, the node keeps the tunnels that it has.
		f.nodes = &egress.ClusterNodes{Own: slices.Compact(slices.SortedFunc(slices.Values(old.Addresses()), netip.Addr.Compare))}
	}
	f.nodes.Version = version
	return f.nodes
}

// checkElected refuses a floating address that is a node's own, whose services our rules would silence.
func checkElected(g *egress.Gateway) error {
	if !g.IsElected() {
		return nil
	}
	own, _ := routing.ListAddresses() // the watcher asks again before it takes one
	for _, addr := range g.Floating {
		if own.IsOwn(addr) || slices.ContainsFunc(g.Nodes, func(n egress.Node) bool { return n.Address == addr }) {
			return fmt.Errorf("floating %s of the gateway %s is a Node's own address, so its connections are refused; use a spare one", addr, g.Name)
		}
	}
	return nil
}

// note comes after the layout is built from the filled sources.
func (f *filling) note(l *egress.Layout, sources []egress.Source) {
	l.Selections, l.Nodes = f.selections, f.nodes
	for i, t := range l.Tunnels {
		l.Tunnels[i].FromNodes = slices.ContainsFunc(sources, func(s egress.Source) bool {
			g := s.Settings.Gateway(t.Gateway)
			return slices.Contains(t.Revisions, s.Revision) && g != nil && g.FromNodes
		})
	}
}

// selectionMoved reports whether a selector matches other Nodes than the layout has.
func (k *Keeper) selectionMoved() bool {
	return slices.ContainsFunc(k.Node.State.Paths.Selections, func(had egress.Selection) bool {
		now, _ := k.Node.Revisions.Cluster().Selection(had.Selector) // doctor tells of a bad file
		return idOf(now) != had.ID
	})
}
