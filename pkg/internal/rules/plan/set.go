package plan

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

// Set holds destinations.
type Set struct {
	// Hash says which set it is. That of a changing set covers the lists as they
	// are written, and stays while its elements follow the names in them.
	Hash     string
	Family   Family
	Changing bool
	// Hosts is set for a learnt set, which has no spans. It is Shared if it counts for every container.
	Hosts  policy.Hosts
	Shared bool

	spans func() []netipx.IPRange
	// version is worked out when it is first asked for.
	version string
}

// Spans are sorted, and neither overlap nor touch, which is the only form that a
// kernel interval set takes. Only a changing set may have none. Its names are
// first looked up here.
func (s *Set) Spans() []netipx.IPRange { return s.spans() }

// Version is a hash of the spans.
func (s *Set) Version() string {
	if s.version == "" {
		s.version = spansHash("", s.Family, s.Spans())
	}
	return s.version
}

// Sets remembers flattened lists, so that a thousand containers on one
// policy sort its ranges once. The zero value is ready for use.
type Sets struct {
	layers       memo[layerID, layerSets]
	destinations memo[destinationsID, *Set]
	insides      memo[destinationsID, *Set]
	changing     memo[changingID, *Set]
	expanded     memo[layerID, policy.Lists]
	// builtIn gives equal built-in layers one slice, and so one layerID.
	builtIn memo[string, []policy.Range]
}

type memo[K comparable, V any] map[K]V

func (m *memo[K, V]) get(key K, compute func() V) V {
	value, known := (*m)[key]
	if known {
		return value
	}
	if *m == nil {
		*m = memo[K, V]{}
	}
	value = compute()
	(*m)[key] = value
	return value
}

// scope is what a set depends on beside its lists.
type scope struct {
	network string
	family  Family
	names   Names
}

// layerID tells lists apart by identity: policies share their slices.
type layerID struct {
	scope
	keep, masq       *policy.Range
	numKeep, numMasq int
}

type destinationsID struct {
	layerID
	first *netip.Prefix
}

// layerSets is one layer with the longest prefix already resolved, provided
// that the sets are tried in the order that keepFirst gives. Either may be nil.
type layerSets struct {
	keep, masq *Set
	keepFirst  bool
}

func (in scope) idOf(lists policy.Lists) layerID {
	id := layerID{scope: in, numKeep: len(lists.Keep), numMasq: len(lists.Masquerade)}
	if id.numKeep > 0 {
		id.keep = &lists.Keep[0]
	}
	if id.numMasq > 0 {
		id.masq = &lists.Masquerade[0]
	}
	return id
}

func (s *Sets) layer(in scope, lists policy.Lists) layerSets {
	return s.layers.get(in.idOf(lists), func() layerSets {
		if hasNamesIn(lists) {
			return s.namedLayer(in, lists)
		}
		keep, masq := prefixesOf(in.family, lists.Keep), prefixesOf(in.family, lists.Masquerade)
		// Only the first set has the other's exceptions cut out. Cutting the
		// shorter list out of the longer makes the fewest pieces.
		if len(keep) > len(masq) {
			return layerSets{keepFirst: true, keep: in.fixed(longestWins(keep, masq)), masq: in.fixed(longestWins(masq, nil))}
		}
		return layerSets{masq: in.fixed(longestWins(masq, keep)), keep: in.fixed(longestWins(keep, nil))}
	})
}

// ofDestinations returns the set of an snat entry's, or nil if it has none in the family.
func (s *Sets) ofDestinations(in scope, destinations []netip.Prefix) *Set {
	return s.destinations.get(destinationsID{layerID{scope: in}, &destinations[0]}, func() *Set { return s.ofList(in, destinations) })
}

func (s *Sets) ofList(in scope, list []netip.Prefix) *Set {
	if slices.ContainsFunc(list, isName) {
		return s.namedList(in, list)
	}
	return in.fixed(longestWins(masked(in.family, list), nil))
}

// inside returns the addresses whose longest match in the lists is an exemption,
// and whose longest among some destinations is longer still. It is nil if there can be none.
func (s *Sets) inside(in scope, lists policy.Lists, destinations []netip.Prefix) *Set {
	return s.insides.get(destinationsID{in.idOf(lists), &destinations[0]}, func() *Set {
		if hasNamesIn(lists) || slices.ContainsFunc(destinations, isName) {
			return s.namedInside(in, lists, destinations)
		}
		return in.fixed(spansInside(lists, masked(in.family, destinations)))
	})
}

func (s *Sets) builtInLists(prefixes []netip.Prefix) policy.Lists {
	return policy.Lists{Keep: s.builtIn.get(string(appendPrefixes(nil, prefixes)), func() (ranges []policy.Range) {
		for _, prefix := range prefixes {
			ranges = append(ranges, policy.Range{Prefix: prefix})
		}
		return ranges
	})}
}

