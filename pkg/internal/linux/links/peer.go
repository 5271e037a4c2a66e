package links

import (
	"fmt"
	"os"

	"github.com/vishvananda/netlink"

	"ip-masq/pkg/internal/linux/netns"
)

// PeerOf returns the node's end of a veth in the network namespace at a path.
func PeerOf(namespacePath, ifName string) (Link, error) {
	namespace, err := os.Open(namespacePath)
	if err != nil {
		return Link{}, err
	}
	defer func() { _ = namespace.Close() }()
	var far netlink.Link
	err = netns.Do(namespace, func() (err error) {
		far, err = netlink.LinkByName(ifName)
		return err
	})
	if err != nil {
		return Link{}, fmt.Errorf("looking for %q in %s: %w", ifName, namespacePath, err)
	}
	peer := Link{Index: uint32(far.Attrs().ParentIndex)}.Renamed()
	if far.Type() != "veth" || peer.Name == "" {
		return Link{}, fmt.Errorf("%q in %s is not a veth to this node", ifName, namespacePath)
	}
	return peer, nil
}
