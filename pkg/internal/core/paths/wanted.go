package paths

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/records"
)

// Wanted returns the layout that the node needs, or nil for none. With both a
// layout and an error, the layout is the best that the node can do.
func (k *Keeper) Wanted() (*egress.Layout, error) {
	all, _, err := k.Node.All()
	if err != nil {
		return nil, err
	}
	roles, err := k.roles()
	if err != nil {
		return nil, err
	}
	return k.layoutFor(k.Node.Liveness.Live(all), all, roles)
}

func (k *Keeper) layoutFor(live, all []*records.Record, roles []desired.Role) (*egress.Layout, error) {
	want := desired.State{Members: k.Node.Members(live...), Sets: &k.sets}
	sources, old := want.Egress(roles), k.Node.State.Paths
	if len(sources) == 0 && !k.mayStrand(&egress.Layout{}, all) {
		return nil, nil
	}
	if !k.hasNFTables() {
		if i := slices.IndexFunc(sources, func(s egress.Source) bool { return s.Current }); i >= 0 {
			return nil, fmt.Errorf("the policy of network %s makes this node a gateway, but that needs nftables, which is not in use here", sources[i].Network)
		}
		return nil, nil
	}
	cluster := filling{Keeper: k}
	for i, source := range sources {
		sources[i].Settings = cluster.fill(source.Settings)
	}
	l := egress.Build(k.stack(), sources, want.Subnets(), old)
	cluster.note(l, sources)
	if k.mayStrand(l, all) {
		desired.KeepWaysOut(l, old)
		l.Port, l.Mask, l.Network = old.Port, old.Mask, old.Network
	}
	var trouble error
	if len(sources) > 0 {
		trouble = k.choosePortAndMask(l, sources)
	}
	for _, source := range sources {
		if rev, err := k.Node.Revisions.Get(source.Revision); err == nil && source.Current && rev.Settings.NamesCluster {
			_, l.RangesID = k.todaysRanges()
			l.NamesCluster = true
		}
	}
	if err := l.Number(old); err != nil {
		return nil, err
	}
	if len(l.Slots()) > 0 {
		l.SetKillSwitches(want.Steerings(), old)
		l.Away, l.Inherits = k.absences(l), k.inherits(live)
	}
	return l, cmp.Or(trouble, cluster.trouble)
}

// inherits reports whether connections may still go by the marks of release 0.2.0. A review looks whether any does.
func (k *Keeper) inherits(live []*records.Record) bool {
	old := k.Node.State.Paths
	if !old.GoesByMarks() {
		return false
	}
	if !k.Reviews || !old.Labels || slices.ContainsFunc(live, func(r *records.Record) bool { return !r.IsCurrent() }) {
		return true
	}
	found := false
	err := conntrack.Each(func(f conntrack.Flow) {
		found = found || !f.Closed && LabelOf(old, f) != egress.LabelOf(f.Labels)
	})
	return found || err != nil
}

func (k *Keeper) hasNFTables() bool {
	_, err := k.Kernel.Table(backend.RuleSet{Backend: backend.NFTables}).Probe()
	return !errors.Is(err, backend.ErrNoNAT)
}

// mayStrand reports whether next lacks a way out that the node has, while there
// are rules whose record is damaged or lost, and which may lead there.
func (k *Keeper) mayStrand(next *egress.Layout, all []*records.Record) bool {
	old := k.Node.State.Paths
	if old == nil {
		return false
	}
	losesGroup := slices.ContainsFunc(old.Groups, func(g egress.Group) bool {
		return !slices.ContainsFunc(next.Groups, func(kept egress.Group) bool { return kept.ID == g.ID })
	})
	losesUplink := slices.ContainsFunc(old.Uplinks, func(u egress.Uplink) bool {
		return !slices.Contains(next.Uplinks, egress.Uplink{Interface: u.Interface})
	})
	if !losesGroup && !losesUplink {
		return false
	}
	view, err := k.Kernel.Table(backend.RuleSet{Backend: backend.NFTables}).Read()
	if err != nil {
		return true
	}
	recorded := map[names.Key]bool{}
	for _, r := range all {
		recorded[r.Key()] = true
	}
	return slices.ContainsFunc(view.Installed(), func(i backend.Installed) bool { return !recorded[i.Key] })
}

// roles lists the current policies that make this node a gateway.
func (k *Keeper) roles() (roles []desired.Role, err error) {
	networks, err := k.Node.Networks()
	for _, network := range networks {
		if rev, err := k.Node.Revisions.LastGood(network); err == nil && len(k.Serves(&rev.Settings.Egress)) > 0 {
			roles = append(roles, desired.Role{Network: network, Revision: rev})
		}
	}
	return roles, err
}

// Serves names the gateways of which some settings make this node a part.
func (k *Keeper) Serves(s *egress.Settings) (names []string) {
	for _, g := range k.Node.Revisions.Cluster().WithNodes(s, k.Node.State.Paths).Gateways {
		if g.MemberAmong(k.stack().Addresses()).IsValid() {
			names = append(names, g.Name)
		}
	}
	return names
}

// choosePortAndMask goes by the oldest container that has a path, since only a sync
// may change that one's. New values that cannot be had leave the old in force.
func (k *Keeper) choosePortAndMask(l *egress.Layout, sources []egress.Source) error {
	first := sources[0]
	for _, fits := range []func(egress.Source) bool{
		func(s egress.Source) bool { return s.Current },
		func(s egress.Source) bool { return len(s.Entries) > 0 },
	} {
		if i := slices.IndexFunc(sources, fits); i >= 0 {
			first = sources[i]
		}
	}
	l.Port, l.Mask, l.Network = first.Settings.Port, first.Settings.Mask, first.Network
	if len(l.Groups)+len(l.Tunnels)+len(l.Uplinks) == 0 {
		return nil
	}
	err := k.vet(need{mask: l.Mask, port: l.Port, tunnels: len(l.Tunnels) > 0})
	if old := k.Node.State.Paths; err != nil && len(old.Slots()) > 0 {
		l.Port, l.Mask = old.Port, old.Mask
	} else if err != nil {
		l.Tunnels, l.Groups, l.Uplinks, l.SecondLinks = nil, nil, nil, nil
		return err
	}
	if k.vet(need{mask: l.Mask, port: l.Port, tunnels: len(l.Tunnels) > 0}) != nil {
		l.Tunnels = nil // the groups stay, and refuse their flows
	}
	for _, s := range sources {
		if s.Network != first.Network && (s.Current || len(s.Entries) > 0) {
			err = cmp.Or(err, disagreement(l, s.Settings, s.Network))
		}
	}
	return err
}
