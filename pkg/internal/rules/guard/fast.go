package guard

import (
	"slices"

	"ip-masq/pkg/internal/linux/nft"
)

// Holds implements Kernel.
func (t Tables) Holds(s Stamp) bool {
	for _, table := range t.of(s) {
		description, _ := table.Describe(t.conn) // one that cannot be read counts as absent
		if description != (nft.Description{State: nft.Awake, Handle: *s.handle(table)}) {
			return false
		}
		// nft flush table leaves all but the rules.
		if !slices.Contains(table.Targets(t.conn, baseChain), checkChain) {
			return false
		}
	}
	return true
}

// Add implements Kernel. The kernel refuses the batch if the container, the veth's
// name or a guarded address is there already, be it a live one's or a dead one's.
func (t Tables) Add(a Attachment, s Stamp) error {
	if s.Inet == 0 || !t.Holds(s) {
		return ErrConvergeFirst
	}
	own, shared := contents{}, contents{}
	own.addContainer(a)
	shared.addSNAT(a.SNAT)
	return t.commit(s, func(b *nft.Batch, set string) {
		b.AddElements(set, own[set])
		b.EnsureElements(set, shared[set])
	})
}

// Remove implements Kernel. Of what grows with the node it lists only containerSet.
func (t Tables) Remove(a Attachment, s Stamp) error {
	if s.Inet == 0 || !t.Holds(s) {
		return ErrConvergeFirst
	}
	entries, err := t.inet.Elements(t.conn, containerSet)
	entry := a.entry()
	standsIn := func(other nft.Element) bool { return other.Key != entry.Key && other.Comment == entry.Comment }
	if err != nil || !slices.Contains(entries, entry) || a.Guarded && !slices.ContainsFunc(entries, standsIn) {
		return ErrConvergeFirst
	}
	own := contents{}
	own.addContainer(a)
	return t.commit(s, func(b *nft.Batch, set string) {
		for _, e := range own[set] {
			b.DeleteElement(set, e.Key)
		}
	})
}

// commit changes each set of the stamp's tables, in one transaction.
func (t Tables) commit(s Stamp, change func(b *nft.Batch, set string)) error {
	var b nft.Batch
	for _, table := range t.of(s) {
		b.Table = table
		for _, set := range sets(table.Family) {
			change(&b, set.Name)
		}
	}
	if b.Commit(t.conn) != nil {
		return ErrConvergeFirst
	}
	return nil
}
