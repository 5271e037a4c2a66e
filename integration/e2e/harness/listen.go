package harness

import (
	"net"

	"github.com/containernetworking/plugins/pkg/ns"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// Listen opens a TCP port on the host's own address. The caller closes it.
func (h *Host) Listen(port string) (listener net.Listener) {
	GinkgoHelper()
	Expect(ns.WithNetNSPath("/proc/"+h.pid()+"/ns/net", func(ns.NetNS) (err error) {
		listener, err = net.Listen("tcp4", net.JoinHostPort(h.Addr, port))
		return err
	})).To(Succeed())
	return listener
}

// TellSources has the host answer on [SourcePort] as the outside does.
func (h *Host) TellSources() {
	GinkgoHelper()
	listener := h.Listen(SourcePort)
	DeferCleanup(listener.Close)
	go acceptAll(listener, tellSource)
}
