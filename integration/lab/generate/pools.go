package generate

import (
	"net/netip"

	"pgregory.net/rapid"

	"ip-masq/integration/lab"
	"ip-masq/pkg/policy"
)

// drawPool sometimes gives an entry three more addresses, of which two are written as a prefix.
func drawPool(t *rapid.T, entry *policy.SNAT, text lab.Config) {
	if !entry.To.IsValid() || rapid.Bool().Draw(t, "one address") {
		return
	}
	pair := netip.MustParsePrefix("192.0.2.32/31")
	if entry.To.Is6() {
		pair = netip.MustParsePrefix("2001:db8:1::32/127")
	}
	last := pair.Addr().Next().Next()
	text["to"] = []any{last, pair, entry.To}
	entry.Pool.Addresses = []netip.Addr{entry.To, pair.Addr(), pair.Addr().Next(), last}
	if sometimes(t, "rotates") {
		entry.Pool.Rotates, text["sticky"] = true, false
	}
}

// WithoutPools is for a release that has none.
func (c *Case) WithoutPools() {
	for i := range c.Policy.SNAT {
		c.Policy.SNAT[i].Pool = policy.Pool{}
	}
	for _, text := range c.entries {
		if pool, isPool := text["to"].([]any); isPool {
			text["to"] = pool[len(pool)-1]
			delete(text, "sticky")
		}
	}
}

// Sources lists those that a listener may see: Source, or each of a pool that rotates.
func (t Trip) Sources() (sources []string) {
	if !t.Alone.Pool.Rotates {
		return []string{t.Source}
	}
	for _, addr := range t.Alone.Pool.Addresses {
		sources = append(sources, addr.String())
	}
	return sources
}
