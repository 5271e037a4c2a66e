package links

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// FarName returns the name of the veth's other end, in its own namespace.
func (v Veth) FarName() (string, error) {
	near, err := netlink.LinkByIndex(v.Index)
	if err != nil {
		return "", fmt.Errorf("reading the link %s: %w", v.Name, err)
	}
	which := nl.NewIfInfomsg(unix.AF_UNSPEC)
	which.Index = int32(near.Attrs().ParentIndex)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK)
	request.AddData(which)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(v.Far))))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	for _, reply := range replies {
		far, unread := netlink.LinkDeserialize(nil, reply)
		if unread == nil {
			return far.Attrs().Name, nil
		}
		err = errors.Join(err, unread)
	}
	return "", fmt.Errorf("reading the other end of %s: %w", v.Name, err)
}
