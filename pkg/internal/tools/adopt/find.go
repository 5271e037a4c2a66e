package adopt

import (
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/store/records"
)

// Unadopted is the running containers of a network that have no record.
type Unadopted struct {
	Containers []Container
	// Nameless holds an address of each one that the kernel shows, but neither
	// libcni's cache nor a lease. With no ID, it cannot be adopted.
	Nameless []netip.Addr
}

// Unadopted changes nothing.
func (n Network) Unadopted() (Unadopted, error) {
	// First, so that whoever it shows has had its lease by the time that those are read.
	census, network := links.Kernel{}.Census(), n.List.Network()
	cached, err := n.readCache()
	if err != nil {
		return Unadopted{}, err
	}
	leased, err := leaseHolders(network)
	if err != nil {
		return Unadopted{}, err
	}
	known, err := n.Node.Inventory()
	if err != nil {
		return Unadopted{}, err
	}

	holderID := map[netip.Addr]string{}
	for _, c := range cached {
		if c.Network != network.Name && len(c.hostLinks()) > 0 && !c.lostLink() {
			for _, addr := range c.addresses() {
				holderID[addr] = c.ContainerID
			}
		}
	}
	for _, r := range known.Live {
		for _, addr := range r.Owned() {
			holderID[addr] = r.ContainerID
		}
	}
	// A lease that is left over may name an address that another container has now.
	leased = slices.DeleteFunc(leased, func(c Container) bool {
		return slices.ContainsFunc(c.addresses(), func(addr netip.Addr) bool { return holderID[addr] != "" && holderID[addr] != c.ContainerID })
	})
	running := stillRunning(census, slices.DeleteFunc(append(cached, leased...), func(c Container) bool {
		// Under a meta-plugin, the record may have the other network's name.
		isRecorded := func(r *records.Record) bool { return r.ContainerID == c.ContainerID && r.IfName == c.IfName }
		return c.Network != network.Name || slices.ContainsFunc(known.Live, isRecorded)
	}))
	named := slices.Collect(maps.Keys(holderID))
	for _, c := range running {
		named = append(named, c.addresses()...)
	}
	return Unadopted{running, stillHeld(nameless(census, network, named))}, nil
}

func (n Network) readCache() ([]Container, error) {
	cached, err := ReadCache(n.Results)
	for i := range cached {
		if c := &cached[i]; n.Wrapper != "" && c.Network == n.Wrapper {
			// Multus passes on the result, but not a pod's annotations.
			c.Network, c.capabilityArgs = n.List.Name(), nil
		}
	}
	return cached, err
}

// nameless returns an address of each namespace that is joined as the network's
// containers are, and that holds none of the named addresses.
func nameless(census links.Census, network conflist.Network, named []netip.Addr) (addrs []netip.Addr) {
	bridge, hasBridge := census.Bridges[network.Bridge]
	if !network.Veths || !hasBridge && (network.Bridge != "" || len(network.Subnets) == 0) {
		return nil
	}
	joined := map[links.Namespace]bool{}
	for _, veth := range census.Veths {
		joined[veth.Far] = joined[veth.Far] || veth.Bridge == bridge
	}
	isInSubnets := func(addr netip.Addr) bool {
		return len(network.Subnets) == 0 || slices.ContainsFunc(network.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
	}
	for _, addr := range slices.DeleteFunc(named, func(addr netip.Addr) bool { return !isInSubnets(addr) }) {
		for _, namespace := range census.Holders[addr] {
			delete(joined, namespace)
		}
	}
	for _, addr := range slices.SortedFunc(maps.Keys(census.Holders), netip.Addr.Compare) {
		for _, namespace := range census.Holders[addr] {
			if joined[namespace] && isInSubnets(addr) {
				addrs = append(addrs, addr)
				delete(joined, namespace)
			}
		}
	}
	return addrs
}

// stillHeld drops the containers that have stopped since the first census,
// and whose lease and record went before they were read.
func stillHeld(addrs []netip.Addr) []netip.Addr {
	if len(addrs) == 0 {
		return nil
	}
	census := links.Kernel{}.Census()
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return len(census.Holders[addr]) == 0 })
}
