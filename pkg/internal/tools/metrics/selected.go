package metrics

import "ip-masq/pkg/internal/core/inventory"

// selectedNodes has no sample for a gateway whose Nodes are not known.
func selectedNodes(n *inventory.Snapshot, networks []inventory.Network) *family {
	f := newFamily("ip_masq_gateway_selected_nodes", gauge, "The Nodes that a gateway's nodeSelector matches.")
	told := map[string]bool{}
	for _, network := range networks {
		if network.Current == nil {
			continue
		}
		for _, choice := range n.Policies().Cluster().Choices(&network.Current.Settings.Egress) {
			if name := choice.Gateway.Name; choice.Selection != nil && !told[name] {
				f.add(uint64(choice.Selection.Count), "gateway", name)
				told[name] = true
			}
		}
	}
	return f
}
