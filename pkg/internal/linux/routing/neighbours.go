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

// Neighbour is a next hop with a fixed MAC, or an address that the kernel itself keeps
// probing. That goes on only while netfilter keeps the answers from it.
type Neighbour struct {
	Addr   netip.Addr
	Probed bool
	MAC    [6]byte
}

// From linux/neighbour.h.
const (
	setNeighbourTable                         = 67
	tableName, tableParameters                = 1, 6
	forLink, retransmit, unicasts, broadcasts = 1, 5, 10, 11
)

// probeOften makes a link ask for a neighbour twice a second.
func (s socket) probeOften(link int, neighbour netip.Addr) error {
	name := "arp_cache"
	if neighbour.Is6() {
		name = "ndisc_cache"
	}
	const milliseconds = 500
	parameters := putNumber(nil, forLink, uint32(link)).Put(retransmit, binary.NativeEndian.AppendUint64(nil, milliseconds))
	// The kernel starts on a failed neighbour only every 5 s, so it must never give up.
	const endless = 1 << 29
	parameters = putNumber(putNumber(parameters, broadcasts, endless), unicasts, endless)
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
		_ = netlink.NeighDel(entry) // there may be none; one that is resolved would stay so
		// Unless it is external too, it is collected.
		entry = &netlink.Neigh{LinkIndex: link, IP: n.Addr.AsSlice(), Flags: netlink.NTF_EXT_LEARNED, FlagsExt: netlink.NTF_EXT_MANAGED}
	}
	return netlink.NeighSet(entry)
}

func isManaged(got netlink.Neigh) bool {
	return got.Flags&netlink.NTF_EXT_LEARNED != 0 && got.FlagsExt&netlink.NTF_EXT_MANAGED != 0
}

func (n Neighbour) is(got netlink.Neigh) bool {
	if n.Probed {
		return isManaged(got) && got.State&(netlink.NUD_INCOMPLETE|netlink.NUD_PROBE) != 0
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
