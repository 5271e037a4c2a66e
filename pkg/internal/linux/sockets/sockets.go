// Package sockets lists the open connections of a network namespace.
package sockets

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// Connection is a TCP or UDP socket that has a peer.
type Connection struct {
	Protocol      policy.Protocol
	Local, Remote netip.AddrPort
	// Inbound is set if another socket listens on its port.
	Inbound bool
}

// Connections returns those of the calling thread's namespace. With an error
// it still returns the kinds that the kernel could list.
func Connections() ([]Connection, error) {
	tcp, tcpErr := list(netlink.SocketDiagTCP, "tcp_diag")
	udp, udpErr := list(netlink.SocketDiagUDP, "udp_diag")
	return slices.Concat(connected(policy.TCP, tcp), connected(policy.UDP, udp)), errors.Join(tcpErr, udpErr)
}

func list(dump func(family uint8) ([]*netlink.Socket, error), module string) ([]*netlink.Socket, error) {
	var all []*netlink.Socket
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		found, err := dump(family)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return all, fmt.Errorf("cannot list sockets, which takes the kernel module %s: %w", module, err)
		}
		all = append(all, found...)
	}
	return all, nil
}

func connected(protocol policy.Protocol, all []*netlink.Socket) (connections []Connection) {
	listening := map[uint16]bool{}
	for _, s := range all {
		if s.ID.DestinationPort == 0 {
			listening[s.ID.SourcePort] = true
		}
	}
	// A connection that has had no answer yet may be waiting for a way out.
	notOpen := []uint8{netlink.TCP_SYN_SENT, netlink.TCP_TIME_WAIT, netlink.TCP_CLOSE}
	for _, s := range all {
		if s.ID.DestinationPort == 0 || slices.Contains(notOpen, s.State) {
			continue
		}
		connections = append(connections, Connection{
			Protocol: protocol,
			Local:    endpoint(s.ID.Source, s.ID.SourcePort),
			Remote:   endpoint(s.ID.Destination, s.ID.DestinationPort),
			Inbound:  listening[s.ID.SourcePort],
		})
	}
	return connections
}

// endpoint unmaps the address: an IPv6 socket may carry IPv4.
func endpoint(ip net.IP, port uint16) netip.AddrPort {
	addr, _ := netipx.FromStdIP(ip)
	return netip.AddrPortFrom(addr, port)
}
