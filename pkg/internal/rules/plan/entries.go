package plan

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/policy"
)

// entryAction says what a hook does with an snat entry's flows, and false if it has no part in them.
type entryAction func(policy.SNAT) (Rule, bool)

func (c *compiler) concerns(entry policy.SNAT) bool {
	return !entry.To.IsValid() || FamilyOf(entry.To) == c.Family
}

// snatRules take each entry's action on the flows that it matches.
func (c *compiler) snatRules(action entryAction) []Rule {
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		if !c.concerns(entry) {
			continue
		}
		rule, acts := action(entry)
		switch {
		case !acts:
		case entry.Everywhere():
			rules = append(rules, c.toEverywhere(entry, byPorts(entry, rule))...)
		case len(entry.Destinations) == 0:
			rules = append(rules, c.toHosts(entry, byPorts(entry, rule))...)
		default:
			rules = append(rules, c.toHosts(entry, byPorts(entry, rule))...)
			rules = append(rules, c.toSet(c.sets.ofDestinations(c.scope(), entry.Destinations), byPorts(entry, rule))...)
		}
	}
	return rules
}

// overruleRules come ahead of a layer's, and are snatRules for the destinations
// that lie strictly inside its exemptions.
func (c *compiler) overruleRules(l layer, action entryAction) []Rule {
	var rules []Rule
	for _, entry := range c.policy.SNAT {
		if entry.Everywhere() || len(l.lists.Keep) == 0 || !c.concerns(entry) || !entry.Layer.Covers(l.name) {
			continue
		}
		rule, acts := action(entry)
		if !acts {
			continue
		}
		take := append(c.ipsecRules(Rule{Action: Return}), byPorts(entry, rule)...)
		if len(entry.Destinations) > 0 {
			rules = append(rules, c.toSet(c.sets.inside(c.scope(), l.lists, entry.Destinations), take)...)
		}
		if len(entry.Hosts) > 0 {
			rules = append(rules, c.toSet(c.sets.wideExemptions(c.scope(), l.lists), c.toHosts(entry, take))...)
		}
	}
	return rules
}

func masked(family Family, prefixes []netip.Prefix) []netip.Prefix {
	own := slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return FamilyOf(p.Addr()) != family })
	for i, prefix := range own {
		own[i] = prefix.Masked()
	}
	return own
}

// toSet applies rules to a set of destinations, which may be nil.
func (c *compiler) toSet(set *Set, rules []Rule) []Rule {
	if set == nil {
		return nil
	}
	return c.inOwnChains([]Rule{{ToSet: set, Action: Jump, Chain: c.chain("snat", rules)}})
}

// byPorts takes an action on an entry's protocol and ports.
func byPorts(entry policy.SNAT, action Rule) []Rule {
	action.Protocol = entry.Protocol
	if len(entry.Ports) == 0 {
		return []Rule{action}
	}
	rules := make([]Rule, len(entry.Ports))
	for i, ports := range entry.Ports {
		rules[i] = action
		rules[i].Ports = ports
	}
	return rules
}
