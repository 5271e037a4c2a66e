package links

import (
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Renamed returns the link with the name that it has now. One that is gone keeps its last.
func (l Link) Renamed() Link {
	if now, err := ask(unix.SIOCGIFNAME, Link{Index: l.Index}); err == nil {
		l.Name = now.Name
	}
	return l
}

// IsBridgePort reports whether the link's frames go to a bridge.
func (l Link) IsBridgePort() bool {
	if l == (Link{}) {
		return false
	}
	link, err := netlink.LinkByIndex(int(l.Index))
	if err != nil || link.Attrs().MasterIndex == 0 {
		return false
	}
	master, err := netlink.LinkByIndex(link.Attrs().MasterIndex)
	return err == nil && master.Type() == "bridge"
}
