package learner

import (
	"maps"
	"net/netip"
	"os"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/dnshold"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/policy"
)

// shelf has the books.
type shelf struct {
	store  learnt.Store
	kernel sets
	books  map[names.Key]*book
	shared *book
	census census

	// node and compiled last from one sync to the next, so that old policies do not pile up in memory.
	node     inventory.Inventory
	compiled *plan.Sets
}

func newShelf(store learnt.Store, kernel sets) *shelf {
	shared := &book{key: learnt.Shared, limit: sharedLimit, store: store, kernel: kernel}
	return &shelf{store: store, kernel: kernel, books: map[names.Key]*book{}, shared: shared.open(), census: census{flows: conntrack.Each}}
}

// follow comes after each sync.
func (s *shelf) follow(host inventory.Host, next *scope) {
	s.node, s.compiled = inventory.Inventory{Host: host}, &plan.Sets{}
	maps.DeleteFunc(s.books, func(_ names.Key, b *book) bool { return !s.isCurrent(b) })
	// Their addresses must age even if they ask no more.
	for _, addr := range next.askers {
		s.bookOf(addr)
	}
	s.shared.hosts, s.shared.targets = next.hosts, next.shared
	// A set may have been made between a lookup and this news of it.
	for addr := range s.shared.known {
		s.shared.unsent[addr] = true
	}
}

func (s *shelf) isCurrent(b *book) bool {
	now, err := os.Stat(s.node.Records.Path(b.key))
	return err == nil && os.SameFile(now, b.record) && now.ModTime().Equal(b.record.ModTime()) && now.Size() == b.record.Size()
}

// bookOf is nil unless the address is that of a container whose policy has hosts. It asks the
// records each time, since the address may change hands, and the container its policy, at any moment.
func (s *shelf) bookOf(addr netip.Addr) *book {
	key := s.node.Records.Claimant(addr)
	if b := s.books[key]; b != nil && s.isCurrent(b) {
		return b
	}
	delete(s.books, key)
	file, err := os.Stat(s.node.Records.Path(key))
	if err != nil {
		return nil
	}
	r, _ := s.node.Records.Load(key) // doctor reports a damaged record
	if r == nil {
		return nil
	}
	m := s.node.Members(r)[0]
	if !desired.Asks(m) {
		return nil
	}
	b := &book{
		key: key, hosts: policy.JoinHosts(m.Policy.SNAT), targets: s.targetsOf(m), limit: containerLimit, store: s.store, kernel: s.kernel,
		record: file, link: r.HostLink.Index, bridge: links.Find(r.HostLink.Bridge()).Index, resolvers: m.Revision.Settings.Resolvers,
	}
	s.books[key] = b.open()
	return b
}

// targetsOf returns the learnt sets that a container's rules look in.
func (s *shelf) targetsOf(m inventory.Member) (targets []dnshold.Target) {
	rules := desired.State{Sets: s.compiled}.Entry(m, backend.RuleSet{Backend: backend.NFTables})
	if rules == nil {
		return nil
	}
	for _, a := range rules.Addresses {
		for _, set := range slices.DeleteFunc(a.Program.LearntSets(), func(set *plan.Set) bool { return set.Shared }) {
			targets = append(targets, dnshold.Target{Set: set, Container: a.Addr})
		}
	}
	return targets
}
