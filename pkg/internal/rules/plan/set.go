package plan

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

// Set holds destinations as sorted spans that neither overlap nor touch,
// which is the only form that a kernel interval set takes.
type Set struct {
	Hash   string
	Family Family
	Spans  []netipx.IPRange
}

// Sets remembers flattened lists, so that a thousand containers on one
// policy sort its ranges once. The zero value is ready for use.
type Sets struct {
	layers  map[layerID]layerSets
	insides map[insideID]*Set
}

// layerID tells lists apart by identity: policies share their slices.
type layerID struct {
	network          string
	family           Family
	keep, masq       *policy.Range
	numKeep, numMasq int
}

// layerSets is one layer with the longest prefix already resolved, provided
// that the sets are tried in the order that keepFirst gives. Either may be nil.
type layerSets struct {
	keep, masq *Set
	keepFirst  bool
}

func idOf(network string, family Family, lists policy.Lists) layerID {
	id := layerID{network: network, family: family, numKeep: len(lists.Keep), numMasq: len(lists.Masquerade)}
	if id.numKeep > 0 {
		id.keep = &lists.Keep[0]
	}
	if id.numMasq > 0 {
		id.masq = &lists.Masquerade[0]
	}
	return id
}

func (s *Sets) layer(network string, family Family, lists policy.Lists) layerSets {
	id := idOf(network, family, lists)
	if known, ok := s.layers[id]; ok {
		return known
	}
	keep, masq := prefixesOf(family, lists.Keep), prefixesOf(family, lists.Masquerade)
	// Only the first set has the other's exceptions cut out. Cutting the
	// shorter list out of the longer makes the fewest pieces.
	l := layerSets{keepFirst: len(keep) > len(masq)}
	if l.keepFirst {
		l.keep, l.masq = newSet(network, family, keep, masq), newSet(network, family, masq, nil)
	} else {
		l.masq, l.keep = newSet(network, family, masq, keep), newSet(network, family, keep, nil)
	}
	if s.layers == nil {
		s.layers = map[layerID]layerSets{}
	}
	s.layers[id] = l
	return l
}

type insideID struct {
	layerID
	destinations *netip.Prefix
}

// inside returns the addresses whose longest match in the lists is an exemption,
// and whose longest among some destinations is longer still. It is nil if there are none.
func (s *Sets) inside(network string, family Family, lists policy.Lists, destinations []netip.Prefix) *Set {
	id := insideID{idOf(network, family, lists), &destinations[0]}
	if known, ok := s.insides[id]; ok {
		return known
	}
	members := masked(family, destinations)
	keep, masq := overlapping(lists.Keep, members), overlapping(lists.Masquerade, members)
	listed := make(map[netip.Prefix]bool, len(keep)+len(masq))
	for i, prefix := range slices.Concat(keep, masq) {
		listed[prefix] = i < len(keep)
	}
	members = slices.DeleteFunc(members, func(p netip.Prefix) bool { return !isInsideExemption(p, listed) })
	if s.insides == nil {
		s.insides = map[insideID]*Set{}
	}
	s.insides[id] = newSet(network, family, members, slices.Concat(keep, masq))
	return s.insides[id]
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

// overlapping returns at least those ranges that overlap one of some prefixes, in one pass.
func overlapping(ranges []policy.Range, prefixes []netip.Prefix) (found []netip.Prefix) {
	if len(prefixes) == 0 {
		return nil
	}
	cover := prefixes[0]
	for _, prefix := range prefixes {
		for cover.Bits() > prefix.Bits() || !cover.Contains(prefix.Addr()) {
			cover = netip.PrefixFrom(cover.Addr(), cover.Bits()-1).Masked()
		}
	}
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
	return newSet("", family, masked(family, prefixes), nil)
}

// newSet returns the addresses whose longest match is in members rather than
// in rivals, or nil if there are none.
func newSet(network string, family Family, members, rivals []netip.Prefix) *Set {
	spans := longestWins(members, rivals)
	if len(spans) == 0 {
		return nil
	}
	content := make([]byte, 0, len(spans)*spans[0].From().BitLen()/4+1)
	content = append(content, byte(family))
	for _, span := range spans {
		content, _ = span.From().AppendBinary(content) // it never fails
		content, _ = span.To().AppendBinary(content)
	}
	return &Set{Hash: contentHash(network, content), Family: family, Spans: spans}
}

// longestWins walks the prefixes in address order with a stack of those that
// are open. Prefixes nest or are apart, so the top is the longest match.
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
