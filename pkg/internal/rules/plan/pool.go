package plan

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/policy"
)

// Pool gives each pair of a client and a server one of its addresses, by their hash.
// Only nftables can, so a container with OneOfPool never has one in its rules.
type Pool struct {
	policy.Pool
	// Hash says which pool it is.
	Hash   string
	Family Family
}

// snatToAny is snatTo for some addresses, be they several, one or none.
func (c *compiler) snatToAny(sources policy.Pool) Rule {
	switch {
	case len(sources.Addresses) == 0:
		return c.snatTo(netip.Addr{})
	case !sources.IsPlural() || c.KeepsOnly:
		return c.snatTo(sources.Addresses[0])
	case c.container.OneOfPool && !sources.Rotates:
		return c.snatTo(sources.OfContainer(c.container))
	}
	var content []byte
	for _, addr := range sources.Addresses {
		content = append(content, addr.AsSlice()...)
	}
	pool := &Pool{sources, contentHash(c.Network, content), c.Family}
	return c.pools.get(poolID{pool.Hash, pool.Rotates}, func() Rule {
		if pool.Rotates {
			return c.rotation(pool.Addresses)
		}
		translate := Rule{Action: SNAT, Pool: pool, Random: c.Random}
		if len(c.policy.ToPorts) == 0 {
			return translate
		}
		return Rule{Action: Jump, Chain: c.chain("snat", append(c.portRules(translate), translate))}
	})
}

type poolID struct {
	hash    string
	rotates bool
}

// rotation gives each address its turn: of n that are left, the first takes every nth flow.
// A flow tries the rules one by one, so most of a large pool is dealt out to equal groups first.
func (c *compiler) rotation(addrs []netip.Addr) Rule {
	const groups = 8
	var rules []Rule
	add := func(rule Rule, left int) {
		if left > 1 {
			rule.Every = uint32(left)
		}
		rules = append(rules, rule)
	}
	for len(addrs) > 0 && (len(addrs) <= groups || len(addrs)%groups != 0) {
		add(c.snatTo(addrs[0]), len(addrs))
		addrs = addrs[1:]
	}
	for first := range min(groups, len(addrs)) {
		var group []netip.Addr
		for i := first; i < len(addrs); i += groups {
			group = append(group, addrs[i])
		}
		add(c.rotation(group), groups-first)
	}
	return Rule{Action: Jump, Chain: c.chain("rotate", rules)}
}

func poolFeatures(entries []policy.SNAT) (used []Feature) {
	if slices.ContainsFunc(entries, func(s policy.SNAT) bool { return s.Pool.IsPlural() && !s.Pool.Rotates }) {
		used = append(used, StickyPool)
	}
	if slices.ContainsFunc(entries, func(s policy.SNAT) bool { return s.Pool.Rotates }) {
		used = append(used, Rotation)
	}
	return used
}
