package config

import (
	"slices"

	"ip-masq/pkg/internal/rules/egress"
)

const keyNodeSelector = "nodeSelector"

func (r *reader) readGatewaySelector(f field, g *egress.Gateway) error {
	requirements, err := r.readRequirements(f, "a label selector, as in {matchLabels: {egress: partner}}; {} selects every Node")
	g.Selector = requirements.String()
	return err
}

// marksOf counts those that a gateway needs, with one Node if a selector gives them.
func marksOf(g *egress.Gateway) int {
	switch {
	case g.Floats():
		return 3 // a node that may hold it has two tunnels
	case g.Selector != "":
		return 2
	}
	return 1 + len(g.Nodes)
}

// roomForSelected shares out the marks that are left. It goes by the policy alone, so all nodes agree.
func (s *Settings) roomForSelected() int {
	left, sharing := s.Egress.Mask.Slots(), 0
	for _, g := range s.Egress.Gateways {
		left -= marksOf(&g)
		if g.Selector != "" && !g.Floats() {
			sharing++
		}
	}
	if sharing == 0 {
		return 0
	}
	uplinks := []string{""}
	for _, entry := range append(slices.Collect(s.SNATEntries()), s.RequestableUplinks()...) {
		if !slices.Contains(uplinks, entry.Interface) {
			uplinks, left = append(uplinks, entry.Interface), left-1
		}
	}
	return 1 + max(left, 0)/sharing
}

func showFrom(g *egress.Gateway) string {
	items := showPrefixes(g.From)
	if g.FromNodes {
		items = append(items, nodesName)
	}
	return showList(items)
}
