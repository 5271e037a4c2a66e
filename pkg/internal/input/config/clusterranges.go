package config

import (
	"encoding/json"
	"net/netip"
	"slices"

	"ip-masq/pkg/policy"
)

const podsName, nodesName = "kubernetes-pods", "kubernetes-nodes"

// A stand-in holds a name's place in a list until a container's policy is made.
// They are IPv4-mapped, which parseRange refuses, so no user's range is taken for one.
var (
	podsStandIn  = netip.MustParsePrefix("::ffff:0.0.0.1/128")
	nodesStandIn = netip.MustParsePrefix("::ffff:0.0.0.2/128")
)

func isStandIn(p netip.Prefix) bool { return p.Addr().Is4In6() }

// showRange returns a range as a policy file would have it.
func showRange(p netip.Prefix) string {
	switch p {
	case podsStandIn:
		return podsName
	case nodesStandIn:
		return nodesName
	}
	return p.String()
}

// RangeList is ranges whose JSON has the cluster's by their names.
type RangeList []netip.Prefix

// MarshalJSON writes a list of strings.
func (l RangeList) MarshalJSON() ([]byte, error) { return json.Marshal(showPrefixes(l)) }

// UnmarshalJSON reads what MarshalJSON wrote.
func (l *RangeList) UnmarshalJSON(data []byte) error {
	var items []string
	err := json.Unmarshal(data, &items)
	for i := 0; i < len(items) && err == nil; i++ {
		*l, err = appendRange(*l, items[i])
	}
	return err
}

// RangesInForce is the RangesID of a container that has the ranges which all on its node share.
const RangesInForce = "in-force"

// ClusterRanges is what kubernetes-pods and kubernetes-nodes stood for at one
// time. With none, they stand for nothing.
type ClusterRanges struct {
	// ID is a digest of Pods and Nodes. Those three are set once the ranges are Loaded.
	ID          string
	Pods, Nodes []netip.Prefix
	// Pinned ranges stay with a container, whatever its RangesID has come to name.
	Pinned bool

	load func() *ClusterRanges
	pods []policy.Range
	// fleets holds what inFleet has made, by the first of the gateways' addresses.
	fleets map[*policy.Range][]policy.Range
}

// LazyRanges returns ranges that call load when they are first needed. It may return nil for none.
func LazyRanges(load func() *ClusterRanges) *ClusterRanges { return &ClusterRanges{load: load} }

// Loaded returns c, with its ranges read.
func (c *ClusterRanges) Loaded() *ClusterRanges {
	if c.load == nil {
		return c
	}
	if read := c.load(); read != nil {
		c.ID, c.Pods, c.Nodes = read.ID, read.Pods, read.Nodes
	}
	c.load = nil
	return c
}

// Pin returns a pinned copy of the ranges as they are now.
func (c *ClusterRanges) Pin() *ClusterRanges {
	pinned := *c.Loaded()
	pinned.Pinned, pinned.fleets = true, nil
	return &pinned
}

// NamedPolicy is Policy for making rules. For a container that has the ranges in force,
// it leaves their names in the lists, and so neither reads them nor changes with them.
func (s *Settings) NamedPolicy(c Container) (policy.Policy, error) {
	ranges := c.Ranges
	if c.RangesID != RangesInForce || ranges == nil {
		return s.Policy(c)
	}
	// Each name stands for itself.
	named := *s
	named.NamesCluster = false
	c.Ranges = &ClusterRanges{Pods: []netip.Prefix{podsStandIn}, Nodes: []netip.Prefix{nodesStandIn}}
	p, err := named.Policy(c)
	if err == nil {
		return p, nil
	}
	// The request may be for a part of what is allowed by name.
	if w := s.Workload(c); w != nil {
		named.AllowRequests = named.AllowRequests.joined(w.AllowRequests)
	}
	named.AllowRequests = ranges.inAllowance(named.AllowRequests)
	return named.Policy(c)
}

// ExpandLists returns a layer's lists with the ranges in place of their names.
func (c *ClusterRanges) ExpandLists(lists policy.Lists) policy.Lists { return c.inLists(lists) }

// Expand returns a list with the ranges in place of their names.
func (c *ClusterRanges) Expand(list []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(c.beside(list)), isStandIn)
}

// podList gives the same slice each time, so that it is flattened once.
func (c *ClusterRanges) podList() []policy.Range {
	if c == nil {
		return nil
	}
	if c.pods == nil {
		c.pods = c.inRanges([]policy.Range{{Prefix: podsStandIn}}, nil)
	}
	return c.pods
}

func divertsEverywhere(entry policy.SNAT) bool {
	return entry.Diverts() && len(entry.Destinations) == 0
}

// sparesNodes reports whether c may have an entry that is not to divert kubernetes-nodes.
func (s *Settings) sparesNodes(c Container) bool {
	inWorkload := func(w Workload) bool { return slices.ContainsFunc(w.SNAT, divertsEverywhere) }
	return slices.ContainsFunc(s.Base.SNAT, divertsEverywhere) || slices.ContainsFunc(s.Workloads, inWorkload) ||
		slices.ContainsFunc(c.Request.snat(), divertsEverywhere)
}

