package policy

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func run(first string, count int) (addrs []netip.Addr) {
	for addr := netip.MustParseAddr(first); len(addrs) < count; addr = addr.Next() {
		addrs = append(addrs, addr)
	}
	return addrs
}

// Far ends rely on these, so no release may change them.
func TestAPoolsChoicesStay(t *testing.T) {
	var got []netip.Addr
	for _, ends := range [][3]string{{"192.0.2.64", "10.244.1.2", "198.51.100.7"}, {"2001:db8::40", "fd00:244:1::2", "2001:db8:5::7"}} {
		pool, client := Pool{Addresses: run(ends[0], 64)}, netip.MustParseAddr(ends[1])
		got = append(got, pool.OfBucket(7), pool.OfContainer(Container{Addresses: []netip.Prefix{netip.PrefixFrom(client, 24)}}))
		if client.Is4() { // the kernel's hash of a longer key goes by the machine's byte order
			got = append(got, pool.Between(client, netip.MustParseAddr(ends[2])))
		}
	}
	if text, want := fmt.Sprint(got), "[192.0.2.75 192.0.2.86 192.0.2.67 2001:db8::47 2001:db8::66]"; text != want {
		t.Errorf("got %s, want %s", text, want)
	}
}

// Whichever the four addresses are, and wherever the fifth comes among them.
func TestPoolsSpreadEvenlyAndMoveFew(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 2))
	clients, server := run("10.244.0.2", 4000), netip.MustParseAddr("198.51.100.7")
	for name, choose := range map[string]func(Pool, netip.Addr) netip.Addr{
		"pairs": func(p Pool, client netip.Addr) netip.Addr { return p.Between(client, server) },
		"containers": func(p Pool, client netip.Addr) netip.Addr {
			return p.OfContainer(Container{Addresses: []netip.Prefix{netip.PrefixFrom(client, 16)}})
		},
	} {
		for range 50 {
			five := Pool{Addresses: run(fmt.Sprint("203.0.113.", dice.IntN(250)), 5)}
			fifth := five.Addresses[dice.IntN(5)]
			four := Pool{Addresses: slices.DeleteFunc(slices.Clone(five.Addresses), func(addr netip.Addr) bool { return addr == fifth })}
			counts, moved := map[netip.Addr]float64{}, 0
			for _, client := range clients {
				before, after := choose(four, client), choose(five, client)
				counts[before]++
				if after == fifth {
					moved++
				} else if after != before {
					t.Fatalf("%s: %s moves from %s to %s when %s is added", name, client, before, after, fifth)
				}
			}
			uneven := func(addr netip.Addr) bool { return math.Abs(counts[addr]-1000) > 200 }
			if slices.ContainsFunc(four.Addresses, uneven) || moved >= len(clients)/4 {
				t.Fatalf("%s: spread as %v, and %s takes %d", name, counts, fifth, moved)
			}
		}
	}
}

func TestAPoolIsShownInRuns(t *testing.T) {
	pool := Pool{Addresses: slices.Concat(run("192.0.2.1", 2), run("192.0.2.8", 4), run("192.0.2.20", 1))}
	if got, want := pool.String(), "192.0.2.1, 192.0.2.2, 192.0.2.8-192.0.2.11, 192.0.2.20"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
