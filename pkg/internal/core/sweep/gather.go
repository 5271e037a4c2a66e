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

// gathering is what one sweep has read.
type gathering struct {
	node       Node
	others     backend.Others
	conflists  []conflist.Network
	records    []*records.Record
	unreadable []records.Unreadable
	ours       map[names.Key]*attachment
	orphans    []backend.Claim
	// leftovers lists the rule sets that hold objects of ours but no attachment.
	leftovers []backend.RuleSet
	evidence  Evidence
	networks  map[string]settings

	// unread names our own rule sets that could not be read, and warnings others'.
	unread   error
	warnings []error
	// incomplete says why the ADD's host ports may still lack a rule.
	incomplete error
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
func gather(node Node, request Request) (*gathering, error) {
	all, unreadable, err := node.All()
	if err != nil && request.Adding.Key == "" {
		return nil, err
	}
	g := &gathering{
		node: node, others: node.Kernel.Others(), conflists: node.Conflists(), records: all, unreadable: unreadable,
		ours: map[names.Key]*attachment{}, networks: map[string]settings{},
		evidence: Evidence{Request: request, Answers: map[netip.Addr]bool{}},
	}
	g.readOurs()
	if adding := g.ours[request.Adding.Key]; adding != nil && adding.record != nil {
		g.learnLeaseStore(adding.record)
		g.incomplete = completePorts(node.Kernel, adding.record, request)
	}
	if !request.OnlyOurs {
		traces, unread := g.others.Read()
		g.evidence.Claims, g.orphans, g.warnings = append(g.evidence.Claims, traces.Claims...), traces.Orphans, unread
	}
	g.look()
	directory := g.evidence.directory()
	// Without the file, the records and leases still name most owners.
	mapping, _ := node.Records.Mapping()
	for _, owner := range mapping {
		directory.Add(owner, netip.Addr{})
	}
	directory.Name(g.evidence.Claims)
	directory.Name(g.orphans)
	return g, nil
}

// learnLeaseStore goes by the lease of the container being added, whose store is certain to be the network's.
func (g *gathering) learnLeaseStore(r *records.Record) {
	network := g.node.State.Network(r.Network)
	stores := append([]hostlocal.Store{g.evidence.Adding.Leases, hostlocal.Store(network.LeaseDir)}, hostlocal.UsualStores(r.Network)...)
	if store := hostlocal.Leasing(stores, r.ContainerID, r.Addrs()); store != "" {
		network.LeaseDir = string(store)
	}
}

func (g *gathering) readOurs() {
	at := func(key names.Key) *attachment {
		if g.ours[key] == nil {
			g.ours[key] = &attachment{}
		}
		return g.ours[key]
	}
	for _, r := range g.records {
		*at(r.Key()) = attachment{names: r.Attachment, addrs: r.Addrs(), record: r, hasRecord: true, untouchable: g.node.Liveness.Elsewhere(r)}
	}
	for _, u := range g.unreadable {
		if at(u.Key).hasRecord = true; !errors.Is(u.Err, records.ErrCorrupt) {
			at(u.Key).untouchable = u.Err
		}
	}
	found, err := ruleset.Find(g.node.Kernel, g.node.State, g.records)
	g.unread = err
	for _, f := range found {
		if f.HasOrphans {
			g.leftovers = append(g.leftovers, f.RuleSet)
		}
		for _, installed := range f.Installed {
			o := at(installed.Key)
			o.sets = append(o.sets, f.RuleSet)
			if o.record == nil {
				o.names, o.addrs = installed.Names, append(o.addrs, installed.Addresses...)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(g.ours)) {
		o := g.ours[key]
		for i := range max(1, len(o.addrs)) {
			claim := backend.Claim{Plugin: backend.Ours, Object: string(key), Owner: o.names}
			if i < len(o.addrs) {
				claim.Addr = o.addrs[i]
			}
			g.evidence.Claims = append(g.evidence.Claims, claim)
		}
	}
}

// look takes the census, and reads what else can change while we work.
func (g *gathering) look() {
	e := &g.evidence
	e.Census, e.Direct = g.node.Liveness.TakeCensus(), map[netip.Addr]int{}
	e.Networks = g.describeNetworks()
	e.Containers = e.describeContainers(g.records, g.node.Liveness)
}

func (e Evidence) describeContainers(all []*records.Record, live *records.Liveness) (containers []Container) {
	for _, r := range append(slices.Clip(all), e.Adding.Replaced) {
		if r == nil || live.Elsewhere(r) != nil || r == e.Adding.Replaced && live.IsLive(r) {
			continue
		}
		c := Container{Attachment: r.Attachment, Addresses: r.Addresses, Death: live.Death(r), Deleted: r.Dead}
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

func (g *gathering) findRoutes(claims []backend.Claim) {
	e := &g.evidence
	if !slices.ContainsFunc(slices.Collect(maps.Values(e.Census.Veths)), func(v links.Veth) bool { return v.Empty }) {
		return
	}
	for _, c := range claims {
		if _, known := e.Direct[c.Addr]; !known && c.Addr.IsValid() && len(e.Census.Holders[c.Addr]) == 0 {
			e.Direct[c.Addr] = g.node.Stack.Direct(c.Addr)
		}
	}
}

// describeNetworks joins the conflists with what records and rules have shown
// during this boot, and reads the certain stores.
func (g *gathering) describeNetworks() []Network {
	state, census := g.node.State, g.evidence.Census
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
		for _, subnet := range subnets {
			if !subnet.IsSingleIP() {
				n.Subnets = appendNew(n.Subnets, subnet.Masked())
			}
		}
		if _, read := n.Stores[store]; store == "" || read {
			return
		}
		if leases, err := store.Leases(); leases != nil {
			n.Stores[store] = leases
		} else if err != nil && !slices.ContainsFunc(g.warnings, func(e error) bool { return e.Error() == err.Error() }) {
			g.warnings = append(g.warnings, err)
		}
	}
	for _, c := range g.conflists {
		learn(c.Name, c.Veths, c.Subnets, census.Bridges[c.Bridge], c.Store)
	}
	for _, known := range state.Networks {
		learn(known.Name, known.Veths, known.Subnets, 0, hostlocal.Store(known.LeaseDir))
	}
	for _, r := range g.records {
		learn(r.Network, r.HostLink != links.Link{}, r.Addresses, census.Veths[int(r.HostLink.Index)].Bridge, "")
		known := state.Network(r.Network)
		known.Veths, known.Subnets = all[r.Network].Veths, all[r.Network].Subnets
	}
	for _, c := range slices.Concat(g.evidence.Claims, g.orphans, []backend.Claim{{Owner: names.Attachment{Network: g.evidence.Network}}}) {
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

func (g *gathering) settings(network string) settings {
	s, known := g.networks[network]
	if !known {
		if rev, err := g.node.Revisions.LastGood(network); err == nil {
			s = settings{UsesUs: true, OnlyOurs: !rev.Settings.Sweep}
		}
		if network == g.evidence.Network && network != "" {
			s.OnlyOurs = g.evidence.OnlyOurs
		}
		s.UsesUs = s.UsesUs || slices.ContainsFunc(g.records, func(r *records.Record) bool { return r.Network == network })
		g.networks[network] = s
	}
	return s
}

// probe asks each address as often as a verdict wants, or until it answers.
func (g *gathering) probe(wanted map[netip.Addr]int) {
	for round := 1; len(wanted) > 0; round++ {
		answering := g.node.Stack.Answering(slices.Collect(maps.Keys(wanted)))
		for addr, probes := range wanted {
			if g.evidence.Answers[addr] = answering[addr]; answering[addr] || round >= probes {
				delete(wanted, addr)
			}
		}
	}
}
