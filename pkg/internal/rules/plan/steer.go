package plan

import (
	"slices"

	"ip-masq/pkg/policy"
)

// Admission returns a chain that diverts what a container with this policy would,
// and returns with the rest. A gateway judges its tunnel's packets by it.
func Admission(p *policy.Policy, target Target, sets *Sets) *Chain {
	return newCompiler(p, policy.Container{}, target, sets).steerChain(nil)
}

// steerChain diverts the flows whose snat entry has a gateway or an interface.
// spared comes last, just before that.
func (c *compiler) steerChain(spared []Rule) *Chain {
	// No IPsec policy shows before routing.
	before := *c
	before.NoIPsec = true
	action := func(entry policy.SNAT) (Rule, bool) {
		if !entry.Diverts() {
			return Rule{Action: Accept}, true
		}
		// A connection that a helper expects has its master's path already. With no
		// connection a packet cannot be translated, and so must not leave.
		divert := []Rule{{Diverted: true, Action: Accept}, {Action: Divert, Path: c.PathOf(entry)}, {Action: Drop}}
		return Rule{Action: Goto, Chain: c.chain("divert", slices.Concat(spared, divert))}, true
	}
	linkLocal := forEach(c.ofFamily(new(policy.Policy).BuiltIn(policy.Container{})), Rule{Action: Return})
	return c.chain("steer", append(linkLocal, before.whereTranslated("steer_ranges", c.chain("entries", before.snatRules(action)), action)...))
}

// recallChain takes back a steered flow that an IPsec policy covers, unless masqueradeCIDRs has it.
func (c *compiler) recallChain() *Chain {
	if c.NoIPsec {
		return nil
	}
	mask := c.PathOf(c.policy.SNAT[slices.IndexFunc(c.policy.SNAT, policy.SNAT.Diverts)]).Mark.Mask
	undivert := Rule{Action: Undivert, Path: Path{Mark: Mark{Mask: mask}}}
	var listed []Rule
	for _, l := range c.layers {
		listed = append(listed, l.rules(undivert, Rule{Action: Return})...)
	}
	covered := c.chain("ipsec", append(listed, undivert))
	return c.chain("recall", []Rule{{IPsec: true, Diverted: true, Action: Goto, Chain: covered}})
}

// leakRules drop a flow that takes a gateway and still has no source,
// as happens when the gateway's own rules are gone.
func (c *compiler) leakRules() []Rule {
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		if entry.Gateway == "" {
			continue
		}
		if rule := (Rule{Takes: c.PathOf(entry).Slot, Action: Drop}); !slices.Contains(rules, rule) {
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
	program[SteerLocal] = program[Steer]
	program[Recall] = c.recallChain()
	program[Vouch] = c.chain("vouch", []Rule{{Action: VouchFor}})
}

// GatewaySource returns the chain in which a gateway gives a flow one of its addresses, or with
// none that of the link, and one of some ports.
func GatewaySource(f Family, to policy.Pool, ports []policy.PortRange) *Chain {
	c := newCompiler(&policy.Policy{ToPorts: ports}, policy.Container{}, Target{Family: f, Random: true}, &Sets{})
	return c.chain("source", []Rule{c.snatToAny(to)})
}
