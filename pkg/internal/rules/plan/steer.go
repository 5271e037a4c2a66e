package plan

import (
	"slices"

	"ip-masq/pkg/policy"
)

// Diverts reports whether an snat entry chooses its flows' way out.
func Diverts(entry policy.SNAT) bool { return entry.Diverts() }

// Admission returns a chain that diverts what a container with this policy would,
// and returns with the rest. A gateway judges its tunnel's packets by it.
func Admission(p *policy.Policy, target Target, sets *Sets) *Chain {
	return newCompiler(p, policy.Container{}, target, sets).steerChain(nil)
}

// steerChain marks the flows whose snat entry has a gateway or an interface.
// spared comes last, just before the mark.
func (c *compiler) steerChain(spared []Rule) *Chain {
	// No IPsec policy shows before routing.
	before := *c
	before.NoIPsec = true
	action := func(entry policy.SNAT) (Rule, bool) {
		if !Diverts(entry) {
			return Rule{Action: Accept}, true
		}
		return Rule{Action: Goto, Chain: c.chain("divert", append(slices.Clip(spared), Rule{Action: Divert, Path: c.PathOf(entry)}))}, true
	}
	linkLocal := forEach(c.ofFamily(new(policy.Policy).BuiltIn(policy.Container{})), Rule{Action: Return})
	return c.chain("steer", append(linkLocal, before.whereTranslated("steer_ranges", c.chain("entries", before.snatRules(action)), action)...))
}

// recallChain takes the mark off a steered flow that an IPsec policy covers, unless masqueradeCIDRs has it.
func (c *compiler) recallChain() *Chain {
	if c.NoIPsec {
		return nil
	}
	mask := c.PathOf(c.policy.SNAT[slices.IndexFunc(c.policy.SNAT, Diverts)]).Mark.Mask
	undivert := Rule{Action: Undivert, Path: Path{Mark: Mark{Mask: mask}}}
	var listed []Rule
	for _, l := range c.layers {
		listed = append(listed, l.rules(undivert, Rule{Action: Return})...)
	}
	covered := c.chain("ipsec", append(listed, undivert))
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		if !Diverts(entry) {
			continue
		}
		// Only a connection with our own mark, since the bits may be another program's.
		if rule := (Rule{IPsec: true, Marked: c.PathOf(entry).Mark, Action: Goto, Chain: covered}); !slices.Contains(rules, rule) {
			rules = append(rules, rule)
		}
	}
	return c.chain("recall", rules)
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

// toEverywhere applies the rules of an entry that has no destinations.
func (c *compiler) toEverywhere(entry policy.SNAT, rules []Rule) []Rule {
	if !entry.Diverts() {
		return rules
	}
	leave := Rule{Action: Return}
	fleet := c.sets.layer(c.scope(), policy.Lists{Keep: c.policy.Fleet})
	spared := slices.Concat(fleet.rules(leave, Rule{}), c.pods.rules(leave, Rule{}), forEach(c.builtIn, leave))
	return []Rule{{Action: Jump, Chain: c.chain("everywhere", append(spared, rules...))}}
}

// addSteering gives a program the hooks of a policy that has a gateway or an interface.
func (c *compiler) addSteering(program *Program) {
	// That test costs a look-up in the routes, which the other flows are spared.
	program[Steer] = c.steerChain([]Rule{{ToNode: true, Action: Return}})
	program[Recall] = c.recallChain()
}
