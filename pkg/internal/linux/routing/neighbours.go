package routing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Neighbour is a next hop that the kernel itself keeps probing, or one with a fixed MAC.
type Neighbour struct {
	Addr   netip.Addr
	Probed bool
	MAC    [6]byte
}

// From linux/neighbour.h.
const (
	setNeighbourTable                                                     = 67
	tableName, tableParameters                                            = 1, 6
	forLink, baseReachable, retransmit, firstDelay, broadcasts, queueSize = 1, 4, 5, 7, 11, 16
)

// probeOften makes a link notice within about two seconds that a neighbour is silent.
func (s socket) probeOften(link int, neighbour netip.Addr) error {
	name := "arp_cache"
	if neighbour.Is6() {
		name = "ndisc_cache"
	}
	milliseconds := func(n uint64) []byte { return binary.NativeEndian.AppendUint64(nil, n) }
	parameters := putNumber(nil, forLink, uint32(link)).
		Put(baseReachable, milliseconds(800)).Put(firstDelay, milliseconds(200)).Put(retransmit, milliseconds(300))
	// The kernel starts on a failed neighbour only every 5 s, so it must never give
	// up once it has. Packets then wait without end, so only a few may.
	parameters = putNumber(putNumber(parameters, broadcasts, 1<<30), queueSize, 16<<10)
	return s.change(setNeighbourTable, []byte{familyOf(neighbour), 0, 0, 0}, attrs{}.PutText(tableName, name).Nest(tableParameters, parameters))
}

// neighbour returns the zero value if there is no entry.
func (s socket) neighbour(link int, addr netip.Addr) (netlink.Neigh, error) {
	header := netlink.Ndmsg{Family: familyOf(addr), Index: uint32(link)}
	replies, err := s.ask(unix.RTM_GETNEIGH, 0, header.Serialize(), attrs{}.Put(unix.NDA_DST, addr.AsSlice()))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) {
		return netlink.Neigh{}, nil
	}
	if err != nil {
		return netlink.Neigh{}, fmt.Errorf("looking up the neighbour %s: %w", addr, err)
	}
	found, err := netlink.NeighDeserialize(replies[0])
	if err != nil {
		return netlink.Neigh{}, err
	}
	return *found, nil
}

func (n Neighbour) set(link int) error {
	entry := &netlink.Neigh{LinkIndex: link, IP: n.Addr.AsSlice(), State: netlink.NUD_PERMANENT, HardwareAddr: n.MAC[:]}
	if n.Probed {
		// Unless it is external too, a dead one is collected, and traffic returns to it.
		entry = &netlink.Neigh{LinkIndex: link, IP: n.Addr.AsSlice(), Flags: netlink.NTF_EXT_LEARNED, FlagsExt: netlink.NTF_EXT_MANAGED}
	}
	return netlink.NeighSet(entry)
}

func (n Neighbour) is(got netlink.Neigh) bool {
	if n.Probed {
		return got.Flags&netlink.NTF_EXT_LEARNED != 0 && got.FlagsExt&netlink.NTF_EXT_MANAGED != 0
	}
	return got.State == netlink.NUD_PERMANENT && bytes.Equal(got.HardwareAddr, n.MAC[:])
}

func (p *pass) neighbours(d Device, link int) error {
	for _, want := range d.Neighbours {
		got, err := p.socket.neighbour(link, want.Addr)
		if err != nil {
			return err
		}
		if !want.is(got) {
			p.mend(fmt.Sprintf("device %s has lost the neighbour %s", d.Name, want.Addr), func() error { return want.set(link) })
		}
	}
	return nil
}

// Answers reports whether routes would use a probed neighbour now. With wake, the
// probing of one that has just failed starts again at once.
func Answers(device string, addr netip.Addr, wake bool) (bool, error) {
	s, err := open()
	if err != nil {
		return false, err
	}
	defer s.Close()
	l, err := s.link(device)
	if l == nil || err != nil {
		return false, err
	}
	got, err := s.neighbour(l.Attrs().Index, addr)
	if wake && got.State == netlink.NUD_FAILED {
		err = Neighbour{Addr: addr, Probed: true}.set(l.Attrs().Index)
	}
	return got.State&(netlink.NUD_REACHABLE|netlink.NUD_STALE|netlink.NUD_DELAY|netlink.NUD_PROBE) != 0, err
}
