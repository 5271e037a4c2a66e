package plan

import (
	"net/netip"
	"slices"
	"testing"

	"ip-masq/pkg/policy"
)

func TestARotationOfAnySizeTakesEachAddressInTurn(t *testing.T) {
	var addrs []netip.Addr
	for addr := netip.MustParseAddr("192.0.2.64"); len(addrs) < 64; addr = addr.Next() {
		addrs = append(addrs, addr)
		met := map[*Rule]uint32{}
		var next func(*Chain) netip.Addr
		next = func(c *Chain) netip.Addr {
			for i := range c.Rules {
				r := &c.Rules[i]
				if met[r]++; r.Every != 0 && met[r]%r.Every != 1 {
					continue
				}
				if r.Chain != nil {
					return next(r.Chain)
				}
				return r.Source
			}
			return netip.Addr{}
		}
		chain := GatewaySource(IPv4, policy.Pool{Addresses: addrs, Rotates: true}, nil)
		for turn, want := range slices.Repeat(addrs, 3) {
			if got := next(chain); got != want {
				t.Fatalf("of %d addresses, flow %d gets %s, not %s", len(addrs), turn, got, want)
			}
		}
	}
}
