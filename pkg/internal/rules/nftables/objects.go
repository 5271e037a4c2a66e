package nftables

import (
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// Objects is plan's chains and their sets, rendered for a table that another package keeps.
type Objects struct {
	Chains map[string][]nft.Exprs
	Sets   map[nft.Set][]nft.Element
}

// Add renders a chain and all that it leads to, and returns its name.
func (o Objects) Add(c *plan.Chain) string {
	name := chainName(c)
	if _, known := o.Chains[name]; known {
		return name
	}
	o.Chains[name] = chainRules(c)
	for _, r := range c.Rules {
		if r.ToSet != nil {
			o.Sets[rangeSet(setName(r.ToSet), c.Family)] = intervalElements(r.ToSet)
		}
		if r.Pool != nil {
			o.Sets[poolMap(poolName(r.Pool), c.Family)] = poolElements(r.Pool)
		}
		if r.Chain != nil {
			o.Add(r.Chain)
		}
	}
	return name
}

// Intervals returns the elements of a set, which may be nil.
func Intervals(s *plan.Set) []nft.Element {
	if s == nil {
		return nil
	}
	return intervalElements(s)
}
