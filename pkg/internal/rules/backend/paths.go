package backend

import (
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// Paths is the kernel's side of gateways and uplinks: devices, routes, routing
// rules, and nftables tables of their own.
type Paths interface {
	Host() egress.Host
	// Owner names the dataDir whose layout is in the kernel, or gives "".
	Owner() (string, error)
	// Present reports whether anything of any layout may be there.
	Present() (bool, error)
	// Lacks names what the kernel lacks for steering, or for tunnels too, or gives "".
	Lacks(tunnels bool) (string, error)
	// MarkTaken and PortTaken say who else has them, or give "".
	MarkTaken(egress.Mask) (string, error)
	PortTaken(uint16) (string, error)
	// Diff names each way in which the kernel differs. Without Admission it lists
	// nothing that grows with the node, and misses some damage that does.
	Diff(PathGoal) ([]string, error)
	// Apply makes the kernel agree. A layout with nothing in it removes all.
	Apply(PathGoal) error
	// Withhold keeps a served tunnel from answering probes for a few seconds, or lets it again.
	Withhold(t egress.Tunnel, withheld bool) error
	// WithholdFamilies is Withhold for some families. The tunnel answers for the others.
	WithholdFamilies(egress.Tunnel, []plan.Family) error
	IsWithheld(egress.Tunnel, plan.Family) (bool, error)
	// Answers reports whether a tunnel's gateway has answered its last probes.
	// With wake, one that the kernel has paused on is probed again.
	Answers(t egress.Tunnel, f plan.Family, wake bool) (bool, error)
}

// PathGoal is a layout and what only the stored policies can add to it.
type PathGoal struct {
	*egress.Layout
	Owner string
	// Admission holds the chains of each served tunnel. It is nil for a quick Diff.
	Admission map[egress.Slot][]*plan.Chain
}
