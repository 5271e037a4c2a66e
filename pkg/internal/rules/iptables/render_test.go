package iptables

import (
	"net/netip"
	"testing"

	"ip-masq/pkg/internal/rules/xtables"
)

func TestSameSeesThroughSpelling(t *testing.T) {
	for _, c := range []struct {
		written, listed xtables.Rule
		same            bool
	}{
		{`-m statistic --mode random --probability 0.333333 -j RETURN`, `-m statistic --mode random --probability 0.33333300008 -j RETURN`, true},
		{`-m statistic --mode random --probability 0.333333 -j RETURN`, `-m statistic --mode random --probability 0.5 -j RETURN`, false},
		{`-d ::102:304/128 -j RETURN`, `-d ::1.2.3.4/128 -j RETURN`, true},
		{`-p tcp --dport 22 -o eth0 -j RETURN`, `-o eth0 -p tcp -m tcp --dport 22 -j RETURN`, true},
		{`! -d 10.0.0.0/8 -j RETURN`, `-d 10.0.0.0/8 -j RETURN`, false},
		{`-g A`, `-j A`, false},
	} {
		if same(c.written, c.listed) != c.same {
			t.Errorf("%s and %s: want %t", c.written, c.listed, c.same)
		}
	}
}

func TestATreeFindsEachRangeInFewSteps(t *testing.T) {
	var sorted []netip.Prefix
	for i := range 100000 {
		sorted = append(sorted, netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(9 + i>>16), byte(i >> 8), byte(i), 0}), 25))
	}
	const root = sharedPrefix + "abcdefghijklmnopqr"
	chains := xtables.Chains{}
	renderTree(chains, root, sorted, "-j ACCEPT", treeDepth)

	var steps int
	var accepts func(string, netip.Addr) bool
	accepts = func(chain string, addr netip.Addr) bool {
		for _, rule := range chains[chain] {
			steps++
			if netip.MustParsePrefix(rule.Value("-d")).Contains(addr) && (rule.Target() == "ACCEPT" || accepts(rule.Target(), addr)) {
				return true
			}
		}
		return false
	}
	for i := len(sorted) - 1; i >= 0; i -= 271 {
		between := sorted[i].Addr().As4()
		between[3] = 128
		if steps = 0; !accepts(root, sorted[i].Addr()) || accepts(root, netip.AddrFrom4(between)) || steps > 400 {
			t.Fatalf("%s and the gap after it: wrong, or %d steps", sorted[i], steps)
		}
	}
}
