package plan

import (
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

// SharedSuffix ends the Hash of a shared set.
const SharedSuffix = "_all"

// LearntSets returns the two sets of an entry's hosts: of what each container has
// learnt, and of what the watcher has for them all. Their elements change in place.
func LearntSets(network string, f Family, hosts policy.Hosts) (own, shared *Set) {
	hash := contentHash(network, []byte(strings.Join(hosts, " ")))
	none := func() []netipx.IPRange { return nil }
	return &Set{Hash: hash, Family: f, Hosts: hosts, spans: none}, &Set{Hash: hash + SharedSuffix, Family: f, Hosts: hosts, Shared: true, spans: none}
}

// IsLearnt reports whether the set is one of LearntSets.
func (s *Set) IsLearnt() bool { return len(s.Hosts) > 0 }

// LearntSets lists those that a program leads to, each once.
func (p Program) LearntSets() []*Set {
	sets := p.sets((*Set).IsLearnt)
	slices.SortFunc(sets, func(a, b *Set) int { return strings.Compare(a.Hash, b.Hash) })
	return slices.CompactFunc(sets, func(a, b *Set) bool { return a.Hash == b.Hash })
}

// toHosts applies rules to the addresses that were learnt for an entry's hosts.
func (c *compiler) toHosts(entry policy.SNAT, rules []Rule) []Rule {
	if len(entry.Hosts) == 0 || len(rules) == 0 {
		return nil
	}
	take := c.chain("snat", rules)
	// A gateway, which compiles for no container, never sees the names.
	if c.isForNobody {
		return []Rule{{Action: Jump, Chain: take}}
	}
	own, shared := LearntSets(c.Network, c.Family, entry.Hosts)
	return []Rule{{ToSet: own, Action: Jump, Chain: take}, {ToSet: shared, Action: Jump, Chain: take}}
}

// wideExemptions returns the addresses whose longest match in the lists is an exemption
// of more than one address, so that a learnt one lies strictly inside it. It may be nil.
func (s *Sets) wideExemptions(in scope, lists policy.Lists) *Set {
	spans := func(now policy.Lists) []netipx.IPRange {
		keep := prefixesOf(in.family, now.Keep)
		single := slices.DeleteFunc(slices.Clone(keep), func(p netip.Prefix) bool { return !p.IsSingleIP() })
		return longestWins(slices.DeleteFunc(keep, netip.Prefix.IsSingleIP), append(single, prefixesOf(in.family, now.Masquerade)...))
	}
	return s.insides.get(destinationsID{layerID: in.idOf(lists)}, func() *Set {
		if !hasNamesIn(lists) {
			return in.fixed(spans(lists))
		}
		written := [][]netip.Prefix{in.writtenIn(lists.Keep), in.writtenIn(lists.Masquerade)}
		return s.changingSet(in, "wide", written, func() []netipx.IPRange { return spans(in.names.ExpandLists(lists)) })
	})
}
