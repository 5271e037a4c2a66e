package links

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Census is the addresses held at the far end of each of the node's veths. It
// does not see a container that has no veth, as on macvlan.
type Census struct {
	// Fault says why there is no census. Veths is known without one too.
	Fault error
	// Veths holds those that lead to another namespace, by index.
	Veths map[int]Veth
	// Holders lists the namespaces that hold each global address.
	Holders map[netip.Addr][]Namespace
	// Bridges holds the index of each bridge, by name.
	Bridges map[string]int
}

// Namespace is the node's number for another network namespace.
type Namespace int

// Veth is the node's end of a link to another namespace.
type Veth struct {
	Index int
	Name  string
	// Bridge is the index of the link that it is a port of, or 0.
	Bridge int
	Far    Namespace
	// Empty is set if the far namespace is unreadable or has no global address.
	// A VM's looks so, and that of a container in the middle of its ADD.
	Empty bool
}

// On reports whether a packet that is sent out by a link may reach v.
func (v Veth) On(link int) bool { return link != 0 && (v.Index == link || v.Bridge == link) }

// ErrNoCensus means that the kernel cannot be asked about other namespaces.
var ErrNoCensus = errors.New("this kernel cannot list other namespaces' addresses, which takes Linux 4.20")

// errDying marks a veth whose namespace the kernel is taking down.
var errDying = errors.New("the namespace is going")

// Census implements Stack. It waits a little for a namespace that is going,
// since until its veth has gone too that container would count as alive.
func (Kernel) Census() Census {
	const attempts, pause = 20, 25 * time.Millisecond
	for attempt := 1; ; attempt++ {
		c, settled := takeCensus()
		if settled || attempt == attempts {
			return c
		}
		time.Sleep(pause)
	}
}

func takeCensus() (c Census, settled bool) {
	c = Census{Holders: map[netip.Addr][]Namespace{}}
	// The kernel's own list of namespaces comes back incomplete, with no error.
	all, err := netlink.LinkList()
	if err != nil {
		c.Fault = fmt.Errorf("listing the node's links: %w", err)
		return c, !errors.Is(err, netlink.ErrDumpInterrupted)
	}
	c.noteLinks(all)
	socket, err := strictSocket()
	if err != nil {
		c.Fault = err
		return c, !slices.ContainsFunc(all, func(l netlink.Link) bool { return c.Veths[l.Attrs().Index].Far < 0 })
	}
	defer socket.Close()

	settled = true
	empty := map[Namespace]bool{}
	for index, veth := range c.Veths {
		if _, counted := empty[veth.Far]; !counted {
			addrs, err := addressesIn(socket, veth.Far)
			settled = settled && !errors.Is(err, errDying) && !errors.Is(err, netlink.ErrDumpInterrupted)
			empty[veth.Far] = err != nil || len(addrs) == 0
			for _, addr := range addrs {
				c.Holders[addr] = append(c.Holders[addr], veth.Far)
			}
		}
		veth.Empty = empty[veth.Far]
		c.Veths[index] = veth
	}
	return c, settled
}

func (c *Census) noteLinks(all []netlink.Link) {
	c.Veths, c.Bridges = map[int]Veth{}, map[string]int{}
	peers := make(map[int]int, len(all))
	for _, link := range all {
		peers[link.Attrs().Index] = link.Attrs().ParentIndex
	}
	for _, link := range all {
		a := link.Attrs()
		// A peer in a namespace that is going has no number either.
		peerIsHere := a.NetNsID < 0 && a.ParentIndex != a.Index && peers[a.ParentIndex] == a.Index
		switch {
		case link.Type() == "bridge":
			c.Bridges[a.Name] = a.Index
		case link.Type() == "veth" && !peerIsHere:
			far := Namespace(a.NetNsID)
			if far < 0 {
				far = Namespace(-a.Index)
			}
			c.Veths[a.Index] = Veth{Index: a.Index, Name: a.Name, Bridge: a.MasterIndex, Far: far}
		}
	}
}

// strictSocket refuses a kernel without strict checking, which would ignore
// the target of a request and answer with the node's own addresses.
func strictSocket() (*nl.SocketHandle, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("opening a netlink socket: %w", err)
	}
	if unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1) != nil {
		socket.Close()
		return nil, ErrNoCensus
	}
	return &nl.SocketHandle{Socket: socket}, nil
}

func addressesIn(socket *nl.SocketHandle, far Namespace) ([]netip.Addr, error) {
	if far < 0 {
		return nil, errDying
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: socket}
	request.AddData(nl.NewIfAddrmsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFA_TARGET_NETNSID, nl.Uint32Attr(uint32(far))))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR)
	if errors.Is(err, unix.EINVAL) {
		return nil, errDying
	}
	var addrs []netip.Addr
	for _, reply := range replies {
		if addr := addressIn(reply); addr.IsValid() && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}

// addressIn returns the zero Addr unless the reply names a global address. It
// prefers IFA_LOCAL: beside that, IFA_ADDRESS is the peer's.
func addressIn(reply []byte) (addr netip.Addr) {
	attrs, _ := nl.ParseRouteAttrAsMap(reply[min(len(reply), unix.SizeofIfAddrmsg):])
	for _, kind := range []uint16{unix.IFA_ADDRESS, unix.IFA_LOCAL} {
		if found, ok := netip.AddrFromSlice(attrs[kind].Value); ok {
			addr = found
		}
	}
	// An IPv4 link-local address is never automatic, and some networks hand them out.
	if addr.IsLoopback() || addr.IsMulticast() || addr.Is6() && addr.IsLinkLocalUnicast() {
		return netip.Addr{}
	}
	return addr
}

// VethTo returns the veth by which the node routes an address straight to the
// namespace that holds it, or the zero Link.
func VethTo(addr netip.Addr) Link {
	link, err := netlink.LinkByIndex(Kernel{}.Direct(addr))
	if err != nil || link.Type() != "veth" {
		return Link{}
	}
	socket, err := strictSocket()
	if err != nil {
		return Link{}
	}
	defer socket.Close()
	if held, _ := addressesIn(socket, Namespace(link.Attrs().NetNsID)); !slices.Contains(held, addr) {
		return Link{}
	}
	return Link{Name: link.Attrs().Name, Index: uint32(link.Attrs().Index)}
}
