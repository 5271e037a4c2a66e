package routing

import (
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"
)

func TestOurRulesStandDirectlyAheadOfTheFirstForeignOne(t *testing.T) {
	local := func(priority uint32) Listed { return Listed{Priority: priority, table: unix.RT_TABLE_LOCAL} }
	other := func(priority uint32) Listed { return Listed{Priority: priority, table: 7} }
	for _, c := range []struct {
		name            string
		rules           []Listed
		first, crowding int
	}{
		{"a plain node", []Listed{local(0)}, 32762, 0},
		{"Tailscale", []Listed{local(0), other(5210), other(5270)}, 5206, 0},
		{"Cilium", []Listed{other(9), local(100), other(110)}, 106, 0},
		{"just room", []Listed{local(0), other(5)}, 1, 0},
		{"no room", []Listed{local(0), other(4), other(6), other(50)}, 46, 2},
		{"VRFs", []Listed{other(1000), local(32765)}, 32761, 0},
		{"no rule for the local table", nil, 32762, 0},
	} {
		first, crowding := place(append(c.rules, Listed{Priority: 32766, table: unix.RT_TABLE_MAIN}, other(32767)), false)
		NewWithT(t).Expect([]int{int(first), len(crowding)}).To(Equal([]int{c.first, c.crowding}), c.name)
	}
}

func TestARuleReadsAsItWasWritten(t *testing.T) {
	goal := Goal{Rules: []Rule{
		{Closing, Match{In: "lo", From: netip.MustParsePrefix("10.1.1.2/32"), Mask: 0xffffffff, Protocol: 17, FirstPort: 8, LastPort: 9}, FirstTable},
		{Arriving, Match{In: "eth1", Mark: 1, Mask: 3}, 0},
		{Leaving, Match{IPv6: true, To: netip.MustParsePrefix("fd00::/96")}, LastTable},
	}}
	g, rules := NewWithT(t), append(goal.at(100, false), goal.at(100, true)...)
	g.Expect(rules).To(HaveLen(5))
	for _, r := range rules {
		header, rest := r.encode()
		g.Expect(decodeRule(append(header, rest...))).To(Equal(r))
		g.Expect(r.isOurs()).To(BeTrue(), "%s", r)
	}
}