func spansInside(lists policy.Lists, members []netip.Prefix) []netipx.IPRange {
	if len(members) == 0 {
		return nil
	}
	cover := Cover(members...)
	keep, masq := overlapping(lists.Keep, cover), overlapping(lists.Masquerade, cover)
	listed := make(map[netip.Prefix]bool, len(keep)+len(masq))
	for i, prefix := range slices.Concat(keep, masq) {
		listed[prefix] = i < len(keep)
	}
	members = slices.DeleteFunc(members, func(p netip.Prefix) bool { return !isInsideExemption(p, listed) })
	return longestWins(members, slices.Concat(keep, masq))
}

// isInsideExemption reports whether the longest listed range that holds p is shorter than p, and exempt.
func isInsideExemption(p netip.Prefix, exempt map[netip.Prefix]bool) bool {
	for bits := p.Bits(); bits >= 0; bits-- {
		if keep, listed := exempt[netip.PrefixFrom(p.Addr(), bits).Masked()]; listed {
			return keep && bits < p.Bits()
		}
	}
	return false
}

// Cover returns the longest prefix that holds all of some of one family.
func Cover(prefixes ...netip.Prefix) netip.Prefix {
	cover := prefixes[0]
	for _, prefix := range prefixes {
		for cover.Bits() > prefix.Bits() || !cover.Contains(prefix.Addr()) {
			cover = netip.PrefixFrom(cover.Addr(), cover.Bits()-1).Masked()
		}
	}
	return cover
}

func overlapping(ranges []policy.Range, cover netip.Prefix) (found []netip.Prefix) {
	for _, r := range ranges {
		if cover.Overlaps(r.Prefix) {
			found = append(found, r.Prefix)
		}
	}
	return found
}

func prefixesOf(family Family, ranges []policy.Range) []netip.Prefix {
	prefixes := make([]netip.Prefix, 0, len(ranges))
	for _, r := range ranges {
		if FamilyOf(r.Prefix.Addr()) == family {
			prefixes = append(prefixes, r.Prefix)
		}
	}
	return prefixes
}

// SetOf returns the set of those masked prefixes that are of a family, or nil if none is.
func SetOf(family Family, prefixes []netip.Prefix) *Set {
	return scope{family: family}.fixed(longestWins(masked(family, prefixes), nil))
}

// fixed returns the set of some spans, or nil if there are none.
func (in scope) fixed(spans []netipx.IPRange) *Set {
	if len(spans) == 0 {
		return nil
	}
	return &Set{Hash: spansHash(in.network, in.family, spans), Family: in.family, spans: func() []netipx.IPRange { return spans }}
}

func spansHash(network string, family Family, spans []netipx.IPRange) string {
	content := append(make([]byte, 0, 8*len(spans)+1), byte(family))
	for _, span := range spans {
		content, _ = span.From().AppendBinary(content) // it never fails
		content, _ = span.To().AppendBinary(content)
	}
	return contentHash(network, content)
}

// longestWins returns the addresses whose longest match is in members rather than in
// rivals. It walks the prefixes in address order with a stack of those that are
// open. Prefixes nest or are apart, so the top is the longest match.
func longestWins(members, rivals []netip.Prefix) []netipx.IPRange {
	type entry struct {
		prefix netip.Prefix
		member bool
	}
	entries := make([]entry, 0, len(members)+len(rivals))
	for _, p := range members {
		entries = append(entries, entry{p, true})
	}
	for _, p := range rivals {
		entries = append(entries, entry{p, false})
	}
	slices.SortFunc(entries, func(a, b entry) int {
		if order := a.prefix.Addr().Compare(b.prefix.Addr()); order != 0 {
			return order
		}
		return a.prefix.Bits() - b.prefix.Bits()
	})

	spans := make([]netipx.IPRange, 0, len(members))
	var open []entry
	var next netip.Addr // the first undecided address; invalid past the last
	decideUpTo := func(last netip.Addr) {
		if !next.IsValid() || !last.IsValid() || last.Less(next) {
			return
		}
		if n := len(spans); open[len(open)-1].member {
			if n > 0 && spans[n-1].To().Next() == next {
				next, spans = spans[n-1].From(), spans[:n-1]
			}
			spans = append(spans, netipx.IPRangeFrom(next, last))
		}
		next = last.Next()
	}
	closeTop := func() {
		decideUpTo(netipx.PrefixLastIP(open[len(open)-1].prefix))
		open = open[:len(open)-1]
	}
	for _, e := range entries {
		for len(open) > 0 && !open[len(open)-1].prefix.Contains(e.prefix.Addr()) {
			closeTop()
		}
		if len(open) > 0 {
			decideUpTo(e.prefix.Addr().Prev())
		}
		next, open = e.prefix.Addr(), append(open, e)
	}
	for len(open) > 0 {
		closeTop()
	}
	return spans
}
