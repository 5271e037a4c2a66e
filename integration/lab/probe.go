package lab

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"
)

// The protocols of a Flow.
const (
	TCP = "tcp"
	UDP = "udp"
)

// Flow is a connection to open. Addresses are "ADDR" or "ADDR:PORT".
type Flow struct {
	// Protocol is TCP if empty.
	Protocol string
	// To has Port unless it names another.
	To string
	// From is chosen by the host if empty. The outside may use any address.
	From string
	// Timeout is generous if zero. Set it where no answer is expected.
	Timeout time.Duration
}

// Answer is what the far end of a connection reported.
type Answer struct {
	// By is the Name of the host that answered.
	By string
	// Source is where it saw the connection come from.
	Source netip.AddrPort
}

// Conn is an open connection to a host that listens.
type Conn struct {
	net.Conn
	lines   *bufio.Reader
	timeout time.Duration
}

// SeenBy opens a TCP connection and returns the source address that the far
// end saw.
func (h *Host) SeenBy(destination string) (string, error) {
	return h.SeenAs(Flow{To: destination})
}

// SeenAs is SeenBy for any flow.
func (h *Host) SeenAs(f Flow) (string, error) {
	answer, err := h.Probe(f)
	if err != nil {
		return "", err
	}
	return answer.Source.Addr().String(), nil
}

// Probe opens a connection, asks once and closes it.
func (h *Host) Probe(f Flow) (Answer, error) {
	conn, err := h.Dial(f)
	if err != nil {
		return Answer{}, err
	}
	answer, err := conn.Ask()
	return answer, errors.Join(err, conn.Close())
}

// Dial opens a connection that conntrack has not seen, unless From has a port.
func (h *Host) Dial(f Flow) (*Conn, error) {
	to, err := parseEndpoint(f.To, Port)
	if err != nil {
		return nil, err
	}
	var from netip.AddrPort
	if f.From != "" {
		if from, err = parseEndpoint(f.From, 0); err != nil {
			return nil, err
		}
	}
	if h.outside != nil {
		if err := h.outside.Listen(to.Port()); err != nil {
			return nil, err
		}
	}
	dialer := net.Dialer{Timeout: cmp.Or(f.Timeout, 10*time.Second), Control: allowAnySource, LocalAddr: net.TCPAddrFromAddrPort(from)}
	if f.Protocol == UDP {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(netip.AddrPortFrom(from.Addr(), cmp.Or(from.Port(), nextUDPPort())))
	}
	network := cmp.Or(f.Protocol, TCP) + "6"
	if to.Addr().Is4() {
		network = cmp.Or(f.Protocol, TCP) + "4"
	}
	var conn net.Conn
	err = h.Do(func() (err error) {
		if conn, err = dialer.Dial(network, to.String()); err != nil {
			return fmt.Errorf("from %s: %w", h.Name, err)
		}
		if stream, ok := conn.(*net.TCPConn); ok {
			return stream.SetLinger(0) // no TIME_WAIT, so ports can be used again at once
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return &Conn{Conn: conn, lines: bufio.NewReader(conn), timeout: dialer.Timeout}, nil
}

// Ask returns the far end's view of this connection.
func (c *Conn) Ask() (Answer, error) { return c.AskWithin(c.timeout) }

// AskWithin is Ask with a timeout of its own.
func (c *Conn) AskWithin(timeout time.Duration) (Answer, error) {
	if err := c.SetDeadline(time.Now().Add(timeout)); err != nil {
		return Answer{}, err
	}
	if _, err := c.Write([]byte("?")); err != nil {
		return Answer{}, err
	}
	line, err := c.lines.ReadString('\n')
	if err != nil {
		return Answer{}, err
	}
	return ParseAnswer(line)
}

// ParseAnswer reads a line that a listening host sent.
func ParseAnswer(line string) (Answer, error) {
	name, address, _ := strings.Cut(strings.TrimSpace(line), " ")
	source, err := netip.ParseAddrPort(address)
	return Answer{By: name, Source: source}, err
}

func parseEndpoint(text string, defaultPort uint16) (netip.AddrPort, error) {
	if address, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(address, defaultPort), nil
	}
	return netip.ParseAddrPort(text)
}

var udpPortsUsed atomic.Uint32

// nextUDPPort counts, because a random port would now and then meet an earlier
// flow's conntrack entry and inherit its translation.
func nextUDPPort() uint16 {
	const first, count = 10000, 20000
	return uint16(first + udpPortsUsed.Add(1)%count)
}
