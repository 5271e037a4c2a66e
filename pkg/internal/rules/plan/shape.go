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
	rules := append(c.snatRules(c.translation), c.portRules(c.masquerade())...)
	if final {
		rules = append(rules, c.masquerade())
	}
	return rules
}

// translation gives an entry's flows its address. A gateway's have their source before they would come here.
func (c *compiler) translation(entry policy.SNAT) (Rule, bool) {
	if entry.Gateway != "" {
		return Rule{}, false
	}
	return c.snatToAny(entry.Sources()), true
}

// entryAction is translation for a flow that has not been through shapeChain.
func (c *compiler) entryAction(entry policy.SNAT) (Rule, bool) {
	rule, acts := c.translation(entry)
	if acts && len(c.policy.Interfaces) > 0 {
		rule = Rule{Action: Jump, Chain: c.onInterfaces([]Rule{rule})}
	}
	return rule, acts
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

// snatTo returns a rule that translates to an address, or with none to the link's, and to a port of toPorts.
func (c *compiler) snatTo(source netip.Addr) Rule {
	if c.KeepsOnly {
		return Rule{Action: Accept}
	}
	translate := Rule{Action: SNAT, Source: source, Random: c.Random}
	if !source.IsValid() {
		translate = c.masquerade()
	}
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
	if c.KeepsOnly {
		return nil
	}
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
