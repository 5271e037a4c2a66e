package egress

import (
	"slices"

	"ip-masq/pkg/internal/rules/plan"
)

// Label is what a connection's conntrack labels say of its way out. Unlike its mark, no
// other program copies or overwrites them. A field can be set once, and never be cleared.
type Label struct {
	// Chosen is set for a connection that takes a gateway or an uplink.
	Chosen bool
	// Path is the group, the uplink or the served tunnel.
	Path Slot
	// Pin is the tunnel to which a group's connection is tied.
	Pin Slot
	// Own is set if it began while this node was one of the group's.
	Own bool
	// Inward is set if the far end opened it, as a helper expected.
	Inward bool
	// Recalled is set if IPsec has taken it back.
	Recalled bool
}

// Other programs take their labels from bit 0 on.
const (
	pathByte, pinByte, flagsByte              = 13, 14, 15
	ownBit, inwardBit, recalledBit, chosenBit = 1 << 4, 1 << 5, 1 << 6, 1 << 7
)

// Bits returns the label as the kernel has it.
func (l Label) Bits() (bits [16]byte) {
	bits[pathByte], bits[pinByte] = byte(l.Path), byte(l.Pin)
	add := func(bit byte, isSet bool) {
		if isSet {
			bits[flagsByte] |= bit
		}
	}
	add(chosenBit, l.Chosen)
	add(ownBit, l.Own)
	add(inwardBit, l.Inward)
	add(recalledBit, l.Recalled)
	return bits
}

// Over returns a connection's labels with l in the place of ours.
func (l Label) Over(bits [16]byte) [16]byte {
	ours := l.Bits()
	copy(bits[pathByte:], ours[pathByte:])
	return bits
}

// LabelOf is zero for a connection that takes no path.
func LabelOf(bits [16]byte) Label {
	flags := bits[flagsByte]
	if flags&(chosenBit|recalledBit) != chosenBit {
		return Label{}
	}
	return Label{Chosen: true, Path: Slot(bits[pathByte]), Pin: Slot(bits[pinByte]), Own: flags&ownBit != 0, Inward: flags&inwardBit != 0}
}

// GoesByMarks reports whether a connection with no label may have a path, as those of release 0.2.0 do.
func (l *Layout) GoesByMarks() bool { return len(l.Slots()) > 0 && (!l.Labels || l.Inherits) }

// Read is LabelOf for the layout's connections, those with a mark alone too.
func (l *Layout) Read(bits [16]byte, mark uint32, f plan.Family) Label {
	if bits[flagsByte]&chosenBit != 0 || !l.GoesByMarks() {
		return LabelOf(bits)
	}
	for _, slot := range l.Slots() {
		if mark&uint32(l.Mask) != l.Mask.Mark(slot).Value {
			continue
		}
		if slices.ContainsFunc(l.Tunnels, func(t Tunnel) bool { return t.Slot == slot && !t.IsServed() }) {
			return Label{Chosen: true, Pin: slot}
		}
		return Label{Chosen: true, Path: slot, Own: l.isOwn(slot, f)}
	}
	return Label{}
}

// isOwn reports whether the slot is a group whose flows of a family leave from this node.
func (l *Layout) isOwn(slot Slot, f plan.Family) bool {
	return slices.ContainsFunc(l.Groups, func(g Group) bool {
		_, own := g.OwnSource(f)
		return own && g.Slot == slot
	})
}
