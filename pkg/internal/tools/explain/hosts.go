package explain

import (
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/policy"
)

// Unlisted is the error for a name that no entry's hosts stands for.
type Unlisted string

func (name Unlisted) Error() string {
	return fmt.Sprintf("hosts does not list %s for this container, and other names are not looked up; give an address", string(name))
}

// StandIn returns an address that stands for the world at large, in the family of another.
func StandIn(like netip.Addr) netip.Addr {
	if like.Is6() {
		return netip.MustParseAddr("2001:db8:ff::1")
	}
	return netip.MustParseAddr("203.0.113.254")
}

// AddressOf returns the address that a running container last learnt for a listed name, or
// else that the watcher has for it. IPv4 comes first. With none, it is a StandIn.
func AddressOf(n *inventory.Snapshot, query, name string) (addr netip.Addr, isLearnt bool, err error) {
	attachments, err := n.Find(query)
	if err != nil {
		return addr, false, err
	}
	named, _ := netip.ParseAddr(query)
	var sources []netip.Addr
	var keys []names.Key
	for _, r := range attachments {
		if p, err := n.PolicyOf(r); err == nil && policy.JoinHosts(p.SNAT).Match(name) != "" {
			sources, keys = append(sources, r.Owned()...), append(keys, r.Key())
		}
	}
	if len(sources) == 0 {
		return addr, false, Unlisted(name)
	}
	if slices.Contains(sources, named) {
		sources = []netip.Addr{named}
	}
	slices.SortFunc(sources, netip.Addr.Compare)
	for _, key := range append(keys, learnt.Shared) {
		for _, source := range sources {
			for _, a := range slices.Backward(n.Policies().Learnt.All(key)) {
				if a.Addr.Is4() == source.Is4() && slices.Contains(a.Names, name) {
					return a.Addr, true, nil
				}
			}
		}
	}
	return StandIn(sources[0]), false, nil
}
