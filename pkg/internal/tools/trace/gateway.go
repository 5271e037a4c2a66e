package trace

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/tools/explain"
)

// followTunnel goes on from a tunnel, where the packet was stopped, by what is known of its gateway.
func (s *Story) followTunnel() {
	i := slices.IndexFunc(s.Expected.Nodes, func(n explain.GatewayNode) bool { return n.Device != "" && n.Device == s.OutInterface })
	if i < 0 || s.Outcome != Left {
		// Only a gateway's own containers leave by another link.
		s.Agrees = s.Agrees && len(s.Expected.Nodes) == 1 && s.Expected.Nodes[0].State == explain.ThisNode
		return
	}
	node := s.Expected.Nodes[i]
	s.GatewayNode, s.Agrees = node.Address, s.SeenAs != s.Source
	if node.State == inventory.Silent {
		s.Outcome, s.SeenAs, s.Rule, s.Agrees = Dropped, netip.Addr{}, nil, false
		s.note("it was sent to the gateway's node %s, which answers no probe", node.Address)
		return
	}
	if s.Agrees {
		s.SeenAs, s.GatewayPool = node.To, node.Pool
		s.note("the trace ends at the tunnel to %s, which answers probes; that node gives the source", node.Address)
	}
}
