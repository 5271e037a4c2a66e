package lab

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Port is the port of a destination that names none.
const Port = 9000

// Listen makes the host answer on a port, over TCP and UDP and both families.
// Each byte or datagram that it gets is answered with a line "NAME ADDR:PORT":
// its own name and the source that it saw. The outside needs no call for a
// port that a Host dials.
func (h *Host) Listen(port uint16) error {
	h.socketsMutex.Lock()
	defer h.socketsMutex.Unlock()
	if h.ports[port] {
		return nil
	}
	h.ports[port] = true
	return h.Do(func() error {
		config, address := net.ListenConfig{Control: allowAnySource}, fmt.Sprintf(":%d", port)
		config.SetMultipathTCP(false)
		for _, family := range []string{"4", "6"} {
			stream, err := config.Listen(context.Background(), TCP+family, address)
			if err != nil {
				return err
			}
			h.sockets = append(h.sockets, stream)
			go h.answerStreams(stream)

			datagrams, err := config.ListenPacket(context.Background(), UDP+family, address)
			if err != nil {
				return err
			}
			h.sockets = append(h.sockets, datagrams)
			go h.answerDatagrams(datagrams.(*net.UDPConn))
		}
		return nil
	})
}

// allowAnySource lets a socket send from addresses that its host does not
// hold, and tells it to which address each datagram went.
func allowAnySource(network, _ string, conn syscall.RawConn) error {
	level, options := unix.SOL_IP, []int{unix.IP_TRANSPARENT, unix.IP_PKTINFO}
	if network[len(network)-1] == '6' {
		level, options = unix.SOL_IPV6, []int{unix.IPV6_TRANSPARENT, unix.IPV6_RECVPKTINFO}
	}
	var failure error
	err := conn.Control(func(fd uintptr) {
		for _, option := range options {
			if err := unix.SetsockoptInt(int(fd), level, option, 1); err != nil {
				failure = err
			}
		}
	})
	if err != nil {
		return err
	}
	return failure
}

func (h *Host) answer(source netip.AddrPort) []byte {
	return fmt.Appendf(nil, "%s %s\n", h.Name, netip.AddrPortFrom(source.Addr().Unmap(), source.Port()))
}

func (h *Host) answerStreams(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer func() { _ = conn.Close() }()
			answer := h.answer(conn.RemoteAddr().(*net.TCPAddr).AddrPort())
			for question := make([]byte, 1); ; {
				if _, err := conn.Read(question); err != nil {
					return
				}
				if _, err := conn.Write(answer); err != nil {
					return
				}
			}
		}()
	}
}

func (h *Host) answerDatagrams(conn *net.UDPConn) {
	question, control := make([]byte, 64), make([]byte, 128)
	for {
		_, length, _, source, err := conn.ReadMsgUDPAddrPort(question, control)
		if err != nil {
			return
		}
		// A lost answer shows as a time-out at the client.
		_, _, _ = conn.WriteMsgUDPAddrPort(h.answer(source), replyFrom(control[:length]), source)
	}
}

// replyFrom turns a datagram's packet information into that of its answer: the
// same local address, by whichever link the routes choose.
func replyFrom(control []byte) []byte {
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return nil
	}
	if header.Level == unix.SOL_IP {
		return unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: [4]byte(data[4:8])})
	}
	if local := [16]byte(data[:16]); !netip.AddrFrom16(local).IsMulticast() {
		return unix.PktInfo6(&unix.Inet6Pktinfo{Addr: local})
	}
	return nil
}
