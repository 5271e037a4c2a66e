package paths

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// wanted returns the layout that the node needs, or nil for none. With both a
// layout and an error, the layout is the best that the node can do.
func (k *Keeper) wanted() (*egress.Layout, error) {
	all, _, err := k.Records.All()
	if err == nil {
		err = k.Liveness.AtHome(all)
	}
	if err != nil {
		return nil, err
	}
	live := k.Liveness.Live(all)
	sources, err := k.sources(all, live)
	if err != nil || len(sources) == 0 {
		return nil, err
	}
	if !k.hasNFTables() {
		if i := slices.IndexFunc(sources, func(s egress.Source) bool { return s.Current }); i >= 0 {
			return nil, fmt.Errorf("this node cannot be the gateway that network %s makes it: that needs nftables", sources[i].Network)
		}
		return nil, nil
	}
	var containers []netip.Prefix
	for _, r := range live {
		for _, own := range r.Addresses {
			containers = append(containers, own.Masked())
		}
	}
	l := egress.Build(k.stack(), sources, containers)
	trouble := k.choosePortAndMask(l, sources)
	for _, source := range sources {
		if rev, err := k.Revisions.Get(source.Revision); err == nil && source.Current && rev.Settings.NamesCluster {
			_, l.RangesID = k.todaysRanges()
			l.NamesCluster = true
		}
	}
	if err := l.Number(k.State.Paths); err != nil {
		return nil, err
	}
	return l, trouble
}

func (k *Keeper) hasNFTables() bool {
	_, err := k.Kernel.Table(backend.RuleSet{Backend: backend.NFTables}).Probe()
	return !errors.Is(err, backend.ErrNoNAT)
}

// sources lists the stored policies that concern paths: live containers' by their
// age, and then the current ones that make this node a gateway.
func (k *Keeper) sources(all, live []*records.Record) (sources []egress.Source, err error) {
	of := func(network string, rev *revisions.Revision) *egress.Source {
		i := slices.IndexFunc(sources, func(s egress.Source) bool { return s.Revision == rev.ID })
		if i < 0 {
			i, sources = len(sources), append(sources, egress.Source{Network: network, Revision: rev.ID, Settings: &rev.Settings.Egress})
		}
		return &sources[i]
	}
	for _, r := range live {
		rev, err := k.Revisions.Of(r)
		if err != nil {
			continue // the loss of a policy is reported by itself
		}
		// Where gateways are defined, even a container that uses none must be kept from their port.
		if p, err := k.Revisions.PolicyOf(r); err == nil && (Uses(&p) || len(rev.Settings.Egress.Gateways) > 0) {
			source := of(r.Network, rev)
			for _, entry := range diverting(&p) {
				if !slices.ContainsFunc(source.Entries, func(known policy.SNAT) bool {
					return known.Gateway == entry.Gateway && known.Interface == entry.Interface
				}) {
					source.Entries = append(source.Entries, entry)
				}
			}
		}
	}
	networks, err := k.Networks(all)
	for _, network := range networks {
		if rev, err := k.Revisions.LastGood(network); err == nil && len(k.Serves(&rev.Settings.Egress)) > 0 {
			of(network, rev).Current = true
		}
	}
	return sources, err
}

// Serves names the gateways of which some settings make this node a part.
func (k *Keeper) Serves(s *egress.Settings) (names []string) {
	for _, g := range s.Gateways {
		if slices.ContainsFunc(g.Nodes, func(n egress.Node) bool { return slices.Contains(k.stack().Addresses(), n.Address) }) {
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
	if old := k.State.Paths; err != nil && len(old.Slots()) > 0 {
		l.Port, l.Mask = old.Port, old.Mask
	} else if err != nil {
		l.Tunnels, l.Groups, l.Uplinks = nil, nil, nil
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
