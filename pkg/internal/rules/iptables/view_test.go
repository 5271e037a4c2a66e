package iptables

import (
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/policy"
)

// workloads returns programs that each have a range of their own and share the network's, and their rules.
func workloads(count, ranges int) (tops []*plan.Chain, dump *xtables.Dump) {
	block := func(first byte, i int) policy.Range {
		return policy.Range{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{first, byte(i >> 8), byte(i), 0}), 25)}
	}
	p := policy.Default()
	for i := range ranges {
		p.Network.Keep = append(p.Network.Keep, block(11, i))
	}
	var sets plan.Sets
	container := policy.Container{Addresses: []netip.Prefix{netip.MustParsePrefix("10.244.0.2/16")}}
	dump = &xtables.Dump{NAT: xtables.Chains{}}
	for i := range count {
		p.Workload.Keep = []policy.Range{block(12, i)}
		top := plan.Compile(&p, container, plan.Target{Network: "pods", Family: plan.IPv4}, &sets)[plan.Early]
		renderShared(dump.NAT, top, backend.Missing{}, nil)
		tops = append(tops, top)
	}
	return tops, dump
}

func TestComparingGrowsAsTheSumOfWorkloadsAndRanges(t *testing.T) {
	g := NewWithT(t)
	// Each rule that is rendered costs allocations, so these count the work.
	work := func(count, ranges int) float64 {
		tops, dump := workloads(count, ranges)
		return testing.AllocsPerRun(1, func() {
			v := viewOf(dump)
			for _, top := range tops {
				g.Expect(v.programFaults(plan.Early, top, backend.Missing{})).To(BeEmpty())
			}
		})
	}
	g.Expect(work(100, 5000)).To(BeNumerically("<", 1.5*(work(100, 1)+work(1, 5000))))
}

func TestDamageToASharedChainCountsForEachWorkload(t *testing.T) {
	tops, dump := workloads(3, 500)
	var damaged string
	for name, rules := range dump.NAT {
		if rules[0].Value("-d") == "11.0.0.0/25" {
			damaged, dump.NAT[name] = name, rules[1:]
		}
	}
	v := viewOf(dump)
	for _, top := range tops {
		NewWithT(t).Expect(v.programFaults(plan.Early, top, backend.Missing{})).To(ConsistOf(HavePrefix("rule 1 of chain " + damaged + " is missing")))
	}
}
