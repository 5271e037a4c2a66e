package plan

import (
	"net/netip"
	"slices"
	"sync"

	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

// Names says what the names in a policy, such as kubernetes-pods, stand for now. A name
// holds its place in a list as an IPv4-mapped prefix, and may have ranges of both families.
//
// A list with a name gives a changing set. Which chains and sets there are never
// depends on the ranges, so a change of those edits only elements.
type Names interface {
	Expand([]netip.Prefix) []netip.Prefix
	// ExpandLists also keeps the two lists disjoint.
	ExpandLists(policy.Lists) policy.Lists
}

func isName(p netip.Prefix) bool { return p.Addr().Is4In6() }

func hasName(list []policy.Range) bool {
	return slices.ContainsFunc(list, func(r policy.Range) bool { return isName(r.Prefix) })
}

func hasNamesIn(lists policy.Lists) bool { return hasName(lists.Keep) || hasName(lists.Masquerade) }

// written returns, in order, a list's names and its prefixes of the family.
func (in scope) written(list []netip.Prefix) []netip.Prefix {
	own := slices.DeleteFunc(slices.Clone(list), func(p netip.Prefix) bool { return !isName(p) && FamilyOf(p.Addr()) != in.family })
	slices.SortFunc(own, netip.Prefix.Compare)
	return slices.Compact(own)
}

func (in scope) writtenIn(list []policy.Range) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(list))
	for i, r := range list {
		prefixes[i] = r.Prefix
	}
	return in.written(prefixes)
}

func appendPrefixes(b []byte, prefixes []netip.Prefix) []byte {
	for _, prefix := range prefixes {
		b = append(prefix.AppendTo(b), ',')
	}
	return append(b, ';')
}

type changingID struct {
	hash  string
	names Names
}

// changingSet returns the set that a recipe makes of some written lists.
func (s *Sets) changingSet(in scope, recipe string, lists [][]netip.Prefix, spans func() []netipx.IPRange) *Set {
	content := append([]byte(recipe), byte(in.family))
	for _, list := range lists {
		content = appendPrefixes(content, list)
	}
	hash := contentHash(in.network, content)
	return s.changing.get(changingID{hash, in.names}, func() *Set {
		return &Set{Hash: hash, Family: in.family, Changing: true, spans: sync.OnceValue(spans)}
	})
}

func (s *Sets) namedList(in scope, list []netip.Prefix) *Set {
	return s.changingSet(in, "all", [][]netip.Prefix{in.written(list)}, func() []netipx.IPRange {
		return longestWins(masked(in.family, in.names.Expand(list)), nil)
	})
}

// namedLayer tries a list with a name first, as it is likely to be the longer.
func (s *Sets) namedLayer(in scope, lists policy.Lists) layerSets {
	keep, masq := in.writtenIn(lists.Keep), in.writtenIn(lists.Masquerade)
	l := layerSets{keepFirst: hasName(lists.Keep), keep: s.ofList(in, keep), masq: s.ofList(in, masq)}
	if l.keep == nil || l.masq == nil {
		return l
	}
	if l.keepFirst {
		l.keep = s.changingSet(in, "keep", [][]netip.Prefix{keep, masq}, func() []netipx.IPRange {
			now := in.names.ExpandLists(lists)
			return longestWins(prefixesOf(in.family, now.Keep), prefixesOf(in.family, now.Masquerade))
		})
		return l
	}
	l.masq = s.changingSet(in, "masq", [][]netip.Prefix{keep, masq}, func() []netipx.IPRange {
		now := in.names.ExpandLists(lists)
		return longestWins(prefixesOf(in.family, now.Masquerade), prefixesOf(in.family, now.Keep))
	})
	return l
}

func (s *Sets) namedInside(in scope, lists policy.Lists, destinations []netip.Prefix) *Set {
	keep, members := in.writtenIn(lists.Keep), in.written(destinations)
	if len(keep) == 0 || len(members) == 0 {
		return nil
	}
	return s.changingSet(in, "inside", [][]netip.Prefix{keep, in.writtenIn(lists.Masquerade), members}, func() []netipx.IPRange {
		now := s.expanded.get(in.idOf(lists), func() policy.Lists { return in.names.ExpandLists(lists) })
		return spansInside(now, masked(in.family, in.names.Expand(destinations)))
	})
}

// ChangingSets lists those that a program leads to, in a fixed order.
func (p Program) ChangingSets() []*Set { return p.sets(func(s *Set) bool { return s.Changing }) }

func (p Program) sets(isWanted func(*Set) bool) (sets []*Set) {
	seen := map[*Chain]bool{nil: true}
	var visit func(*Chain)
	visit = func(c *Chain) {
		if seen[c] {
			return
		}
		seen[c] = true
		for _, r := range c.Rules {
			if r.ToSet != nil && isWanted(r.ToSet) {
				sets = append(sets, r.ToSet)
			}
			visit(r.Chain)
		}
	}
	for _, c := range p {
		visit(c)
	}
	return sets
}
