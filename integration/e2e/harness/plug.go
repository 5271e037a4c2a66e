package harness

import (
	"context"
	"fmt"
	"net"

	"github.com/containernetworking/plugins/pkg/ns"
	. "github.com/onsi/ginkgo/v2"
)

// PowerOff ends the host with no word to anyone. Its link goes first, since the kernel
// would keep that answering for a while.
func (h *Host) PowerOff() {
	GinkgoHelper()
	h.outside.Run("ip", "link", "set", fmt.Sprintf("host%d-%d", h.number, h.boots), "down")
	h.powerOff()
}

// DialFrom connects to a literal address from the network namespace that has a path in the host.
func (h *Host) DialFrom(ctx context.Context, netns, address string) (conn net.Conn, err error) {
	err = ns.WithNetNSPath("/proc/"+h.pid()+"/root"+netns, func(ns.NetNS) error {
		conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
		return err
	})
	return conn, err
}
