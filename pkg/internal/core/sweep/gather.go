package sweep

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Sweep is what one sweep has read, and its verdicts.
type Sweep struct {
	node       Node
	conflists  []conflist.Network
	records    []*records.Record
	unreadable []records.Unreadable
	ours       map[names.Key]*attachment
	orphans    []backend.Claim
	// leftovers lists the rule sets that hold objects of ours but no attachment.
	leftovers []backend.RuleSet
	evidence  Evidence
	networks  map[string]settings
	judged    []Judged

	// unread names our own rule sets that could not be read, and warnings others'.
	unread   error
	warnings []error
}

// attachment is what the node has of ours under one key.
type attachment struct {
	names     names.Attachment
	addrs     []netip.Addr
	sets      []backend.RuleSet
	record    *records.Record
	hasRecord bool
	// untouchable says why it is not ours to judge.
	untouchable error
}

// gather reads the claims, each table once, and then the evidence.
func gather(node Node, request Request) (*Sweep, error) {
	all, unreadable, err := node.All()
	if err != nil && request.Adding.Key == "" {
		return nil, err
	}
	s := &Sweep{
		node: node, conflists: node.Conflists(), records: all, unreadable: unreadable,
		ours: map[names.Key]*attachment{}, networks: map[string]settings{},
		evidence: Evidence{Request: request, Answers: map[netip.Addr]bool{}},
	}
	s.readOurs()
	if !request.OnlyOurs {
		traces, unread := node.Others.Read()
		s.evidence.Claims, s.orphans, s.warnings = append(s.evidence.Claims, traces.Claims...), traces.Orphans, unread
	}
	s.look()
	directory := s.evidence.directory()
	// Without the file, the records and leases still name most owners.
	mapping, _ := node.Records.Mapping()
	for _, owner := range mapping {
		directory.Add(owner, netip.Addr{})
	}
	directory.Name(s.evidence.Claims)
	directory.Name(s.orphans)
	return s, nil
}

