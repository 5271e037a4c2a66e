package plan

import (
	"slices"

	"ip-masq/pkg/policy"
)

// invalidChain drops what would be translated.
func (c *compiler) invalidChain() *Chain {
	drops := []Rule{{Action: Drop}}
	if len(c.policy.Interfaces) > 0 {
		drops = c.perInterface(drops[0])
	}
	drop := c.chain("drop", drops)
	dropsToo := func(policy.SNAT) (Rule, bool) { return Rule{Action: Jump, Chain: drop}, true }
	return c.chain("invalid", c.whereTranslated("invalid_ranges", drop, dropsToo))
}

// whereTranslated goes to a chain with the packets that the lists or the default
// masquerade, takes an entry's action on those that only the entry translates, and
// returns with the rest. A filter chain has no verdict that ends only our part, so
// each layer goes on to the next with a goto.
func (c *compiler) whereTranslated(role string, masqueraded *Chain, action entryAction) []Rule {
	leave, take := Rule{Action: Return}, Rule{Action: Goto, Chain: masqueraded}
	rest := c.builtInRules(leave, action)
	switch {
	case c.policy.Masquerade:
		rest = append(rest, take)
	case c.policy.Served:
		rest = append(rest, c.snatRules(action)...)
	}
	addLayer := func(l layer) {
		if rules := l.rules(leave, take); len(rules) > 0 {
			rest = []Rule{{Action: Goto, Chain: c.chain(role, slices.Concat(c.overruleRules(l, action), rules, rest))}}
		}
	}
	addLayer(c.pods)
	rest = append(c.ipsecRules(leave), rest...)
	for _, l := range slices.Backward(c.layers) {
		addLayer(l)
	}
	return append(forEach(c.nearby(), leave), rest...)
}
