package dnshold

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
)

// Watcher is the kernel as the reader of the queue needs it. It is not for concurrent use.
type Watcher struct {
	*nfnetlink.Queue
	tables Tables
	// beats is the socket of the heartbeat.
	beats int
}

// Watch takes the queue of a dataDir.
func Watch(dataDir string) (w *Watcher, err error) {
	w = &Watcher{tables: Open(&nfnetlink.Conn{}, dataDir)}
	if w.Queue, err = nfnetlink.OpenQueue(w.tables.queue); err != nil {
		return nil, err
	}
	if w.beats, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0); err == nil {
		err = w.tables.conn.OpenQuietly()
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// Close drops what is still queued.
func (w *Watcher) Close() {
	w.Queue.Close()
	w.tables.conn.Close()
	_ = unix.Close(w.beats)
}

// Beat has every reply queued for the next few seconds. Where it fails, those for listed names still are.
func (w *Watcher) Beat() {
	if exists, _ := w.tables.inet.Exists(w.tables.conn); exists {
		// Our rule drops it, which is an error here.
		_ = unix.Sendto(w.beats, nil, 0, &unix.SockaddrInet4{Addr: heartbeat().Addr().As4(), Port: port})
	}
	// No packet of ours passes the bridge table.
	if rules, _ := w.tables.bridge.Rules(w.tables.conn, "hold"); len(rules) == 1 && rules[0].Exprs.Equal(nft.Exprs{}.Queue(w.tables.queue)) {
		w.setAlive(w.tables.bridge, alive())
	}
}

// Retire comes before Close, so that other DNS need not wait for the last Beat to run out.
func (w *Watcher) Retire() {
	w.setAlive(w.tables.inet, nil)
	w.setAlive(w.tables.bridge, nil)
}

func (w *Watcher) setAlive(table nft.TableID, elements []nft.Element) {
	b := nft.Batch{Table: table}
	b.FlushSet(aliveSet().Name)
	b.EnsureElements(aliveSet().Name, elements)
	_ = b.Commit(w.tables.conn) // the table may be gone
}

// Target is one container address's part of a learnt set, or all of a shared one.
type Target struct {
	Set       *plan.Set
	Container netip.Addr
}

// Edit is a change to a Target. It may add what is there, and remove what is not.
type Edit struct {
	Target
	Add, Remove []netip.Addr
}

// ErrNoSet means that the rules are yet to be made, or were flushed.
var ErrNoSet = errors.New("the kernel lacks the set of learnt addresses")

// Commit makes all the edits, or none.
func (w *Watcher) Commit(edits ...Edit) error {
	b := nft.Batch{Table: nftables.Ours()}
	for _, e := range edits {
		set, removed := nftables.LearntElements(e.Set, e.Container, e.Remove...)
		_, added := nftables.LearntElements(e.Set, e.Container, e.Add...)
		b.EnsureElements(set, slices.Concat(added, removed))
		b.DeleteElements(set, removed)
	}
	if b.Empty() {
		return nil
	}
	err := b.Commit(w.tables.conn)
	if errors.Is(err, unix.ENOENT) {
		return ErrNoSet
	}
	return err
}

// Uses returns a number that changes with each new connection to an address.
func (w *Watcher) Uses(t Target, addr netip.Addr) uint64 {
	set, elements := nftables.LearntElements(t.Set, t.Container, addr)
	return nftables.Ours().Packets(w.tables.conn, set, elements[0].Key)
}
