// Package links asks the node's network stack for signs of a container's life.
package links

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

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

// Gone reports whether the link is known to exist no more, renamed or remade.
func (l Link) Gone() bool {
	if l == (Link{}) {
		return false
	}
	if _, err := ask(unix.SIOCGIFINDEX, l); !errors.Is(err, unix.ENODEV) {
		return false
	}
	_, err := ask(unix.SIOCGIFNAME, l)
	return errors.Is(err, unix.ENODEV)
}

// HasPeer reports whether the link is still there as a veth, which it can only
// be while the namespace at its other end exists.
func (l Link) HasPeer() bool {
	if l == (Link{}) {
		return false
	}
	link, err := netlink.LinkByIndex(int(l.Index))
	return err == nil && link.Type() == "veth" && link.Attrs().Name == l.Name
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
