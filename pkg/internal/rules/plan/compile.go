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
	// Random says whether the kernel can choose source ports fully at random.
	Random bool
	// NoIPsec and NoDrop leave out what the kernel cannot do, or another rule set does.
	NoIPsec, NoDrop bool
	// KeepsOnly binds the flows that keep their source, and leaves the translations to another rule set.
	KeepsOnly bool
	// SplitHooks is set if a commit that matters can fall between a packet's visits
	// to the early and the late hook. The late one then decides afresh, so that
	// the packet gets the old verdict or the new, never a blend.
	SplitHooks bool
	// Variant sets apart chains that a back end renders in different ways.
	Variant string
	// Names is needed for a policy that has any.
	Names Names
	// PathOf is needed for snat entries with a gateway or an interface.
	PathOf func(policy.SNAT) Path
}

type compiler struct {
	Target
	policy    *policy.Policy
	container policy.Container
	sets      *Sets
	subnets   []netip.Prefix
	// isForNobody is set if there is no container, and so nothing that it has learnt.
	isForNobody bool
	// layers holds the request's, the workload's and the network's lists, and pods the cluster's ranges.
	layers []layer
	pods   layer
	// builtIn is the rest of the lowest layer, which is too short to be worth a set.
	builtIn []netip.Prefix
	// These remember chains that many rules lead to.
	shapes     map[bool]*Chain
	snatChains map[netip.Addr]*Chain
	pools      memo[poolID, Rule]
}

// layer is one source of lists.
type layer struct {
	name  policy.Layer
	lists policy.Lists
	layerSets
}

// Compile returns the program for a container's addresses of one family.
func Compile(p *policy.Policy, container policy.Container, target Target, sets *Sets) Program {
	c := newCompiler(p, container, target, sets)
	var program Program
	if c.KeepsOnly {
		program = c.keepsProgram()
	} else {
		decide := c.decideRules()
		program[Early] = c.chain("early", slices.Concat(c.leakRules(), c.markRules(), c.hairpinRules(), decide))
		program[Late] = c.chain("late", c.lateRules(decide))
	}
	if p.DropInvalid && translates(p) && !c.NoDrop {
		program[Invalid] = c.invalidChain()
	}
	if slices.ContainsFunc(p.SNAT, policy.SNAT.Diverts) {
		c.addSteering(&program)
	}
	return program
}

func newCompiler(p *policy.Policy, container policy.Container, target Target, sets *Sets) *compiler {
	c := &compiler{Target: target, policy: p, container: container, sets: sets, shapes: map[bool]*Chain{}, snatChains: map[netip.Addr]*Chain{}}
	c.isForNobody = len(container.Addresses) == 0
	c.Random = target.Random && (p.RandomFully == policy.RandomIfSupported || p.RandomFully == policy.RandomOn)
	for _, own := range container.Addresses {
		if !own.IsSingleIP() {
			c.subnets = append(c.subnets, own.Masked())
		}
	}
	c.subnets, c.builtIn = c.ofFamily(c.subnets), c.ofFamily(p.BuiltIn(container))
	flatten := func(name policy.Layer, lists policy.Lists) layer {
		return layer{name, lists, sets.layer(c.scope(), lists)}
	}
	c.layers = []layer{flatten(policy.RequestLayer, p.Request), flatten(policy.WorkloadLayer, p.Workload), flatten(policy.NetworkLayer, p.Network)}
	c.pods = flatten(policy.BuiltInLayer, policy.Lists{Keep: p.Pods})
	return c
}

func (c *compiler) scope() scope { return scope{c.Network, c.Family, c.Names} }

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

// lateRules settle what the early hook passed over and no other rule has taken.
func (c *compiler) lateRules(decide []Rule) []Rule {
	rules := c.hairpinRules()
	switch {
	case c.SplitHooks:
		rules = append(rules, decide...)
	case c.policy.YieldMark != 0:
		// The early hook has searched the lists for all other flows.
		rules = append(rules, Rule{AnyMark: c.policy.YieldMark, Action: Jump, Chain: c.chain("marked", decide)})
	}
	if c.policy.Masquerade {
		rules = append(rules, c.masquerade())
	}
	return rules
}

// masquerade is the plain translation, or with KeepsOnly the end of our part.
func (c *compiler) masquerade() Rule {
	if c.KeepsOnly {
		return Rule{Action: Accept}
	}
	return Rule{Action: Masquerade, Random: c.Random}
}

