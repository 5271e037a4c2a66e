package explain

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// GatewayNode is one of the nodes by which a connection may leave.
type GatewayNode struct {
	Address netip.Addr `json:"address"`
	// Pool is set if the node has several addresses.
	Pool policy.Pool `json:"pool,omitzero"`
	// To is zero if the node masquerades, or if it cannot be told which of the pool a connection gets.
	To    netip.Addr          `json:"to,omitzero"`
	State inventory.ExitState `json:"state"`
	// Device is the tunnel that leads to it.
	Device string `json:"device,omitempty"`
	// Cordoned is set for a Node that takes new connections only if no other answers.
	Cordoned bool `json:"cordoned,omitempty"`
}

// The states that only an answer has.
const (
	ThisNode inventory.ExitState = "this node"
	NotAsked inventory.ExitState = "not asked"
)

// addGateway lists the nodes that serve the connection's family. n is nil for a
// container that does not exist.
func (a *Answer) addGateway(s *egress.Settings, n *inventory.Snapshot) {
	if a.Verdict != policy.Gateway {
		return
	}
	g, family := a.withNodes(s, n), plan.FamilyOf(a.Destination)
	if len(g.Exits()) == 0 {
		return
	}
	var exits []inventory.Exit
	if n != nil {
		var err error
		if exits, err = n.Exits(); err != nil {
			a.note("the gateways' state could not be read: %v", err)
		}
	}
	for _, node := range g.Exits() {
		to, served := node.Source(family)
		found := GatewayNode{Address: node.Address, To: to, State: NotAsked, Cordoned: node.Cordoned}
		i := slices.IndexFunc(exits, func(e inventory.Exit) bool { return e.VNI == g.VNI(node) && e.Family == family && !e.IsServed() })
		switch {
		case !served:
			continue
		case n != nil && links.IsLocal(node.Address) && slices.ContainsFunc(g.Members(), links.IsLocal):
			found.State, found.Cordoned = ThisNode, false
			found.choose(node.Pool(family), a.Source, a.Destination)
			a.Nodes, a.SeenAs, a.Pool = []GatewayNode{found}, found.To, found.Pool
			return
		case i >= 0:
			found.State, found.Device = exits[i].State, exits[i].Device()
			// A gateway knows a sender's containers by one address.
			found.choose(node.Pool(family), exits[i].InnerSource(family), a.Destination)
		default:
			found.choose(node.Pool(family), netip.Addr{}, a.Destination)
		}
		a.Nodes = append(a.Nodes, found)
	}
	usable := slices.DeleteFunc(slices.Clone(a.Nodes), func(node GatewayNode) bool { return node.State == inventory.Silent })
	switch {
	case len(a.Nodes) == 0:
		a.note("no node of the gateway has an IPv%d address, so the connection is refused", family)
	case len(usable) == 0:
		a.note("no node of the gateway answers, so the connection is dropped; ip-masq doctor says more")
	case len(usable) == 1:
		a.SeenAs, a.Pool = usable[0].To, usable[0].Pool
	}
}

// withNodes returns the answer's gateway, with the Nodes that its selector matches if the node knows them.
func (a *Answer) withNodes(s *egress.Settings, n *inventory.Snapshot) *egress.Gateway {
	g := s.Gateway(a.Gateway)
	if g.Selector == "" {
		return g
	}
	if n == nil {
		a.note("the gateway has the Nodes that match %s", g.Selector)
		return g
	}
	cluster := n.Policies().Cluster()
	if trouble := cluster.Choose(s, g).Trouble(); trouble != "" {
		a.note("%s", trouble)
	}
	return cluster.WithNodes(s, n.State.Paths).Gateway(a.Gateway)
}

// choose takes the address that a pool gives a client, who is zero if not known.
func (n *GatewayNode) choose(pool policy.Pool, client, server netip.Addr) {
	if !pool.IsPlural() {
		return
	}
	n.Pool, n.To = pool, netip.Addr{}
	if client.IsValid() {
		n.To = pool.Between(client, server)
	}
}
