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
func (l Link) IsBridgePort() bool { return l.Bridge() != "" }

// Bridge names the bridge that the link is a port of, or gives "".
func (l Link) Bridge() string {
	if l == (Link{}) {
		return ""
	}
	link, err := netlink.LinkByIndex(int(l.Index))
	if err != nil || link.Attrs().MasterIndex == 0 {
		return ""
	}
	master, err := netlink.LinkByIndex(link.Attrs().MasterIndex)
	if err != nil || master.Type() != "bridge" {
		return ""
	}
	return master.Attrs().Name
}
