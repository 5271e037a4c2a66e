package plan

import (
	"net/netip"

	"ip-masq/pkg/policy"
)

// shapeChain masquerades a flow as snat, toPorts and masqueradeInterfaces say.
// A flow that none of them shapes is masqueraded if final, and else returns.
// The chain is nil if it would have nothing to do.
func (c *compiler) shapeChain(final bool) *Chain {
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		if FamilyOf(entry.To) == c.Family {
			rules = append(rules, c.snatRules(entry)...)
		}
	}
	rules = append(rules, c.portRules(Rule{Action: Masquerade, Random: c.Random})...)
	if final {
		rules = append(rules, Rule{Action: Masquerade, Random: c.Random})
	}

	if len(c.policy.Interfaces) == 0 {
		if len(rules) == 0 {
			return nil
		}
		return c.chain("masq", rules)
	}
	leave := Rule{Action: Goto, Chain: c.chain("masq", rules)}
	return c.chain("interfaces", append(c.perInterface(leave), c.keepRule()))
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

func (c *compiler) snatRules(entry policy.SNAT) []Rule {
	translate := Rule{Action: SNAT, Source: entry.To, Random: c.Random}
	if ported := c.portRules(translate); len(ported) > 0 {
		translate = Rule{Action: Jump, Chain: c.chain("snat", append(ported, translate))}
	}
	translate.Protocol = entry.Protocol

	rules := []Rule{translate}
	if len(entry.Ports) > 0 {
		rules = nil
		for _, ports := range entry.Ports {
			translate.Ports = ports
			rules = append(rules, translate)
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
