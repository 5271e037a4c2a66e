package plan

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/policy"
)

// Target describes the rule set that a program is compiled for.
type Target struct {
	Network string
	Family  Family
	Layout  Layout
	// Random says whether the kernel can choose source ports fully at random.
	Random bool
	// SplitHooks is set if a commit that matters can fall between a packet's visits
	// to the early and the late hook. The late one then decides afresh, so that
	// the packet gets the old verdict or the new, never a blend.
	SplitHooks bool
	// Variant sets apart chains that a back end renders in different ways.
	Variant string
	// PathOf is needed for snat entries with a gateway or an interface.
	PathOf func(policy.SNAT) Path
}

type compiler struct {
	Target
	policy  *policy.Policy
	subnets []netip.Prefix
	builtIn []netip.Prefix
	layers  []layerSets
	// These remember chains that many rules lead to.
	shapes     map[bool]*Chain
	snatChains map[netip.Addr]*Chain
}

// Compile returns the program for a container's addresses of one family.
func Compile(p *policy.Policy, container policy.Container, target Target, sets *Sets) Program {
	c := newCompiler(p, container, target, sets)
	decide := c.decideRules()
	program := Program{
		Early: c.chain("early", slices.Concat(c.leakRules(), c.markRules(), c.hairpinRules(), decide)),
		Late:  c.chain("late", c.lateRules(decide)),
	}
	if p.DropInvalid {
		program[Invalid] = c.invalidChain()
	}
	if slices.ContainsFunc(p.SNAT, Diverts) {
		// That test costs a look-up in the routes, which the other flows are spared.
		program[Steer] = c.steerChain([]Rule{{ToNode: true, Action: Return}})
	}
	return program
}

func newCompiler(p *policy.Policy, container policy.Container, target Target, sets *Sets) *compiler {
	c := &compiler{Target: target, policy: p, shapes: map[bool]*Chain{}, snatChains: map[netip.Addr]*Chain{}}
	c.Random = target.Random && (p.RandomFully == policy.RandomIfSupported || p.RandomFully == policy.RandomOn)
	for _, own := range container.Addresses {
		if !own.IsSingleIP() {
			c.subnets = append(c.subnets, own.Masked())
		}
	}
	c.subnets, c.builtIn = c.ofFamily(c.subnets), c.ofFamily(p.BuiltIn(container))
	for _, lists := range []policy.Lists{p.Request, p.Workload, p.Network} {
		c.layers = append(c.layers, sets.layer(c.Network, c.Family, lists))
	}
	return c
}

func (c *compiler) chain(role string, rules []Rule) *Chain {
	if len(rules) == 0 {
		// In the kernel, an empty chain is the mark of a flush.
		rules = []Rule{{Action: Return}}
	}
	content := append([]byte(role+"\x00"+c.Variant+"\x00"), byte(c.Family))
	for i := range rules {
		content = rules[i].appendTo(content)
	}
	return &Chain{Role: role, Hash: contentHash(c.Network, content), Family: c.Family, Rules: rules}
}

func (c *compiler) ofFamily(prefixes []netip.Prefix) []netip.Prefix {
	own := slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return FamilyOf(p.Addr()) != c.Family })
	slices.SortFunc(own, netip.Prefix.Compare)
	return slices.Compact(own)
}

func forEach(prefixes []netip.Prefix, template Rule) []Rule {
	rules := make([]Rule, len(prefixes))
	for i, prefix := range prefixes {
		rules[i] = template
		rules[i].To = prefix
	}
	return rules
}

func (c *compiler) markRules() []Rule {
	if c.policy.YieldMark == 0 {
		return nil
	}
	return []Rule{{AnyMark: c.policy.YieldMark, Action: Return}}
}

func (c *compiler) hairpinRules() []Rule {
	return forEach(c.subnets, Rule{DNATed: true, Action: Return})
}

// markExemption takes marked packets away from the late and the invalid hook,
// which only the first layout does.
func (c *compiler) markExemption() []Rule {
	if c.Layout != FirstLayout {
		return nil
	}
	return c.markRules()
}

