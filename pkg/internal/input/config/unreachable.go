package config

import (
	"iter"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

// entrySearch looks for a connection that an snat entry gets, by asking the
// decision about each address and port at which its answer can change.
type entrySearch struct {
	// budget counts down the ranges that may still be compared. Once it is spent, every entry counts as reached.
	budget int
}

// unreachableEntries returns the snat entries that no connection can get to.
func (s *Settings) unreachableEntries() (unreached []policy.SNAT) {
	search, base := entrySearch{budget: 20_000_000}, s.Base
	// Other warnings tell of these.
	base.Interfaces, base.EnableIPv6 = nil, true
	base.Request.Masquerade = Request{Masquerade: s.AllowRequests.Masquerade}.lists().Masquerade
	policies := []policy.Policy{base}
	for _, w := range s.Workloads[:min(len(s.Workloads), maxCompared)] {
		p := base
		p.Workload, p.SNAT = w.Lists, join(w.SNAT, base.SNAT)
		p.Request.Masquerade = join(p.Request.Masquerade, Request{Masquerade: w.AllowRequests.Masquerade}.lists().Masquerade)
		policies = append(policies, p)
		for i, entry := range w.SNAT {
			if !search.reaches(p, i) {
				unreached = append(unreached, entry)
			}
		}
	}
	for i, entry := range base.SNAT {
		reaches := func(p policy.Policy) bool { return search.reaches(p, len(p.SNAT)-len(base.SNAT)+i) }
		if len(s.Workloads) <= maxCompared && !slices.ContainsFunc(policies, reaches) {
			unreached = append(unreached, entry)
		}
	}
	return unreached
}

func (e *entrySearch) reaches(p policy.Policy, index int) bool {
	entry := p.SNAT[index]
	lists := slices.Concat(p.Request.Masquerade, p.Workload.Keep, p.Workload.Masquerade, p.Network.Keep, p.Network.Masquerade)
	namesCluster := func(r policy.Range) bool { return isStandIn(r.Prefix) }
	if e.budget -= len(lists) + len(p.SNAT); e.budget < 0 || slices.ContainsFunc(entry.Destinations, isStandIn) ||
		slices.ContainsFunc(slices.Concat(p.Request.Masquerade, p.Workload.Masquerade, p.Network.Masquerade), namesCluster) {
		return true
	}
	// Its place may be another's too, as in a conflist.
	marker := policy.Origin{Line: -1}
	p.SNAT = slices.Clone(p.SNAT[:index+1])
	p.SNAT[index].Origin = marker
	if len(entry.Hosts) > 0 {
		// Any global address may be learnt, and for a name that no earlier entry lists.
		names := policy.Hosts{"?"}
		p.SNAT[index].Hosts = names
		p.NamesOf = func(addr netip.Addr) []string {
			if !addr.IsGlobalUnicast() {
				return nil
			}
			return names
		}
	}
	for flow := range edgeFlows(p.SNAT, lists) {
		own := netip.MustParsePrefix("192.0.0.8/32") // RFC 7600's dummy address
		if flow.Destination.Is6() {
			own = netip.MustParsePrefix("100::1/128")
		}
		flow.Source = own.Addr()
		if e.budget -= len(lists) + len(p.SNAT) + len(entry.Destinations); e.budget < 0 || p.Decide(policy.Container{Addresses: []netip.Prefix{own}}, flow).Origin == marker {
			return true
		}
	}
	return false
}

// edgeFlows yields flows with the last entry's protocol and ports, one for each way in which a policy may treat them.
func edgeFlows(entries []policy.SNAT, lists []policy.Range) iter.Seq[policy.Flow] {
	entry := entries[len(entries)-1]
	addrs := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	addEdges := func(p netip.Prefix) { addrs = append(addrs, p.Addr(), netipx.PrefixLastIP(p).Next()) }
	ports := []uint16{0}
	for _, other := range slices.Backward(entries) {
		for _, prefix := range other.Destinations {
			addEdges(prefix)
		}
		for _, r := range other.Ports {
			ports = append(ports, r.First, r.Last+1)
		}
	}
	for _, r := range lists {
		addEdges(r.Prefix)
	}
	for _, prefix := range slices.Concat(new(policy.Policy).BuiltIn(policy.Container{}), policy.GroupDestinations()) {
		addEdges(prefix)
	}
	ports = slices.DeleteFunc(ports, func(port uint16) bool {
		holds := func(r policy.PortRange) bool { return r.First <= port && port <= r.Last }
		return !slices.ContainsFunc(entry.Ports, holds) && (len(entry.Ports) > 0 || port != 0)
	})
	return func(yield func(policy.Flow) bool) {
		for _, addr := range addrs {
			for _, port := range ports {
				if addr.IsValid() && !yield(policy.Flow{Destination: addr, Protocol: entry.Protocol, Port: port}) {
					return
				}
			}
		}
	}
}
