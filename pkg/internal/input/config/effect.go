package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/policy"
)

// maxCompared bounds the search for shadowed workloads, whose cost is a square.
const maxCompared = 2000

// Ineffective warns of settings that can decide no connection. subnets are
// those that every container of the network is in, if any are known. It is too
// slow for an ADD.
func (s *Settings) Ineffective(subnets []netip.Prefix) []Warning {
	var r reader
	checkRange := func(at policy.Origin, key string, prefix netip.Prefix) {
		i := slices.IndexFunc(subnets, func(subnet netip.Prefix) bool {
			return subnet.Bits() <= prefix.Bits() && subnet.Contains(prefix.Addr())
		})
		switch {
		case isStandIn(prefix):
		case i >= 0:
			r.warn(at, fmt.Sprintf("%s in %s has no effect: the container's own subnet, %s, always sees its address", prefix, key, subnets[i]))
		case prefix.Addr().Is6() && !s.Base.EnableIPv6:
			r.warn(at, fmt.Sprintf("%s in %s has no effect: enableIPv6 is false", prefix, key))
		}
	}
	checkLayer := func(lists policy.Lists, entries []policy.SNAT) {
		for _, item := range lists.Keep {
			checkRange(item.Origin, keyKeep, item.Prefix)
		}
		for _, item := range lists.Masquerade {
			checkRange(item.Origin, keyMasquerade, item.Prefix)
		}
		for _, entry := range entries {
			if entry.Gateway != "" && !s.Base.EnableIPv6 {
				r.warn(entry.Origin, "enableIPv6 is false, so IPv6 connections do not take the gateway "+quote(entry.Gateway))
			}
			for _, prefix := range entry.Destinations {
				checkRange(entry.Origin, "snat", prefix)
			}
		}
	}
	checkLayer(s.Base.Network, s.Base.SNAT)
	for i, w := range s.Workloads {
		checkLayer(w.Lists, w.SNAT)
		if i >= maxCompared {
			continue
		}
		if first := slices.IndexFunc(s.Workloads[:i], w.isShadowedBy); first >= 0 {
			r.warn(w.Origin, "this workload has no effect: the one at "+Place(s.Workloads[first].Origin)+" matches all its containers first")
		}
	}
	unreached := s.unreachableEntries()
	for _, entry := range unreached[:min(len(unreached), maxWarnings+1)] {
		r.warn(entry.Origin, "this snat entry can never apply"+s.inFamilyOf(entry)+": an exemption or an earlier entry has all its connections, or masquerade is false. "+
			"A destination wins over an exemption only from strictly inside it; masqueradeCIDRs always does")
	}
	return r.source.Warnings
}

// inFamilyOf tells apart the halves of an entry whose to has both families.
func (s *Settings) inFamilyOf(entry policy.SNAT) string {
	for other := range s.SNATEntries() {
		switch {
		case other.Origin != entry.Origin:
		case entry.To.Is4() && other.To.Is6():
			return " in IPv4"
		case entry.To.Is6() && other.To.Is4():
			return " in IPv6"
		}
	}
	return ""
}

func (w Workload) isShadowedBy(earlier Workload) bool {
	return allIncluded(earlier.Match, w.Match, Condition.includes) && allIncluded(earlier.Selectors, w.Selectors, Selector.includes)
}

// allIncluded reports whether each of wide follows from one of narrow.
func allIncluded[T any](wide, narrow []T, includes func(wide, narrow T) bool) bool {
	return !slices.ContainsFunc(wide, func(one T) bool {
		return !slices.ContainsFunc(narrow, func(other T) bool { return includes(one, other) })
	})
}

// includes reports whether s surely holds wherever narrow does. An empty one asks only for a pod.
func (s Selector) includes(narrow Selector) bool {
	return (s.Of == narrow.Of || len(s.Requirements) == 0) && s.Requirements.Includes(narrow.Requirements)
}

// includes reports whether c surely holds wherever narrow does.
func (c Condition) includes(narrow Condition) bool {
	return c.Key == narrow.Key && allIncluded(narrow.Globs, c.Globs, func(narrow, wide string) bool { return globIncludes(wide, narrow) })
}

func globIncludes(wide, narrow string) bool {
	const special = `*?[\`
	switch {
	case wide == narrow:
		return true
	case !strings.ContainsAny(wide, special):
		return false
	case !strings.ContainsAny(narrow, special):
		matched, _ := matchGlob(wide, narrow) // the glob was checked when it was read
		return matched
	}
	start, isOpen := strings.CutSuffix(wide, "*")
	return isOpen && !strings.ContainsAny(start, special) && strings.HasPrefix(narrow, start)
}
