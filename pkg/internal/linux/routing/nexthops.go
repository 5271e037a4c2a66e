package routing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Nexthop is a neighbour on one of our devices, or a group of nexthops that
// stand earlier in the goal. A group skips those whose neighbour is silent.
type Nexthop struct {
	ID      uint32
	Device  string
	Via     netip.Addr
	Members []Member
}

// Member is one of a group. Its Weight is from 1 to 256.
type Member struct {
	ID     uint32
	Weight int
}

func nexthopHeader(family, protocol uint8) []byte { return []byte{family, 0, protocol, 0, 0, 0, 0, 0} }

func (n Nexthop) encode(link int) (header []byte, rest attrs) {
	rest = putNumber(nil, unix.NHA_ID, n.ID)
	if n.Members == nil {
		return nexthopHeader(familyOf(n.Via), protocol), putNumber(rest, unix.NHA_OIF, uint32(link)).Put(unix.NHA_GATEWAY, n.Via.AsSlice())
	}
	var group []byte
	for _, m := range n.Members {
		group = append(binary.NativeEndian.AppendUint32(group, m.ID), byte(m.Weight-1), 0, 0, 0)
	}
	return nexthopHeader(unix.AF_UNSPEC, protocol), rest.Put(unix.NHA_GROUP, group)
}

func sameNexthop(a, b attrs) bool {
	for _, kind := range []uint16{unix.NHA_OIF, unix.NHA_GATEWAY, unix.NHA_GROUP} {
		if !bytes.Equal(a.Get(kind), b.Get(kind)) {
			return false
		}
	}
	return true
}

func (p *pass) nexthops() error {
	blank := nexthopHeader(unix.AF_UNSPEC, 0)
	replies, err := p.socket.ask(unix.RTM_GETNEXTHOP, unix.NLM_F_DUMP, blank, nil)
	if errors.Is(err, unix.EOPNOTSUPP) && len(p.goal.Nexthops) == 0 {
		return nil
	}
	if err != nil {
		return fmt.Errorf("listing nexthops: %w", err)
	}
	ours := map[uint32]attrs{}
	for _, m := range replies {
		found := attrs(m[len(blank):])
		if id := number(found.Get(unix.NHA_ID)); id >= FirstNexthop && id <= LastNexthop {
			ours[id] = found
		}
	}
	for _, want := range p.goal.Nexthops {
		if header, rest := want.encode(p.links[want.Device]); !sameNexthop(ours[want.ID], rest) {
			p.mend(fmt.Sprintf("nexthop %d is missing or changed", want.ID), func() error { return p.socket.replace(unix.RTM_NEWNEXTHOP, header, rest) })
		}
		delete(ours, want.ID)
	}
	for id := range ours {
		p.mend(fmt.Sprintf("nexthop %d is left over", id), func() error {
			return p.socket.change(unix.RTM_DELNEXTHOP, blank, putNumber(nil, unix.NHA_ID, id))
		})
	}
	return nil
}
