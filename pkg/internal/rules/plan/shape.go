package plan

import (
	"net/netip"

	"ip-masq/pkg/policy"
)

// shapeChain masquerades a flow as snat, toPorts and masqueradeInterfaces say.
// A flow that none of them shapes is masqueraded if final, and else returns.
// The chain is nil if it would have nothing to do.
func (c *compiler) shapeChain(final bool) *Chain {
	chain, known := c.shapes[final]
	if !known {
		chain = c.onInterfaces(c.shapeRules(final))
		c.shapes[final] = chain
	}
	return chain
}

func (c *compiler) shapeRules(final bool) []Rule {
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		// A gateway's flows have their source before they would come here.
		if entry.Gateway == "" && FamilyOf(entry.To) == c.Family {
			rules = append(rules, c.entryRules(entry, c.snatTo(entry.To))...)
		}
	}
	rules = append(rules, c.portRules(Rule{Action: Masquerade, Random: c.Random})...)
	if final {
		rules = append(rules, Rule{Action: Masquerade, Random: c.Random})
	}
	return rules
}

// onInterfaces applies rules to what leaves by masqueradeInterfaces, and keeps
// the source of the rest.
func (c *compiler) onInterfaces(rules []Rule) *Chain {
	if len(c.policy.Interfaces) == 0 {
		if len(rules) == 0 {
			return nil
		}
		return c.chain("masq", rules)
	}
	if c.Layout == FirstLayout {
		leave := Rule{Action: Goto, Chain: c.chain("masq", rules)}
		return c.chain("interfaces", append(c.perInterface(leave), c.keepRule()))
	}
	// At each commit the kernel may walk a chain once for every way into it.
	others := c.chain("interfaces", append(c.perInterface(Rule{Action: Return}), c.keepRule()))
	return c.chain("masq", append([]Rule{{Action: Jump, Chain: others}}, rules...))
}

func (c *compiler) perInterface(template Rule) []Rule {
	rules := make([]Rule, len(c.policy.Interfaces))
	for i, pattern := range c.policy.Interfaces {
		rules[i] = template
		if pattern != "*" {
			rules[i].Out = pattern
		}
	}
	return rules
}

// entryRules take an action on the flows that an snat entry matches.
func (c *compiler) entryRules(entry policy.SNAT, action Rule) []Rule {
	action.Protocol = entry.Protocol

	rules := []Rule{action}
	if len(entry.Ports) > 0 {
		rules = nil
		for _, ports := range entry.Ports {
			action.Ports = ports
			rules = append(rules, action)
		}
	}
	if len(entry.Destinations) == 0 {
		return rules
	}
	destinations := make([]netip.Prefix, 0, len(entry.Destinations))
	for _, prefix := range c.ofFamily(entry.Destinations) {
		destinations = append(destinations, prefix.Masked())
	}
	set := newSet(c.Network, c.Family, destinations, nil)
	if set == nil {
		return nil
	}
	return []Rule{c.inOwnChain(Rule{ToSet: set, Action: Jump, Chain: c.chain("snat", rules)})}
}

// snatTo returns a rule that translates to an address, and to a port of toPorts.
func (c *compiler) snatTo(source netip.Addr) Rule {
	translate := Rule{Action: SNAT, Source: source, Random: c.Random}
	if len(c.policy.ToPorts) == 0 {
		return translate
	}
	if c.snatChains[source] == nil {
		c.snatChains[source] = c.chain("snat", append(c.portRules(translate), translate))
	}
	return Rule{Action: Jump, Chain: c.snatChains[source]}
}

// portRules spreads flows over the toPorts ranges by their size: each range
// takes its share of what the earlier ones left.
func (c *compiler) portRules(translate Rule) []Rule {
	size := func(r policy.PortRange) uint32 { return uint32(r.Last) - uint32(r.First) + 1 }
	var total uint32
	for _, r := range c.policy.ToPorts {
		total += size(r)
	}
	var rules []Rule
	for _, protocol := range []policy.Protocol{policy.TCP, policy.UDP, policy.SCTP} {
		left := total
		for _, r := range c.policy.ToPorts {
			rule := translate
			rule.Protocol, rule.SourcePorts = protocol, r
			if size(r) < left {
				rule.Chance, rule.OutOf = size(r), left
			}
			left -= size(r)
			rules = append(rules, rule)
		}
	}
	return rules
}
