package egress

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/policy"
)

// pathID tells apart two versions of a gateway, which containers that were started
// before and after an edit have side by side.
func pathID(s *Settings, entry policy.SNAT) string {
	g := s.Gateway(entry.Gateway)
	if g == nil {
		return uplinkID(entry.Interface)
	}
	const digits = 12
	return g.Name + "/" + names.Hash(fmt.Append(nil, g.Nodes, g.From), digits)
}

func uplinkID(name string) string { return "dev " + name }

// holder is something that has a slot.
type holder struct {
	id   string
	slot *Slot
}

func (l *Layout) holders() (all []holder) {
	if l == nil {
		return nil
	}
	for i, t := range l.Tunnels {
		all = append(all, holder{"vni " + strconv.Itoa(int(t.VNI)), &l.Tunnels[i].Slot})
	}
	for i, g := range l.Groups {
		all = append(all, holder{g.ID, &l.Groups[i].Slot})
	}
	for i, u := range l.Uplinks {
		all = append(all, holder{uplinkID(u.Interface), &l.Uplinks[i].Slot})
	}
	return all
}

func (l *Layout) slotsByID() map[string]Slot {
	slots := map[string]Slot{}
	for _, h := range l.holders() {
		slots[h.id] = *h.slot
	}
	return slots
}

// preferred lets a node that has lost its state arrive at the same slots, as a rule.
func (m Mask) preferred(id string) Slot {
	return Slot(crc32.ChecksumIEEE([]byte(id))%uint32(max(m.Slots(), 1)) + 1)
}

// Number gives out the slots. Live flows carry them, so what old has keeps its
// slot, and a gateway's new version takes that of the one it replaces. old may be nil.
func (l *Layout) Number(old *Layout) error {
	holders, most := l.holders(), l.Mask.Slots()
	if len(holders) > most {
		return fmt.Errorf("the policies of this node's containers together need %d marks, and gatewayMark %#x has %d; run ip-masq sync, or give it more bits",
			len(holders), l.Mask, most)
	}
	var taken [MaxSlots + 1]bool
	give := func(to *Slot, slot Slot) {
		if *to == 0 && slot != 0 && int(slot) <= most && !taken[slot] {
			*to, taken[slot] = slot, true
		}
	}
	had := old.slotsByID()
	for _, h := range holders {
		give(h.slot, had[h.id])
	}
	if old != nil {
		for _, before := range old.Groups {
			if i := slices.IndexFunc(l.Groups, func(g Group) bool { return g.Name == before.Name && g.Slot == 0 }); i >= 0 {
				give(&l.Groups[i].Slot, before.Slot)
			}
		}
	}
	for _, h := range holders {
		for slot := int(l.Mask.preferred(h.id)); *h.slot == 0; slot = slot%most + 1 {
			give(h.slot, Slot(slot))
		}
	}
	return nil
}

// Ended returns the marks of l that lead nowhere, or somewhere else, in next.
// Either may be nil.
func (l *Layout) Ended(next *Layout) (marks []uint32) {
	now := next.slotsByID()
	for _, h := range l.holders() {
		stays := now[h.id] == *h.slot
		if i := slices.IndexFunc(l.Groups, func(g Group) bool { return g.ID == h.id }); i >= 0 && next != nil {
			stays = slices.ContainsFunc(next.Groups, func(g Group) bool { return g.Name == l.Groups[i].Name && g.Slot == *h.slot })
		}
		if !stays || next.Mask != l.Mask {
			marks = append(marks, l.Mask.Mark(*h.slot).Value)
		}
	}
	return marks
}
