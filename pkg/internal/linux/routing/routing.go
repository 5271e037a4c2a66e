// Package routing keeps our tunnels, routes and routing rules, and
// touches no others.
//
// vishvananda/netlink has no neighbour tables or device settings, hides what a
// routing rule does, and lists by dumping everything, so those requests are made here.
package routing

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// What is ours is known by these numbers. It also has the protocol "kernel",
// without which systemd-networkd would delete it as foreign.
const (
	FirstTable, LastTable = 269_000, 269_999

	protocol = unix.RTPROT_KERNEL
)

// Goal is all that should be there.
type Goal struct {
	// One of DevicePrefixes and a number make the name of each device of ours.
	DevicePrefixes []string
	Devices        []Device
	Routes         []Route
	// Copies fill tables with the node's own routes by an interface.
	Copies []Copy
	Rules  []Rule
}

// Diff names each way in which the kernel differs. Unless it is thorough it looks
// for no stray device or table, since that means listing the node's.
func (g Goal) Diff(thorough bool) ([]string, error) {
	p := pass{goal: g, thorough: thorough}
	err := p.run()
	return p.faults, err
}

// Apply makes the kernel agree, and leaves alone what does already.
func (g Goal) Apply() error { return (&pass{goal: g, thorough: true, apply: true}).run() }

// pass is one walk over the goal. Each step reads after the last has written,
// since the kernel deletes what depends on a device that goes.
type pass struct {
	goal            Goal
	thorough, apply bool
	socket          socket
	// links holds the index of each of the goal's devices that exists.
	links  map[string]int
	faults []string
	errs   []error
}

func (p *pass) run() (err error) {
	if p.socket, err = open(); err != nil {
		return err
	}
	defer p.socket.Close()
	p.links = map[string]int{}
	for _, step := range []func() error{p.strayDevices, p.devices, p.routes, p.rules} {
		p.errs = append(p.errs, step())
	}
	return errors.Join(p.errs...)
}

// mend notes a fault, and mends it if that is what the pass is for.
func (p *pass) mend(fault string, change func() error) {
	p.faults = append(p.faults, fault)
	if !p.apply {
		return
	}
	if err := change(); err != nil {
		p.errs = append(p.errs, fmt.Errorf("%s, and the kernel refuses the change: %w", fault, err))
	}
}

// attrs has rtnetlink's form too, but there numbers are in the host's order.
type attrs = nfnetlink.Attrs

func putNumber(a attrs, kind uint16, n uint32) attrs { return a.Put(kind, nl.Uint32Attr(n)) }

func number(a attrs) uint32 {
	if len(a) < 4 {
		return 0
	}
	return binary.NativeEndian.Uint32(a)
}

func address(a attrs) netip.Addr {
	addr, _ := netip.AddrFromSlice(a)
	return addr
}

func familyOf(addr netip.Addr) uint8 {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// socket has strict checking, so the kernel filters its dumps.
type socket struct{ *nl.SocketHandle }

func open() (socket, error) {
	s, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return socket{}, fmt.Errorf("opening a netlink socket: %w", err)
	}
	// A kernel that lacks it has no nexthops either, and so gets no goal.
	_ = unix.SetsockoptInt(s.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1)
	return socket{&nl.SocketHandle{Socket: s}}, nil
}

// ask sends a request, and asks again for a dump that a change cut into.
func (s socket) ask(operation, flags int, header []byte, rest attrs) (replies [][]byte, err error) {
	const attempts = 10
	for range attempts {
		request := nl.NewNetlinkRequest(operation, flags)
		request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: s.SocketHandle}
		request.AddRawData(append(header[:len(header):len(header)], rest...))
		if replies, err = request.Execute(unix.NETLINK_ROUTE, 0); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return replies, err
}

func (s socket) replace(operation int, header []byte, rest attrs) error {
	_, err := s.ask(operation, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK, header, rest)
	return err
}

// change succeeds too if what it deletes has gone with something else.
func (s socket) change(operation int, header []byte, rest attrs) error {
	_, err := s.ask(operation, unix.NLM_F_ACK, header, rest)
	if errors.Is(err, unix.ESRCH) || operation == unix.RTM_DELNEXTHOP && errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}