func (s *Sweep) readOurs() {
	at := func(key names.Key) *attachment {
		if s.ours[key] == nil {
			s.ours[key] = &attachment{}
		}
		return s.ours[key]
	}
	for _, r := range s.records {
		*at(r.Key()) = attachment{names: r.Attachment, addrs: r.Addrs(), record: r, hasRecord: true, untouchable: s.node.Liveness.Elsewhere(r)}
	}
	for _, u := range s.unreadable {
		if at(u.Key).hasRecord = true; !errors.Is(u.Err, records.ErrCorrupt) {
			at(u.Key).untouchable = u.Err
		}
	}
	found, err := ruleset.Find(s.node.Kernel, s.node.State, s.records)
	s.unread = err
	for _, f := range found {
		if f.HasOrphans {
			s.leftovers = append(s.leftovers, f.RuleSet)
		}
		for _, installed := range f.Installed {
			o := at(installed.Key)
			o.sets = append(o.sets, f.RuleSet)
			if o.record == nil {
				o.names, o.addrs = installed.Names, append(o.addrs, installed.Addresses...)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(s.ours)) {
		o := s.ours[key]
		for i := range max(1, len(o.addrs)) {
			claim := backend.Claim{Plugin: backend.Ours, Object: string(key), Owner: o.names}
			if i < len(o.addrs) {
				claim.Addr = o.addrs[i]
			}
			s.evidence.Claims = append(s.evidence.Claims, claim)
		}
	}
}

// look takes the census, and reads what else can change while we work.
func (s *Sweep) look() {
	e := &s.evidence
	e.Census, e.Direct = s.node.Liveness.TakeCensus(), map[netip.Addr]int{}
	e.Networks = s.describeNetworks()
	e.Containers = e.describeContainers(s.records, s.node.Liveness)
}

func (e Evidence) describeContainers(all []*records.Record, live *records.Liveness) (containers []Container) {
	for _, r := range append(slices.Clip(all), e.Adding.Replaced) {
		if r == nil || live.Elsewhere(r) != nil || r == e.Adding.Replaced && live.IsLive(r) {
			continue
		}
		c := Container{Attachment: r.Attachment, Addresses: r.Addresses, Death: live.Death(r), Deleted: r.Dead, InFlux: r.IsInFlux()}
		if _, isVeth := e.Census.Veths[int(r.HostLink.Index)]; isVeth || e.Census.Veths == nil {
			c.Veth = int(r.HostLink.Index)
		}
		if r != e.Adding.Replaced && r.Key() == e.Adding.Key {
			c.Adding, c.Death = true, ""
		}
		containers = append(containers, c)
	}
	return containers
}

func (s *Sweep) findRoutes(claims []backend.Claim) {
	e := &s.evidence
	if !slices.ContainsFunc(slices.Collect(maps.Values(e.Census.Veths)), func(v links.Veth) bool { return v.Empty }) {
		return
	}
	for _, c := range claims {
		if _, known := e.Direct[c.Addr]; !known && c.Addr.IsValid() && len(e.Census.Holders[c.Addr]) == 0 {
			e.Direct[c.Addr] = s.node.Stack.Direct(c.Addr)
		}
	}
}

// describeNetworks joins the conflists with what records and rules have shown
// during this boot, and reads the certain stores.
func (s *Sweep) describeNetworks() []Network {
	state, census := s.node.State, s.evidence.Census
	all := map[string]*Network{}
	at := func(name string) *Network {
		if all[name] == nil {
			all[name] = &Network{Name: name, Stores: map[hostlocal.Store]map[netip.Addr]hostlocal.Lease{}}
		}
		return all[name]
	}
	learn := func(name string, veths bool, subnets []netip.Prefix, bridge int, store hostlocal.Store) {
		n := at(name)
		n.Veths, n.Bridges = n.Veths || veths, appendNew(n.Bridges, bridge)
		n.Subnets = withSubnets(n.Subnets, subnets)
		if _, read := n.Stores[store]; store == "" || read {
			return
		}
		if leases, err := store.Leases(); leases != nil {
			n.Stores[store] = leases
		} else if err != nil && !slices.ContainsFunc(s.warnings, func(e error) bool { return e.Error() == err.Error() }) {
			s.warnings = append(s.warnings, err)
		}
	}
	for _, c := range s.conflists {
		learn(c.Name, c.Veths, c.Subnets, census.Bridges[c.Bridge], c.Store)
	}
	for _, known := range state.Networks {
		learn(known.Name, known.Veths, known.Subnets, 0, hostlocal.Store(known.LeaseDir))
	}
	for _, r := range s.records {
		learn(r.Network, r.HostLink != links.Link{}, r.Addresses, census.Veths[int(r.HostLink.Index)].Bridge, "")
	}
	for _, c := range slices.Concat(s.evidence.Claims, s.orphans, []backend.Claim{{Owner: names.Attachment{Network: s.evidence.Network}}}) {
		if c.Owner.Network != "" {
			at(c.Owner.Network).Veths = at(c.Owner.Network).Veths || c.Plugin == backend.Bridge
		}
	}
	var networks []Network
	for _, name := range slices.Sorted(maps.Keys(all)) {
		networks = append(networks, *all[name])
	}
	return networks
}

// settings is what a network's policy says of the sweep.
type settings struct {
	UsesUs, OnlyOurs bool
}

func (s *Sweep) settings(network string) settings {
	of, known := s.networks[network]
	if !known {
		if rev, err := s.node.Revisions.LastGood(network); err == nil {
			of = settings{UsesUs: true, OnlyOurs: !rev.Settings.Sweep}
		}
		if network == s.evidence.Network && network != "" {
			of.OnlyOurs = s.evidence.OnlyOurs
		}
		of.UsesUs = of.UsesUs || slices.ContainsFunc(s.records, func(r *records.Record) bool { return r.Network == network })
		s.networks[network] = of
	}
	return of
}

// probe asks each address as often as a verdict wants, or until it answers.
func (s *Sweep) probe(wanted map[netip.Addr]int) {
	for round := 1; len(wanted) > 0; round++ {
		answering := s.node.Stack.Answering(slices.Collect(maps.Keys(wanted)))
		for addr, probes := range wanted {
			if s.evidence.Answers[addr] = answering[addr]; answering[addr] || round >= probes {
				delete(wanted, addr)
			}
		}
	}
}
