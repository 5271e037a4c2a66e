package egress

import (
	"cmp"
	"math/big"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/internal/rules/plan"
)

// KillSwitch keeps some containers' chosen packets from leaving while netfilter has lost
// our rules. A tc filter tags each packet of theirs, only those rules take the tag off
// again, and routing rules drop what still has it and may be chosen.
type KillSwitch struct {
	Tag Tag `json:"tag"`
	// ID is its steering's.
	ID    string `json:"id"`
	Drops []Drop `json:"drops,omitempty"`
}

// Drop is the destinations of one service, in one family, that a kill switch closes.
type Drop struct {
	plan.Service
	To []netipx.IPRange `json:"to"`
}

// Tag numbers a kill switch on one node, from 1 on.
type Tag uint8

// DropAll is the tag of the tunnels, and of the containers for which no other is left.
const DropAll Tag = 32

const (
	tagBits = 0xff
	// Vouched is set in a tag by the containers' table, and the paths' table then clears it all.
	Vouched = 0x100
)

// Mark matches the packets that have the tag, vouched for or not.
func (t Tag) Mark() plan.Mark {
	return plan.Mark{Value: tagSignature | uint32(t), Mask: signatureBits | tagBits}
}

// AnyTag matches the packets that have one. WholeTag holds all its bits.
const (
	AnyTagValue, AnyTagMask = tagSignature, signatureBits
	WholeTag                = signatureBits | Vouched | tagBits
)

// coarsen closes all but the widest gaps between some ranges. Each gap costs routes,
// and room in the state that every ADD reads.
func coarsen(ranges []netipx.IPRange) []netipx.IPRange {
	const mostGaps = 32
	if len(ranges)-1 <= mostGaps {
		return ranges
	}
	type gap struct {
		before int
		width  *big.Int
	}
	gaps := make([]gap, len(ranges)-1)
	for i := range gaps {
		end, start := new(big.Int).SetBytes(ranges[i+1].From().AsSlice()), new(big.Int).SetBytes(ranges[i].To().AsSlice())
		gaps[i] = gap{i + 1, end.Sub(end, start)}
	}
	slices.SortStableFunc(gaps, func(a, b gap) int { return b.width.Cmp(a.width) })
	gaps = append(gaps[:mostGaps], gap{before: len(ranges)})
	slices.SortFunc(gaps, func(a, b gap) int { return cmp.Compare(a.before, b.before) })
	var joined []netipx.IPRange
	first := 0
	for _, g := range gaps {
		joined = append(joined, netipx.IPRangeFrom(ranges[first].From(), ranges[g.before-1].To()))
		first = g.before
	}
	return joined
}

// SetKillSwitches makes one for each of some different steerings. What old has keeps its tag, and an
// edited one as a rule gets the tag that it frees, so running containers keep their filters. old may be nil.
func (l *Layout) SetKillSwitches(steerings []*plan.Steering, old *Layout) {
	var taken [DropAll + 1]bool
	var fresh []*plan.Steering
	for _, s := range steerings {
		if k := old.killSwitch(s.ID()); k.Tag != 0 {
			l.KillSwitches, taken[k.Tag] = append(l.KillSwitches, k), true
		} else {
			fresh = append(fresh, s)
		}
	}
	for _, s := range fresh {
		k := KillSwitch{ID: s.ID(), Tag: 1}
		for k.Tag < DropAll && taken[k.Tag] {
			k.Tag++
		}
		if k.Tag < DropAll {
			for _, r := range s.Reach() {
				k.Drops = append(k.Drops, Drop{r.Service, coarsen(r.To.Ranges())})
			}
		}
		l.KillSwitches, taken[k.Tag] = append(l.KillSwitches, k), true
	}
	slices.SortFunc(l.KillSwitches, func(a, b KillSwitch) int { return cmp.Compare(a.ID, b.ID) })
}

// TagOf returns the tag of a steering's kill switch, or 0. l may be nil.
func (l *Layout) TagOf(s *plan.Steering) Tag { return l.killSwitch(s.ID()).Tag }

func (l *Layout) killSwitch(id string) KillSwitch {
	if l != nil {
		if i := slices.IndexFunc(l.KillSwitches, func(k KillSwitch) bool { return k.ID == id }); i >= 0 {
			return l.KillSwitches[i]
		}
	}
	return KillSwitch{}
}
