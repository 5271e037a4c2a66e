// Package links asks the node's network stack for signs of a container's life.
package links

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Stack is what is asked of the node's network stack about containers.
type Stack interface {
	// Namespace returns the inode of the caller's network namespace, or 0.
	Namespace() uint64
	// Gone reports whether a link is known to exist no more.
	Gone(Link) bool
	Census() Census
	// Direct returns the link on which the node looks for an address with no
	// gateway between, or 0.
	Direct(netip.Addr) int
	// Answering asks once, and returns those addresses that answer.
	Answering([]netip.Addr) map[netip.Addr]bool
	// Relay names the link to a user-space network stack, if that is the node's only way out.
	Relay() string
	// ForgetNeighbour drops what the node has cached of an address's holder.
	ForgetNeighbour(netip.Addr)
}

// Kernel is the real Stack.
type Kernel struct{}

// Namespace implements Stack.
func (Kernel) Namespace() uint64 {
	var stat unix.Stat_t
	_ = unix.Stat("/proc/self/ns/net", &stat)
	return stat.Ino
}

// Link is a network interface in the node's namespace.
type Link struct {
	Name  string `json:"name"`
	Index uint32 `json:"index"`
}

// ask uses an ioctl, which unlike netlink does not queue behind the plugins
// that are making links for other containers.
func ask(operation uint, link Link) (Link, error) {
	request, err := unix.NewIfreq(link.Name)
	if err != nil {
		return Link{}, err
	}
	request.SetUint32(link.Index)
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return Link{}, err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.IoctlIfreq(fd, operation, request); err != nil {
		return Link{}, err
	}
	return Link{Name: request.Name(), Index: request.Uint32()}, nil
}

// Find returns the link of that name, or the zero Link.
func Find(name string) Link {
	link, _ := ask(unix.SIOCGIFINDEX, Link{Name: name})
	return link
}

// Gone implements Stack. It goes by the index: a link may be renamed, and some
// network plugins give a pod's next veth the name of its last.
func (Kernel) Gone(l Link) bool {
	_, err := ask(unix.SIOCGIFNAME, Link{Index: l.Index})
	return l != Link{} && errors.Is(err, unix.ENODEV)
}

// FindVeth returns the veth of that name, or the zero Link.
func FindVeth(name string) Link {
	link, err := netlink.LinkByName(name)
	if err != nil || link.Type() != "veth" {
		return Link{}
	}
	return Link{Name: name, Index: uint32(link.Attrs().Index)}
}

// Toward returns the name of the link by which the node reaches addr, or "".
func Toward(addr netip.Addr) string {
	routes, err := netlink.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 {
		return ""
	}
	link, _ := ask(unix.SIOCGIFNAME, Link{Index: uint32(routes[0].LinkIndex)})
	return link.Name
}

// IsLocal reports whether the node holds addr.
func IsLocal(addr netip.Addr) bool {
	routes, err := netlink.RouteGet(net.IP(addr.AsSlice()))
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
