package dnshold

import (
	"encoding/binary"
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
	// The heartbeat's sockets. The second is -1 without CAP_NET_RAW.
	datagrams, frames int
}

// Watch takes the queue of a dataDir.
func Watch(dataDir string) (w *Watcher, err error) {
	w = &Watcher{tables: Open(&nfnetlink.Conn{}, dataDir)}
	if w.Queue, err = nfnetlink.OpenQueue(w.tables.queue); err != nil {
		return nil, err
	}
	const kind = unix.SOCK_DGRAM | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	w.frames, _ = unix.Socket(unix.AF_PACKET, kind, 0)
	if w.datagrams, err = unix.Socket(unix.AF_INET, kind, 0); err == nil {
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
	_, _ = unix.Close(w.datagrams), unix.Close(w.frames)
}

// Beat has every reply queued for the next few seconds. Where it fails, those for listed names still are.
func (w *Watcher) Beat() {
	if exists, _ := w.tables.inet.Exists(w.tables.conn); exists {
		// Our rule drops it, which is an error here.
		_ = unix.Sendto(w.datagrams, nil, 0, &unix.SockaddrInet4{Addr: heartbeat().Addr().As4(), Port: port})
	}
}

// BridgedAskers returns a few, if the bridge table can queue. It needs a BeatOn the bridge of any.
func (w *Watcher) BridgedAskers() (askers []netip.Addr) {
	const few = 4
	if queues, _ := w.tables.bridge.HasChain(w.tables.conn, beats); !queues {
		return nil
	}
	for _, f := range plan.Families() {
		elements, _ := w.tables.bridge.Elements(w.tables.conn, askerSet(f).Name) // the next beat tries again
		for _, e := range elements[:min(len(elements), few)] {
			askers = append(askers, e.Addr())
		}
	}
	return askers
}

// BeatOn is Beat for the bridge table, whose rule drops the frame ahead of each port.
func (w *Watcher) BeatOn(bridge uint32) {
	const length = 20 + udpHeader
	addr := heartbeat().Addr().AsSlice()
	packet := slices.Concat([]byte{0x45, 0, 0, length, 0, 0, 0, 0, 1, unix.IPPROTO_UDP, 0, 0}, addr, addr, nft.Port(port), nft.Port(port), []byte{0, udpHeader, 0, 0})
	protocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_IP))
	_ = unix.Sendto(w.frames, packet, 0, &unix.SockaddrLinklayer{Protocol: protocol, Ifindex: int(bridge), Halen: 6, Addr: [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}})
}

// Retire comes before Close, so that other DNS need not wait for the last Beat to run out.
func (w *Watcher) Retire() {
	for _, table := range []nft.TableID{w.tables.inet, w.tables.bridge} {
		b := nft.Batch{Table: table}
		b.FlushSet(aliveSet().Name)
		_ = b.Commit(w.tables.conn) // the table may be gone
	}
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
