package egress

import (
	"math/bits"

	"ip-masq/pkg/internal/rules/plan"
)

// Mask is gatewayMark. Its highest bit says that a mark is ours, and the others
// hold a Slot.
type Mask uint32

// Slot numbers a group, a tunnel or an uplink on one node, from 1 on. Its label,
// marks, routing table and device all follow from it.
type Slot uint8

// MaxSlots bounds the slots, however wide the mask.
const MaxSlots = 255

// Flag returns the bit that all our marks have.
func (m Mask) Flag() uint32 { return 1 << max(bits.Len32(uint32(m))-1, 0) }

// Slots returns how many marks the mask has room for.
func (m Mask) Slots() int { return min(1<<min(max(bits.OnesCount32(uint32(m))-1, 0), 8)-1, MaxSlots) }

// Mark spreads the slot's bits over those of the mask. A connection has it for the
// sake of other programs' rules, and to hand it on to those that a helper expects.
func (m Mask) Mark(slot Slot) plan.Mark {
	value := m.Flag()
	for free := uint32(m) &^ value; free != 0; free, slot = free&(free-1), slot>>1 {
		if slot&1 != 0 {
			value |= 1 << bits.TrailingZeros32(free)
		}
	}
	return plan.Mark{Value: value, Mask: uint32(m)}
}

// A routing rule sees nothing but the mark, and other programs' marks do have
// gatewayMark's bits. So the top byte of ours is a signature. Neither has
// the bit with which package hold marks the packets that it drops.
const (
	signatureBits                = 0xff << 24
	routeSignature, tagSignature = 0xc6 << 24, 0xa5 << 24
)

// Route returns the mark by which a packet is routed to a slot. It is of no slot for 0.
func (m Mask) Route(slot Slot) plan.Mark {
	return plan.Mark{Value: m.Mark(slot).Value | routeSignature&^uint32(m), Mask: uint32(m) | signatureBits}
}

// AnyRoute matches the marks of Route.
func (m Mask) AnyRoute() plan.Mark {
	return plan.Mark{Value: m.Route(0).Value, Mask: m.Flag() | signatureBits&^uint32(m)}
}