// keepsProgram has no late part: the other rule set's comes first. That one cannot
// see IPsec, so a flow under IPsec is bound here even if it is marked.
func (c *compiler) keepsProgram() (program Program) {
	decide, rules := c.decideRules(), c.hairpinRules()
	if c.policy.YieldMark != 0 {
		rules = append(rules, c.ipsecRules(Rule{Action: Goto, Chain: c.chain("marked", decide)})...)
	}
	program[Early], program[Late] = c.chain("early", slices.Concat(rules, c.markRules(), decide)), c.chain("late", nil)
	return program
}

// keepRule leaves a flow its source. A marked flow is not bound to it: its
// taker may be in a table that comes after even our late hook, as can happen
// among tables of one priority.
func (c *compiler) keepRule() Rule {
	var exceptions []Rule
	if c.container.Relay != "" {
		relayed := c.masquerade()
		relayed.Out = c.container.Relay
		exceptions = append(exceptions, relayed)
	}
	if c.policy.YieldMark != 0 && !c.KeepsOnly {
		exceptions = append(exceptions, Rule{AnyMark: c.policy.YieldMark, Action: Accept})
	}
	if len(exceptions) == 0 {
		return Rule{Action: Keep}
	}
	return Rule{Action: Jump, Chain: c.chain("keep", append(exceptions, Rule{Action: Keep}))}
}

// nearby returns the destinations that we never translate.
func (c *compiler) nearby() []netip.Prefix {
	return slices.Concat(c.subnets, c.ofFamily(policy.GroupDestinations()))
}

// ipsecRules take an action on what an IPsec policy covers, where the kernel can tell.
func (c *compiler) ipsecRules(action Rule) []Rule {
	if c.NoIPsec {
		return nil
	}
	action.IPsec = true
	return []Rule{action}
}

// decideRules settle every flow but those that take the plain masquerade.
func (c *compiler) decideRules() []Rule {
	keep := c.keepRule()
	rules := forEach(c.nearby(), c.nearbyRule(keep))
	for _, l := range c.layers {
		listed := Rule{Action: Jump}
		if l.masq != nil {
			listed.Chain = c.shapeChain(true)
		}
		rules = append(rules, c.overruleRules(l, c.entryAction)...)
		rules = append(rules, c.inOwnChains(l.rules(keep, listed))...)
	}
	if c.policy.Served {
		return append(rules, c.servedRules(keep)...)
	}
	rules = slices.Concat(rules, c.ipsecRules(keep), c.overruleRules(c.pods, c.entryAction), c.inOwnChains(c.pods.rules(keep, Rule{})))
	rules = append(rules, c.builtInRules(keep, c.entryAction)...)
	if c.policy.Masquerade {
		if shape := c.shapeChain(c.policy.RandomFully.Explicit()); shape != nil {
			rules = append(rules, Rule{Action: Jump, Chain: shape})
		}
	}
	return rules
}

// nearbyRule on a served network binds only what a list names, and leaves with the rest.
func (c *compiler) nearbyRule(keep Rule) Rule {
	if !c.policy.Served {
		return keep
	}
	var listed []Rule
	for _, l := range c.layers {
		listed = append(listed, c.inOwnChains(l.rules(keep, keep))...)
	}
	return Rule{Action: Goto, Chain: c.chain("nearby", listed)}
}

// servedRules give the snat entries what the built-in layer does not leave to the other program.
func (c *compiler) servedRules(keep Rule) []Rule {
	entries := c.snatRules(c.entryAction)
	if len(entries) == 0 {
		return nil
	}
	leave, encrypted := Rule{Action: Return}, Rule{Action: Return}
	if c.KeepsOnly {
		encrypted = keep
	}
	return slices.Concat(c.ipsecRules(encrypted), c.overruleRules(c.pods, c.entryAction), c.pods.rules(leave, Rule{}), c.builtInRules(leave, c.entryAction), entries)
}

// builtInRules take an action on link-local and cluster ranges, unless an snat entry overrules them.
func (c *compiler) builtInRules(action Rule, entryAction entryAction) []Rule {
	overruling := c.overruleRules(layer{name: policy.BuiltInLayer, lists: c.sets.builtInLists(c.builtIn)}, entryAction)
	return append(overruling, forEach(c.builtIn, action)...)
}

// inOwnChains lets iptables, which spells a set out as rules, store it once.
func (c *compiler) inOwnChains(rules []Rule) []Rule {
	for i, rule := range rules {
		rules[i] = Rule{Action: Jump, Chain: c.chain("ranges", []Rule{rule})}
	}
	return rules
}

func (l layerSets) rules(keep, masq Rule) []Rule {
	keep.ToSet, masq.ToSet = l.keep, l.masq
	rules := []Rule{masq, keep}
	if l.keepFirst {
		slices.Reverse(rules)
	}
	return slices.DeleteFunc(rules, func(r Rule) bool { return r.ToSet == nil })
}
