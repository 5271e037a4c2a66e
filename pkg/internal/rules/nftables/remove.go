package nftables

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// Remove implements backend.Table. Of what grows with the node it lists only the
// early maps, which say who owns an address.
func (t Table) Remove(key names.Key, addrs []netip.Addr, s backend.Stamp) (backend.Stamp, error) {
	if s.Epoch == "" || !t.holds(s) {
		return s, backend.ErrReadFirst
	}
	b, next := nft.Batch{Table: Ours()}, s
	released := map[string]int{}
	for _, f := range plan.Families() {
		elements, err := Ours().Elements(t.Conn, mapName(plan.Early, f))
		if err != nil {
			return s, backend.ErrReadFirst
		}
		for _, e := range elements {
			switch owner, _, ok := ownerOf(e); {
			case !ok || (owner == key) != slices.Contains(addrs, e.Addr()):
				return s, backend.ErrReadFirst
			case owner != key:
				next.Last = e.Addr()
			default:
				t.unhook(&b, e.Addr(), s.Hooks(), released)
			}
		}
	}
	for chain, count := range released {
		if Ours().References(t.Conn, chain) <= count {
			return s, backend.ErrReadFirst
		}
	}
	next.Epoch = backend.NewEpoch()
	b.DeleteChain(epochPrefix + s.Epoch)
	b.AddChain(epochPrefix + next.Epoch)
	if len(released) == 0 || b.Commit(t.Conn) != nil {
		return s, backend.ErrReadFirst
	}
	return next, nil
}

// unhook deletes an address's elements, and counts the chains that they lead to.
func (t Table) unhook(b *nft.Batch, addr netip.Addr, hooks plan.HookSet, released map[string]int) {
	key, f := string(addr.AsSlice()), plan.FamilyOf(addr)
	b.DeleteElement(selfName(f), key+key)
	for _, hook := range hooks.All() {
		// One that should be there and is not fails the batch.
		if e, err := Ours().Element(t.Conn, mapName(hook, f), key); e.Key != "" || err != nil || !hook.Optional() {
			b.DeleteElement(mapName(hook, f), key)
			released[e.Chain]++
		}
	}
}
