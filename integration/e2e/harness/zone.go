package harness

import (
	"io"

	"github.com/containernetworking/plugins/pkg/ns"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// ServeZone runs a [lab.Zone] on one of the outside's addresses. The listeners answer on each IPv4 address that it gives out.
func (o *Outside) ServeZone(addr string) {
	GinkgoHelper()
	o.Run("ip", "route", "add", "local", lab.ZoneV4, "dev", "lo")
	var sockets []io.Closer
	Expect(o.netns.Do(func(ns.NetNS) (err error) {
		sockets, err = new(lab.Zone).Listen(addr)
		return err
	})).To(Succeed())
	for _, socket := range sockets {
		DeferCleanup(socket.Close)
	}
}
