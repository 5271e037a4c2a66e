package learner

import (
	"container/list"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/dns"
	"ip-masq/pkg/internal/rules/dnshold"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/policy"
)

var errPaused = errors.New("the rules are being changed")

// sets is the kernel's side of the books.
type sets interface {
	Commit(...dnshold.Edit) error
	Uses(dnshold.Target, netip.Addr) uint64
}

// book is what one container knows, or what the watcher knows for them all.
type book struct {
	key   names.Key
	hosts policy.Hosts
	// targets holds the sets that follow the book.
	targets []dnshold.Target
	limit   int
	store   learnt.Store
	kernel  sets

	// These are a container's. record is its file, as it was when the book was opened.
	record       os.FileInfo
	link, bridge uint32
	resolvers    []netip.Addr

	known map[netip.Addr]*entry
	// order has the entries, with the one that was seen longest ago first.
	order list.List
	// unwritten and unsent hold the addresses that the file and the kernel have yet to hear of.
	// An unsent one is true if that is news, and not only to make sure.
	unwritten, unsent map[netip.Addr]bool
	// lines is the length of the file, or -1 if that must be written anew.
	lines int
}

type entry struct {
	learnt.Address
	place *list.Element
	// reviewed is when it was last asked whether it is in use, and busy the last census that found it so.
	reviewed int64
	busy     int
	// counted is its uses at some time before the last census.
	counted uint64
}

func (b *book) open() *book {
	b.known, b.unwritten, b.unsent, b.lines = map[netip.Addr]*entry{}, map[netip.Addr]bool{}, map[netip.Addr]bool{}, -1
	for _, a := range (&learnt.Reader{Store: b.store}).All(b.key) {
		e := &entry{Address: a}
		b.known[a.Addr], e.place = e, b.order.PushBack(e)
	}
	return b
}

func (b *book) targetsOf(addr netip.Addr, known []string) []dnshold.Target {
	return slices.DeleteFunc(slices.Clone(b.targets), func(t dnshold.Target) bool { return !takes(t, addr, known) })
}

func takes(t dnshold.Target, addr netip.Addr, known []string) bool {
	return t.Set.Family == plan.FamilyOf(addr) && t.Set.Hosts.Among(known) != ""
}

// wants reports whether any set would hold an address of an answer.
func (b *book) wants(a dns.Answer, addr netip.Addr) bool {
	return slices.ContainsFunc(b.targets, func(t dnshold.Target) bool { return takes(t, addr, a.Names) })
}

// write notes one address of an answer.
func (b *book) write(a dns.Answer, record dns.Record, now int64) {
	e := b.known[record.Addr]
	if e == nil {
		e = &entry{Address: learnt.Address{Addr: record.Addr}, reviewed: now}
		b.known[record.Addr], e.place = e, b.order.PushBack(e)
	}
	isNews := false
	// Backward, so that the name which was asked for is the latest.
	for _, name := range slices.Backward(a.Names) {
		if b.hosts.Match(name) != "" && !slices.Contains(e.Names, name) {
			e.Names, e.Since, isNews = b.withName(e.Names, name), now, true
		}
	}
	if expires := max(e.Expires, now+int64(record.TTL.Seconds())); isNews || expires != e.Expires {
		e.Expires, b.unwritten[e.Addr] = expires, true
	}
	b.touch(e, now)
	b.unsent[e.Addr] = b.unsent[e.Addr] || isNews
}

// withName bounds the names that a wildcard gives one address. Of many, the oldest goes that no item of hosts needs.
func (b *book) withName(known []string, name string) []string {
	const few = 4
	known = append(known, name)
	if len(known) <= few {
		return known
	}
	for i, old := range known {
		if slices.ContainsFunc(known[i+1:], func(later string) bool { return b.hosts.Match(later) == b.hosts.Match(old) }) {
			return slices.Delete(known, i, i+1)
		}
	}
	return known
}

func (b *book) touch(e *entry, now int64) {
	if e.Seen != now {
		e.Seen, b.unwritten[e.Addr] = now, true
	}
	b.order.MoveToBack(e.place)
}

func (b *book) forget(e *entry) {
	b.order.Remove(e.place)
	delete(b.known, e.Addr)
	b.unwritten[e.Addr], b.unsent[e.Addr] = true, true
}

// publish gives the changes to the file and then to the kernel, in the order that learnt.Store.Pause relies on.
func (b *book) publish() error {
	if err := b.save(); err != nil {
		return fmt.Errorf("writing down learnt addresses: %w", err)
	}
	if len(b.unsent) == 0 {
		return nil
	}
	if slices.Contains(slices.Collect(maps.Values(b.unsent)), true) && b.store.IsPaused() {
		return errPaused
	}
	err := b.commit(b.edits())
	if err == nil {
		clear(b.unsent)
	}
	return err
}

func (b *book) save() (err error) {
	if len(b.unwritten) == 0 {
		return nil
	}
	var lines []learnt.Address
	const slack = 1024
	if b.lines >= 0 && b.lines < 3*len(b.known)+slack {
		for addr := range b.unwritten {
			line := learnt.Address{Addr: addr}
			if e := b.known[addr]; e != nil {
				line = e.Address
			}
			lines = append(lines, line)
		}
		if b.store.Append(b.key, lines) == nil {
			b.lines += len(lines)
			clear(b.unwritten)
			return nil
		}
	}
	lines = make([]learnt.Address, 0, len(b.known))
	for place := b.order.Front(); place != nil; place = place.Next() {
		lines = append(lines, place.Value.(*entry).Address)
	}
	b.lines = -1
	if err = b.store.Replace(b.key, lines); err == nil {
		b.lines = len(lines)
		clear(b.unwritten)
	}
	return err
}

func (b *book) edits() (edits []dnshold.Edit) {
	for _, t := range b.targets {
		edit := dnshold.Edit{Target: t}
		for addr := range b.unsent {
			switch e := b.known[addr]; {
			case e != nil && takes(t, addr, e.Names):
				edit.Add = append(edit.Add, addr)
			case e == nil && t.Set.Family == plan.FamilyOf(addr):
				edit.Remove = append(edit.Remove, addr)
			}
		}
		edits = append(edits, edit)
	}
	return edits
}

func (b *book) commit(edits []dnshold.Edit) error {
	if b.key != learnt.Shared {
		return b.kernel.Commit(edits...)
	}
	// A shared set is there only while some container has its entry.
	for _, edit := range edits {
		if err := b.kernel.Commit(edit); err != nil && !errors.Is(err, dnshold.ErrNoSet) {
			return err
		}
	}
	return nil
}

// uses returns a number that changes when a connection to an entry's address is opened.
func (b *book) uses(e *entry) (sum uint64) {
	for _, t := range b.targetsOf(e.Addr, e.Names) {
		sum += b.kernel.Uses(t, e.Addr)
	}
	return sum
}
