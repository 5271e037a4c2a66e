package sweep

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/store/records"
)

// Learn returns the state of each network that has a record, with what the conflists and records
// add to it. A sweep counts on it in the state, where it outlasts the network's last record.
func Learn(node *inventory.Inventory, adding Adding) []records.Network {
	all, _, err := node.All()
	if err != nil && adding.Key == "" {
		return nil // Run tells of it
	}
	var learnt []records.Network
	for _, r := range all {
		i := slices.IndexFunc(learnt, func(n records.Network) bool { return n.Name == r.Network })
		if i < 0 {
			i = len(learnt)
			learnt = append(learnt, withConflists(node, r.Network))
		}
		n := &learnt[i]
		n.Veths = n.Veths || r.HostLink != links.Link{}
		n.Subnets = withSubnets(n.Subnets, r.Addresses)
		if r.Key() == adding.Key {
			learnLeaseStore(n, r, adding.Leases)
		}
	}
	return learnt
}

func withConflists(node *inventory.Inventory, name string) records.Network {
	n := records.Network{Name: name}
	for _, known := range node.State.Networks {
		if known.Name == name {
			n = *known
		}
	}
	for _, c := range node.Conflists() {
		if c.Name == name {
			n.Veths = n.Veths || c.Veths
			n.Subnets = withSubnets(n.Subnets, c.Subnets)
		}
	}
	return n
}

func withSubnets(known, more []netip.Prefix) []netip.Prefix {
	for _, subnet := range more {
		if !subnet.IsSingleIP() {
			known = appendNew(known, subnet.Masked())
		}
	}
	return known
}

// learnLeaseStore goes by the lease of the container being added, whose store is certain to be the network's.
func learnLeaseStore(n *records.Network, adding *records.Record, hint hostlocal.Store) {
	stores := append([]hostlocal.Store{hint, hostlocal.Store(n.LeaseDir)}, hostlocal.UsualStores(n.Name)...)
	if store := hostlocal.Leasing(stores, adding.ContainerID, adding.Addrs()); store != "" {
		n.LeaseDir = string(store)
	}
}
