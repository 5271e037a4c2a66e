package netfilter

import (
	"slices"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
)

// Saved rules may be restored between our look at a stamp and our commit, whose new
// stamp would then hide the loss. So each change looks for the old stamp's witness again.

// lacksWitness is false for iptables-legacy, whose restore looks and commits in one step.
func (t table) lacksWitness(s backend.Stamp) bool {
	switch {
	case t.set.Backend == backend.NFTables:
		return nftables.Table{Conn: &t.kernel.conn}.LacksWitness(s)
	case t.set.Backend == backend.IPTablesNFT && len(s.Chains) > 0:
		has, err := iptables.InNFTables(t.set.Family, "nat").HasChain(&t.kernel.conn, s.Chains[0])
		return !has && err == nil
	}
	return false
}

// keepsWitness reports whether a stamp's witness is in a view, and a change leaves it there.
func keepsWitness(v backend.View, c backend.Change, s backend.Stamp) bool {
	installed := v.Installed()
	i := slices.IndexFunc(installed, func(i backend.Installed) bool { return slices.Contains(i.Addresses, s.Last) })
	if i < 0 || !v.Intact(s) {
		return false
	}
	for _, e := range c.Put {
		if slices.ContainsFunc(e.Addresses, func(a backend.Address) bool { return a.Addr == s.Last }) {
			return e.Key == installed[i].Key
		}
	}
	return !c.Keys()[installed[i].Key]
}
