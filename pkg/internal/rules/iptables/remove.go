package iptables

import (
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// removal takes one attachment out of iptables-nft's tables by netlink. The
// programs would read every container's rules, and then wait out the kernel's
// grace period under our lock.
type removal struct {
	conn  *nfnetlink.Conn
	stamp backend.Stamp
	batch nft.Batch
	// released counts, for each shared chain, the references that go.
	released [tables]map[string]int
}

// RemoveInNFTables is backend.Table's Remove for iptables-nft.
func RemoveInNFTables(conn *nfnetlink.Conn, key names.Key, addrs []netip.Addr, s backend.Stamp) (backend.Stamp, error) {
	if s.Epoch == "" || len(addrs) != 1 || !HoldsInNFTables(conn, s, s.Chains) {
		return s, backend.ErrReadFirst
	}
	r := removal{conn: conn, stamp: s, released: [tables]map[string]int{{}, {}, {}}}
	r.batch.Table = r.in(nat)
	for _, h := range s.Hooks().All() {
		if !r.unhook(h, key, addrs[0]) {
			return s, backend.ErrReadFirst
		}
	}
	for _, shared := range r.in(nat).Targets(conn, key.Chain()) {
		r.released[nat][shared]++
	}
	// This fails the batch if the attachment has another address too.
	r.batch.FlushChain(key.Chain())
	r.batch.DeleteChain(key.Chain())
	for t, released := range r.released {
		for chain, count := range released {
			if r.in(table(t)).References(conn, chain) <= count {
				return s, backend.ErrReadFirst
			}
		}
	}
	if s.Last == addrs[0] && !r.findWitness(addrs[0]) {
		return s, backend.ErrReadFirst
	}
	r.stamp.Epoch, r.stamp.Flat = backend.NewEpoch(), max(0, s.Flat-1)
	r.batch.DeleteChain(epochPrefix + s.Epoch)
	r.batch.AddChain(epochPrefix + r.stamp.Epoch)
	if r.batch.Commit(conn) != nil {
		return s, backend.ErrReadFirst
	}
	return r.stamp, nil
}

func (r *removal) in(t table) nft.TableID { return InNFTables(r.stamp.RuleSet.Family, t.String()) }

func (r *removal) rules(h hook, chain string) []nft.Rule {
	rules, _ := r.in(h.table).Rules(r.conn, chain) // what is not found closes the fast path
	return rules
}

// unhook deletes an address's rule at a hook, and reports whether that was as expected.
func (r *removal) unhook(h plan.Hook, key names.Key, addr netip.Addr) bool {
	hook := hooks[h]
	chain := hook.chainFor(addr, r.stamp.Branched)
	all := r.rules(hook, chain)
	own := slices.DeleteFunc(slices.Clone(all), func(rule nft.Rule) bool { return rule.Summary().Source != single(addr) })
	if len(own) != 1 {
		return len(own) == 0 && h.Optional()
	}
	r.batch.DeleteRule(own[0])
	if len(all) == 1 && r.stamp.Branched {
		for _, rule := range r.rules(hook, hook.chain) {
			if rule.Summary().Next == chain {
				r.batch.DeleteRule(rule)
			}
		}
		r.batch.DeleteChainIn(r.in(hook.table), chain)
	}
	target := own[0].Summary().Next
	if h == plan.Early {
		return target == key.Chain()
	}
	r.released[hook.table][target]++
	return true
}

// findWitness points the stamp at any other container.
func (r *removal) findWitness(leaving netip.Addr) bool {
	early, late := hooks[plan.Early], hooks[plan.Late]
	var search func(chain string) (nft.Summary, bool)
	search = func(chain string) (nft.Summary, bool) {
		for _, rule := range r.rules(early, chain) {
			g := rule.Summary()
			found := g.Source.IsSingleIP() && g.Source.Addr() != leaving && strings.HasPrefix(g.Next, names.ChainPrefix)
			if strings.HasPrefix(g.Next, branchPrefix) {
				g, found = search(g.Next)
			}
			if found {
				return g, true
			}
		}
		return nft.Summary{}, false
	}
	other, found := search(early.chain)
	if !found {
		return false
	}
	addr := other.Source.Addr()
	for _, rule := range r.rules(late, late.chainFor(addr, r.stamp.Branched)) {
		if g := rule.Summary(); g.Source == other.Source {
			r.stamp.Last, r.stamp.Chains = addr, witnesses(addr, other.Next, g.Next, r.stamp.Branched)
			return true
		}
	}
	return false
}