// inFleet returns a policy's Fleet, with kubernetes-nodes if that matters to it.
func (c *ClusterRanges) inFleet(p *policy.Policy) []policy.Range {
	if c == nil || !slices.ContainsFunc(p.SNAT, divertsEverywhere) {
		return p.Fleet
	}
	var first *policy.Range
	if len(p.Fleet) > 0 {
		first = &p.Fleet[0]
	}
	if c.fleets == nil {
		c.fleets = map[*policy.Range][]policy.Range{}
	}
	if c.fleets[first] == nil {
		c.fleets[first] = c.inRanges(append(slices.Clip(p.Fleet), policy.Range{Prefix: nodesStandIn}), nil)
	}
	return c.fleets[first]
}

func (c *ClusterRanges) of(standIn netip.Prefix) []netip.Prefix {
	switch {
	case c == nil:
		return nil
	case standIn == podsStandIn:
		return c.Loaded().Pods
	}
	return c.Loaded().Nodes
}

// WithRanges returns the settings with the cluster's ranges in place of their names.
// The same ranges give the same slices, so that many containers' lists are flattened once.
func (s *Settings) WithRanges(ranges *ClusterRanges) *Settings {
	if !s.NamesCluster {
		return s
	}
	if known := s.expanded[ranges]; known != nil {
		return known
	}
	e := *s
	e.NamesCluster, e.expanded = false, nil
	e.Base.Network, e.Base.SNAT = ranges.inLists(s.Base.Network), ranges.inSNAT(s.Base.SNAT)
	e.AllowRequests, e.Workloads = ranges.inAllowance(s.AllowRequests), slices.Clone(s.Workloads)
	for i := range e.Workloads {
		w := &e.Workloads[i]
		w.Lists, w.SNAT, w.AllowRequests = ranges.inLists(w.Lists), ranges.inSNAT(w.SNAT), ranges.inAllowance(w.AllowRequests)
	}
	// A sync compares two versions. A watcher must not keep all that it has seen.
	const mostVersions = 3
	if s.expanded == nil || len(s.expanded) >= mostVersions {
		s.expanded = map[*ClusterRanges]*Settings{}
	}
	s.expanded[ranges] = &e
	return &e
}

// inLists keeps the lists disjoint, whatever the cluster comes to hold: a range that
// is written out beats the same one from a name, and between two names it is kept.
func (c *ClusterRanges) inLists(lists policy.Lists) policy.Lists {
	keep := c.inRanges(lists.Keep, lists.Masquerade)
	return policy.Lists{Keep: keep, Masquerade: c.inRanges(lists.Masquerade, keep)}
}

func (c *ClusterRanges) inRanges(list, rivals []policy.Range) []policy.Range {
	if !slices.ContainsFunc(list, func(r policy.Range) bool { return isStandIn(r.Prefix) }) {
		return list
	}
	taken := make(map[netip.Prefix]bool, len(rivals))
	for _, r := range rivals {
		taken[r.Prefix] = true
	}
	var expanded []policy.Range
	// A name that is repeated must not multiply the list.
	done := map[netip.Prefix]bool{}
	for _, r := range list {
		if !isStandIn(r.Prefix) {
			expanded = append(expanded, r)
		} else if !done[r.Prefix] {
			done[r.Prefix], expanded = true, slices.Grow(expanded, len(c.of(r.Prefix)))
			for _, prefix := range c.of(r.Prefix) {
				if !taken[prefix] {
					expanded = append(expanded, policy.Range{Prefix: prefix, Origin: r.Origin})
				}
			}
		}
	}
	return expanded
}

// beside returns the list, and after it the ranges of the names in it.
func (c *ClusterRanges) beside(list []netip.Prefix) []netip.Prefix {
	for _, standIn := range []netip.Prefix{podsStandIn, nodesStandIn} {
		if slices.Contains(list, standIn) {
			list = slices.Concat(list, c.of(standIn))
		}
	}
	return list
}

// inAllowance leaves the names in, since a container may ask by name only for what is allowed by name.
func (c *ClusterRanges) inAllowance(a Allowance) Allowance {
	a.Keep, a.Masquerade, a.SNATTo = c.beside(a.Keep), c.beside(a.Masquerade), c.beside(a.SNATTo)
	return a
}

// inSNAT drops an entry that is left with no destination, which would match all.
func (c *ClusterRanges) inSNAT(entries []policy.SNAT) (expanded []policy.SNAT) {
	for _, entry := range entries {
		if slices.ContainsFunc(entry.Destinations, isStandIn) {
			entry.Destinations = slices.DeleteFunc(c.Expand(entry.Destinations), func(p netip.Prefix) bool {
				return entry.To.IsValid() && p.Addr().Is4() != entry.To.Is4()
			})
			if entry.Everywhere() {
				continue
			}
		}
		expanded = append(expanded, entry)
	}
	return expanded
}
