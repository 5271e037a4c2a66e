package harness

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// The outside's addresses. Each has both listeners.
const (
	Gateway   = "192.0.2.1" // on the hosts' segment
	Gateway6  = "2001:db8::1"
	Intranet  = "10.240.0.1" // for specs to exempt
	Intranet6 = "fd00:240::1"
	Partner   = "10.128.0.1" // a second private range
	Internet  = "203.0.113.1"
	Internet6 = "2001:db8:113::1"
)

// The listeners' TCP ports.
const (
	// SourcePort answers with one line, the client's address, and hangs up.
	SourcePort = "9000"
	// StreamPort answers each line with the client's address, and stays open.
	StreamPort = "9001"
)

const (
	segmentBridge = "segment"
	dialTimeout   = 3 * time.Second
)

// Outside is the rest of the world: one Ethernet segment, 192.0.2.0/24, and
// the router on it.
type Outside struct {
	netns ns.NetNS
	hosts int
}

// NewOutside makes an outside with no hosts yet.
func NewOutside() *Outside {
	GinkgoHelper()
	Expect(os.Geteuid()).To(BeZero(), "throwaway hosts need root; `make e2e` uses sudo")
	netns, err := ns.TempNetNS()
	Expect(err).NotTo(HaveOccurred())
	DeferCleanup(netns.Close)

	o := &Outside{netns: netns}
	o.Run("ip", "link", "set", "lo", "up")
	// A bridge without an address of its own changes it as ports come and go.
	o.Run("ip", "link", "add", segmentBridge, "address", "02:00:00:00:00:01", "up", "type", "bridge", "mcast_snooping", "0")
	o.Run("ip", "address", "add", Gateway+"/24", "dev", segmentBridge)
	o.Run("ip", "address", "add", Gateway6+"/64", "dev", segmentBridge, "nodad")
	for _, addr := range []string{Intranet, Intranet6, Partner, Internet, Internet6} {
		o.AddAddress(addr)
	}
	o.listen(SourcePort, tellSource)
	o.listen(StreamPort, func(conn net.Conn) {
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			tellSource(conn)
		}
	})
	return o
}

// AddAddress makes the listeners answer on one more address.
func (o *Outside) AddAddress(addr string) {
	GinkgoHelper()
	o.Run("ip", "address", "add", addr, "dev", "lo")
}

// Route sends a container range to a host. Without it, a container that keeps
// its address gets no answer.
func (o *Outside) Route(cidr string, via NextHop) {
	GinkgoHelper()
	o.Run("ip", "route", "replace", cidr, "via", via.addressFor(netip.MustParsePrefix(cidr)))
}

// NextHop is a [Host] or a [Guest].
type NextHop interface {
	addressFor(netip.Prefix) string
}

// Run runs one of the machine's programs in the outside's network namespace.
func (o *Outside) Run(program string, args ...string) string {
	GinkgoHelper()
	var out []byte
	err := o.netns.Do(func(ns.NetNS) (err error) {
		out, err = exec.Command(program, args...).CombinedOutput()
		return err
	})
	Expect(err).NotTo(HaveOccurred(), "outside: %s %v: %s", program, args, out)
	return strings.TrimSpace(string(out))
}

// DialContext connects from the outside to a literal address. A host sees the
// client as [Gateway]. It fits http.Transport.
func (o *Outside) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = o.netns.Do(func(ns.NetNS) error {
		conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Fetch connects to a TCP port and returns what the server says before it
// hangs up.
func (o *Outside) Fetch(addr, port string) (string, error) {
	conn, err := o.DialContext(context.Background(), "tcp", net.JoinHostPort(addr, port))
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(dialTimeout)); err != nil {
		return "", err
	}
	answer, err := io.ReadAll(conn)
	return strings.TrimSpace(string(answer)), err
}

// FetchUDP sends one line to a UDP port, and returns the first answer.
func (o *Outside) FetchUDP(addr, port string) (string, error) {
	conn, err := o.DialContext(context.Background(), "udp", net.JoinHostPort(addr, port))
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	// The server forks for each answer, which takes its time under emulation.
	if err := conn.SetDeadline(time.Now().Add(5 * dialTimeout)); err != nil {
		return "", err
	}
	if _, err := fmt.Fprintln(conn); err != nil {
		return "", err
	}
	answer, err := bufio.NewReader(conn).ReadString('\n')
	return strings.TrimSpace(answer), err
}

func (o *Outside) listen(port string, serve func(net.Conn)) {
	GinkgoHelper()
	for _, network := range []string{"tcp4", "tcp6"} {
		var listener net.Listener
		Expect(o.netns.Do(func(ns.NetNS) (err error) {
			listener, err = net.Listen(network, ":"+port)
			return err
		})).To(Succeed())
		DeferCleanup(listener.Close)
		go acceptAll(listener, serve)
	}
}

func acceptAll(listener net.Listener, serve func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			serve(conn)
			_ = conn.Close()
		}()
	}
}

func tellSource(conn net.Conn) {
	_, _ = fmt.Fprintln(conn, netip.MustParseAddrPort(conn.RemoteAddr().String()).Addr())
}
