package nftables

import (
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// amongNodes returns a rule that acts if a loaded address is one of kubernetes-nodes.
// The lookup has a chain of its own, since a quick Diff does not read those addresses.
func (r *pathRules) amongNodes(name string, loaded, action nft.Exprs) nft.Exprs {
	r.chains = append(r.chains, wholeChain{name: name, rules: r.within(loaded, plan.IPv4, r.goal.NodeAddresses, action), unknown: r.goal.Admission == nil})
	return jump(name)
}
