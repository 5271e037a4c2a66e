package holder

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/netip"
	"time"

	"ip-masq/pkg/internal/linux/arp"
	"ip-masq/pkg/internal/linux/routing"
)

const (
	interval = time.Second
	// A former holder's announcement is put right at once, but a flood of them is not matched.
	shortestInterval = 50 * time.Millisecond
)

// claim is what an announcement says of its sender. Two holders hear each other,
// and just one must let go: the one whose Lease is longer ago.
type claim struct {
	// age is the milliseconds since the Lease was last known to be the sender's.
	age uint32
	mac [6]byte
}

// ageMark starts the padding of our announcements, and the age follows it.
const ageMark = "masq"

func (p *post) claim() claim {
	return claim{uint32(min(time.Since(p.confirmed).Milliseconds(), math.MaxUint32)), p.announcer.MAC}
}

func (c claim) padding() []byte { return binary.BigEndian.AppendUint32([]byte(ageMark), c.age) }

// claimIn takes another program's announcement for the newest. The next renewal of the Lease overrules it.
func claimIn(p *arp.Packet) claim {
	c := claim{mac: p.MAC}
	if age, ours := bytes.CutPrefix(p.Padding, []byte(ageMark)); ours && len(age) >= 4 {
		c.age = binary.BigEndian.Uint32(age)
	}
	return c
}

func (c claim) beats(other claim) bool {
	return cmp.Or(cmp.Compare(c.age, other.age), bytes.Compare(c.mac[:], other.mac[:])) < 0
}

// announce starts the announcements, unless they are going on.
func (h *Holder) announce(p *post, link int) (err error) {
	if p.announcer != nil {
		return nil
	}
	if p.announcer, err = arp.Open(link); err == nil {
		go h.attend(p, p.Addresses[0], p.announcer)
	}
	return err
}

func (p *post) fallSilent() {
	if p.announcer != nil {
		p.announcer.Close()
		p.announcer = nil
	}
}

// attend ends when conn is closed, or fails. Follow starts it again while the address is there.
func (h *Holder) attend(p *post, address netip.Addr, conn *arp.Conn) {
	// whileCurrent does nothing once the post has another announcer, or none.
	whileCurrent := func(act func() error) error {
		h.mu.Lock()
		defer h.mu.Unlock()
		if p.announcer != conn {
			return net.ErrClosed
		}
		return act()
	}
	var err error
	for last, pause := (time.Time{}), interval; err == nil; {
		if time.Since(last) >= pause {
			last, pause = time.Now(), interval
			err = whileCurrent(p.tell)
			continue
		}
		var heard *arp.Packet
		heard, err = conn.From(address, last.Add(pause))
		if heard != nil {
			// Even its requests lead the hosts that get them astray.
			pause = shortestInterval
			err = whileCurrent(func() error { return h.hear(p, heard) })
		}
	}
	_ = whileCurrent(func() error { // it was stopped on purpose otherwise
		h.Log.Warn("cannot announce the floating address", "gateway", p.Gateway, "error", err)
		p.fallSilent()
		return nil
	})
}

// tell announces only what the node still has.
func (p *post) tell() error {
	present, err := routing.ListAddresses()
	if err != nil {
		return err
	}
	if _, found := present.Held(p.Addresses[0]); !found {
		return errors.New("it has been taken off its link")
	}
	err = p.announcer.Announce(p.Addresses[0], p.claim().padding())
	for _, addr := range p.Addresses[1:] {
		if held, found := present.Held(addr); found {
			// It fails while the link's own address is tentative, and the next one will do.
			_ = arp.Advertise(addr, held.Link)
		}
	}
	return err
}

func (h *Holder) hear(p *post, heard *arp.Packet) error {
	theirs := claimIn(heard)
	if !heard.IsAnnouncementOf(p.Addresses[0]) || !theirs.beats(p.claim()) {
		return nil
	}
	p.outvoted = time.Now().Add(-time.Duration(theirs.age) * time.Millisecond)
	if err := h.leave(p, net.HardwareAddr(heard.MAC[:]).String()+" announces it"); err != nil {
		h.Log.Error("two nodes have the floating address", "gateway", p.Gateway, "error", err)
	}
	return net.ErrClosed
}