// decidesMarked reports whether marked flows get to decideRules, at the late hook.
func (c *compiler) decidesMarked() bool { return c.Layout != FirstLayout && c.policy.YieldMark != 0 }

// lateRules settle what the early hook passed over and no other rule has taken.
func (c *compiler) lateRules(decide []Rule) []Rule {
	rules := slices.Concat(c.markExemption(), c.hairpinRules())
	switch {
	case c.SplitHooks:
		rules = append(rules, decide...)
	case c.decidesMarked():
		// The early hook has searched the lists for all other flows.
		rules = append(rules, Rule{AnyMark: c.policy.YieldMark, Action: Jump, Chain: c.chain("marked", decide)})
	}
	if c.policy.Masquerade {
		rules = append(rules, Rule{Action: Masquerade, Random: c.Random})
	}
	return rules
}

// keepRule leaves a flow its source. A marked flow is not bound to it: its
// taker may be in a table that comes after even our late hook, as can happen
// among tables of one priority.
func (c *compiler) keepRule() Rule {
	if !c.decidesMarked() {
		return Rule{Action: Keep}
	}
	return Rule{Action: Jump, Chain: c.chain("keep", []Rule{{AnyMark: c.policy.YieldMark, Action: Accept}, {Action: Keep}})}
}

func (c *compiler) alwaysKept() []netip.Prefix {
	return slices.Concat(c.subnets, c.ofFamily(policy.GroupDestinations()))
}

// decideRules settle every flow but those that take the plain masquerade.
func (c *compiler) decideRules() []Rule {
	keep := c.keepRule()
	rules := forEach(c.alwaysKept(), keep)
	for _, layer := range c.layers {
		listed := Rule{Action: Jump}
		if layer.masq != nil {
			listed.Chain = c.shapeChain(true)
		}
		for _, rule := range layer.rules(keep, listed) {
			rules = append(rules, c.inOwnChain(rule))
		}
	}
	rules = append(rules, forEach(c.builtIn, keep)...)
	if c.policy.Masquerade {
		if shape := c.shapeChain(c.policy.RandomFully.Explicit()); shape != nil {
			rules = append(rules, Rule{Action: Jump, Chain: shape})
		}
	}
	return rules
}

// inOwnChain lets iptables, which spells a set out as rules, store it once.
func (c *compiler) inOwnChain(rule Rule) Rule {
	return Rule{Action: Jump, Chain: c.chain("ranges", []Rule{rule})}
}

func (l layerSets) rules(keep, masq Rule) []Rule {
	keep.ToSet, masq.ToSet = l.keep, l.masq
	rules := []Rule{masq, keep}
	if l.keepFirst {
		slices.Reverse(rules)
	}
	return slices.DeleteFunc(rules, func(r Rule) bool { return r.ToSet == nil })
}

// invalidChain drops what would be masqueraded.
func (c *compiler) invalidChain() *Chain {
	drops := []Rule{{Action: Drop}}
	if len(c.policy.Interfaces) > 0 {
		drops = c.perInterface(drops[0])
	}
	return c.chain("invalid", slices.Concat(c.markExemption(), c.whereMasqueraded("invalid_ranges", c.chain("drop", drops))))
}

// whereMasqueraded goes to a chain with the packets that the lists masquerade,
// and returns with the rest. A filter chain has no verdict that ends only our
// part, so each layer goes on to the next with a goto.
func (c *compiler) whereMasqueraded(role string, then *Chain) []Rule {
	masqueraded := Rule{Action: Goto, Chain: then}
	rest := forEach(c.builtIn, Rule{Action: Return})
	if c.policy.Masquerade {
		rest = append(rest, masqueraded)
	}
	for _, layer := range slices.Backward(c.layers) {
		if rules := layer.rules(Rule{Action: Return}, masqueraded); len(rules) > 0 {
			rest = []Rule{{Action: Goto, Chain: c.chain(role, append(rules, rest...))}}
		}
	}
	return append(forEach(c.alwaysKept(), Rule{Action: Return}), rest...)
}
