package plan

import (
	"slices"

	"ip-masq/pkg/policy"
)

// Diverts reports whether an snat entry chooses its flows' way out.
func Diverts(entry policy.SNAT) bool { return entry.Gateway != "" || entry.Interface != "" }

// Admission returns a chain that diverts what a container with this policy would,
// and returns with the rest. A gateway judges its tunnel's packets by it.
func Admission(p *policy.Policy, target Target, sets *Sets) *Chain {
	return newCompiler(p, policy.Container{}, target, sets).steerChain(nil)
}

// steerChain marks the flows whose first snat entry has a gateway or an interface.
// spared comes last, just before the mark.
func (c *compiler) steerChain(spared []Rule) *Chain {
	linkLocal := c.ofFamily(new(policy.Policy).BuiltIn(policy.Container{}))
	rules := forEach(linkLocal, Rule{Action: Return})
	for _, entry := range c.policy.SNAT {
		switch {
		case entry.Gateway == "" && FamilyOf(entry.To) != c.Family:
		case Diverts(entry):
			divert := c.chain("divert", append(slices.Clip(spared), Rule{Action: Divert, Path: c.PathOf(entry)}))
			rules = append(rules, c.entryRules(entry, Rule{Action: Goto, Chain: divert})...)
		default:
			rules = append(rules, c.entryRules(entry, Rule{Action: Accept})...)
		}
	}
	return c.chain("steer", c.whereMasqueraded("steer_ranges", c.chain("entries", rules)))
}

// leakRules drop a flow that is marked for a gateway and still has no source,
// as happens when the gateway's own rules are gone.
func (c *compiler) leakRules() []Rule {
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		if entry.Gateway == "" {
			continue
		}
		if rule := (Rule{Marked: c.PathOf(entry).Mark, Action: Drop}); !slices.Contains(rules, rule) {
			rules = append(rules, rule)
		}
	}
	return rules
}
