package node

import (
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// WithholdFamilies keeps a served tunnel from answering some families' probes for a few seconds. It answers the others'.
func (n *Node) WithholdFamilies(t egress.Tunnel, families []plan.Family) error {
	return n.changing("check "+t.Gateway, func(h *hold) error { return h.Kernel.Paths().WithholdFamilies(t, families) })
}
