package links

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// A container's kernel answers within microseconds; a VM's takes longer.
	answerWait = 150 * time.Millisecond
	answerPoll = 10 * time.Millisecond
	// Half of the kernel's default limit on neighbours.
	askAtOnce = 512
)

// Answering returns those addresses that answer ARP or neighbour discovery on
// one of the node's links. An address that cannot be asked counts as answering.
//
// The kernel does the asking, so this needs no raw socket.
func (Kernel) Answering(addrs []netip.Addr) map[netip.Addr]bool {
	answering := map[netip.Addr]bool{}
	for chunk := range slices.Chunk(addrs, askAtOnce) {
		before, err := neighbours()
		var asked []neighbour
		for _, addr := range chunk {
			n, onLink, routeErr := onLink(addr)
			switch {
			case routeErr == nil && !onLink:
			case routeErr != nil, err != nil, before[n]&netlink.NUD_PERMANENT != 0, n.solicit() != nil:
				answering[addr] = true
			default:
				asked = append(asked, n)
			}
		}
		for _, n := range await(asked, answering) {
			// Left behind, it would hold up the address's next owner for a second.
			_ = netlink.NeighDel(n.entry())
		}
	}
	return answering
}

// Direct implements Stack.
func (Kernel) Direct(addr netip.Addr) int {
	n, _, _ := onLink(addr)
	return n.link
}

// ForgetNeighbour implements Stack.
func (Kernel) ForgetNeighbour(addr netip.Addr) {
	n, asksByARP, _ := onLink(addr)
	if !asksByARP {
		return
	}
	known, _ := netlink.NeighList(n.link, netlink.FAMILY_ALL)
	for _, entry := range known {
		// A permanent one is a network plugin's, and no cache.
		if entry.IP.Equal(addr.AsSlice()) && entry.State&netlink.NUD_PERMANENT == 0 {
			_ = netlink.NeighDel(n.entry()) // it may just have expired
		}
	}
}

type neighbour struct {
	addr netip.Addr
	link int
}

func (n neighbour) entry() *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: n.link, IP: n.addr.AsSlice()}
}

func onLink(addr netip.Addr) (neighbour, bool, error) {
	routes, err := netlink.RouteGet(addr.AsSlice())
	// These are the answers of no route and of a route that refuses.
	for _, unreachable := range []error{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL, unix.EACCES} {
		if errors.Is(err, unreachable) {
			return neighbour{}, false, nil
		}
	}
	if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST || routes[0].Gw != nil || routes[0].Via != nil {
		return neighbour{}, false, err
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return neighbour{}, false, err
	}
	return neighbour{addr, link.Attrs().Index}, link.Attrs().RawFlags&unix.IFF_NOARP == 0, nil
}

// solicit first drops the cached answer, which may outlive a container by 30 s.
func (n neighbour) solicit() error {
	if err := netlink.NeighDel(n.entry()); err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	use := n.entry()
	use.Flags = netlink.NTF_USE
	return netlink.NeighSet(use)
}

// await notes the neighbours that answer in time, and returns the rest.
func await(asked []neighbour, answering map[netip.Addr]bool) []neighbour {
	const resolved = netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE
	deadline := time.Now().Add(answerWait)
	for len(asked) > 0 {
		// Look once more after the deadline, in case we were not scheduled.
		last := time.Now().After(deadline)
		states, err := neighbours()
		asked = slices.DeleteFunc(asked, func(n neighbour) bool {
			if states[n]&resolved != 0 || last && err != nil {
				answering[n.addr] = true
			}
			return answering[n.addr]
		})
		if last || len(asked) == 0 {
			break
		}
		time.Sleep(answerPoll)
	}
	return asked
}

func neighbours() (map[neighbour]int, error) {
	list, err := netlink.NeighList(0, netlink.FAMILY_ALL)
	states := make(map[neighbour]int, len(list))
	for _, entry := range list {
		addr, _ := netip.AddrFromSlice(entry.IP)
		states[neighbour{addr.Unmap(), entry.LinkIndex}] = entry.State
	}
	return states, err
}
