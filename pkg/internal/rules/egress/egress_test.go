package egress

import (
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	"go4.org/netipx"
	"pgregory.net/rapid"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

var addr = netip.MustParseAddr

// Nodes of different releases share tunnels, so none of this may change.
func TestWhatBothEndsWorkOutStaysTheSame(t *testing.T) {
	g := Gateway{Name: "fixed"}
	node := Node{Address: addr("10.2.1.2"), To: []netip.Addr{addr("203.0.113.1"), addr("2001:db8:e::1")}}
	sender := Tunnel{VNI: g.VNI(node), Node: node, Local: addr("10.1.1.2")}
	got := fmt.Sprint(sender.VNI, sender.GatewayEnd(plan.IPv4), sender.LinkAddress(plan.IPv4), sender.GatewayEnd(plan.IPv6),
		sender.LinkAddress(plan.IPv6), sender.InnerSource(plan.IPv6), MACOf(sender.Local))
	NewWithT(t).Expect(got).To(Equal("12125810 254.114.12.228 254.114.12.229/31 fe80::1 fe80::a01:102/64 fd69:706d:6173:0:b9:672:a01:102 [2 105 10 1 1 2]"))
}

func TestEachSlotHasAMarkOfItsOwn(t *testing.T) {
	g := NewWithT(t)
	for mask, slots := range map[Mask]int{0: 0, 0x1000: 0, 3: 1, DefaultMask: 63, 0x0f0f0000: 127, 0xffffffff: 255} {
		g.Expect(mask.Slots()).To(Equal(slots))
		seen := map[uint32]bool{mask.Flag(): true}
		for slot := 1; slot <= slots; slot++ {
			value := mask.Mark(Slot(slot)).Value
			g.Expect(seen).NotTo(HaveKey(value))
			g.Expect(value&^uint32(mask) | value&mask.Flag()).To(Equal(mask.Flag()))
			seen[value] = true
		}
	}
}

type sender struct{}

func (sender) Addresses() []netip.Addr              { return []netip.Addr{addr("10.1.1.2")} }
func (sender) Toward(netip.Addr) (netip.Addr, int)  { return addr("10.1.1.2"), 1500 }
func (sender) HasIPv6() bool                        { return true }
func (sender) SecondLink(netip.Addr) (string, bool) { return "", true }

func TestALabelReadsAsItWasWritten(t *testing.T) {
	g := NewWithT(t)
	for _, l := range []Label{{}, {Chosen: true, Path: 255, Own: true}, {Chosen: true, Path: 1, Pin: 63, Inward: true}} {
		g.Expect(LabelOf(l.Bits())).To(Equal(l))
	}
	g.Expect(LabelOf(Label{Chosen: true, Path: 1, Recalled: true}.Bits())).To(BeZero())
}

func TestCoarseningKeepsEveryRangeAndTheWidestGaps(t *testing.T) {
	g := NewWithT(t)
	var ranges []netipx.IPRange
	for i := range byte(200) {
		// From 100 on they lie in another /8.
		ranges = append(ranges, netipx.RangeOfPrefix(netip.PrefixFrom(netip.AddrFrom4([4]byte{10 + i/100, 0, i, 0}), 25)))
	}
	coarse := coarsen(ranges)
	g.Expect(coarse).To(HaveLen(33))
	holds := func(a netip.Addr) bool {
		return slices.ContainsFunc(coarse, func(r netipx.IPRange) bool { return r.Contains(a) })
	}
	for _, r := range ranges {
		g.Expect(holds(r.From()) && holds(r.To())).To(BeTrue(), "%s", r)
	}
	g.Expect(holds(addr("10.9.0.0"))).To(BeFalse())
}

// The mask is small, so that preferred slots often collide.
func TestSlotsStayThroughAnyEdits(t *testing.T) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		g := NewWithT(t)
		var old *Layout
		for range 8 {
			gateway := Gateway{Name: "fixed", From: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}}
			for _, n := range rapid.SliceOfNDistinct(rapid.ByteRange(1, 9), 1, 6, rapid.ID).Draw(t, "nodes") {
				gateway.Nodes = append(gateway.Nodes, Node{Address: netip.AddrFrom4([4]byte{10, 2, n, 2})})
			}
			source := Source{Settings: &Settings{Gateways: []Gateway{gateway}}, Entries: []policy.SNAT{{Gateway: "fixed"}}}
			l := Build(sender{}, []Source{source}, nil, old)
			l.Mask = 0x107
			g.Expect(l.Number(old)).To(Succeed())
			g.Expect(slices.Compact(l.Slots())).To(And(HaveLen(len(gateway.Nodes)+1), HaveEach(BeNumerically("~", 4, 3))))
			if old != nil {
				g.Expect(l.Groups[0].Slot).To(Equal(old.Groups[0].Slot))
				var gone []Slot
				for _, before := range old.Tunnels {
					if i := slices.IndexFunc(l.Tunnels, func(now Tunnel) bool { return now.VNI == before.VNI }); i >= 0 {
						g.Expect(l.Tunnels[i].Slot).To(Equal(before.Slot))
					} else {
						gone = append(gone, before.Slot)
					}
				}
				g.Expect(old.goneIn(l)).To(Equal(gone))
			}
			old = l
		}
	})
}
