package policy

import (
	"slices"
	"strings"
)

// Hosts is an snat entry's host names: sorted, in lower case and with no final dot.
// One that starts with "*." stands for all that have one or more labels in that place.
type Hosts []string

// Match returns the narrowest item that stands for a name, which must be in the same form, or "".
func (h Hosts) Match(name string) string {
	for item, rest, more := name, name, true; more; item = "*." + rest {
		if i, found := slices.BinarySearch(h, item); found {
			return h[i]
		}
		_, rest, more = strings.Cut(rest, ".")
	}
	return ""
}

// Among returns the last of some names that the list stands for, or "".
func (h Hosts) Among(names []string) string {
	for _, name := range slices.Backward(names) {
		if h.Match(name) != "" {
			return name
		}
	}
	return ""
}

// JoinHosts returns the hosts of all the entries as one list.
func JoinHosts(entries []SNAT) (all Hosts) {
	for _, entry := range entries {
		all = append(all, entry.Hosts...)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// Everywhere reports whether the entry names no destination, and so matches all.
func (s SNAT) Everywhere() bool { return len(s.Destinations)+len(s.Hosts) == 0 }

// HasHosts reports whether any snat entry goes by name.
func (p *Policy) HasHosts() bool {
	return slices.ContainsFunc(p.SNAT, func(entry SNAT) bool { return len(entry.Hosts) > 0 })
}

// hostFor returns the name by which an entry has the flow's destination, or "".
func (p *Policy) hostFor(entry SNAT, f Flow) string {
	switch {
	case len(entry.Hosts) == 0:
		return ""
	case entry.Hosts.Match(f.Host) != "":
		return f.Host
	case p.NamesOf == nil:
		return ""
	}
	return entry.Hosts.Among(p.NamesOf(f.Destination))
}
