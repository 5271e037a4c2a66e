package health

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/policy"
)

// arrivals hears what senders really bring to a tunnel, in one family.
type arrivals struct{ fd int }

func listen(link uint32, f plan.Family) (*arrivals, error) {
	etherType := uint16(unix.ETH_P_IP)
	if f == plan.IPv6 {
		etherType = unix.ETH_P_IPV6
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening a packet socket, which takes CAP_NET_RAW: %w", err)
	}
	a := &arrivals{fd}
	inNetworkOrder := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, etherType))
	if err := unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: inNetworkOrder, Ifindex: int(link)}); err != nil {
		a.close()
		return nil, fmt.Errorf("listening on a tunnel: %w", err)
	}
	return a, nil
}

func (a *arrivals) close() { _ = unix.Close(a.fd) }

// drain returns the connections of the packets that are queued.
func (a *arrivals) drain() (flows []policy.Flow) {
	const mostPackets, longestHeaders = 1024, 64
	buffer := make([]byte, longestHeaders)
	for range mostPackets {
		n, err := unix.Read(a.fd, buffer)
		if err != nil {
			break
		}
		if flow, valid := flowOf(buffer[:n]); valid {
			flows = append(flows, flow)
		}
	}
	return flows
}

// flowOf reads the start of a TCP or UDP packet. It passes over traces, which have few hops left.
func flowOf(packet []byte) (f policy.Flow, valid bool) {
	const ipv4Header, ipv6Header, fragmentOffset = 20, 40, 0x1fff
	var hops byte
	var ports []byte
	switch {
	case len(packet) >= ipv4Header && packet[0]>>4 == 4 && binary.BigEndian.Uint16(packet[6:])&fragmentOffset == 0:
		hops, f.Protocol = packet[8], policy.Protocol(packet[9])
		f.Source, f.Destination = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
		ports = packet[min(4*int(packet[0]&0x0f), len(packet)):]
	case len(packet) >= ipv6Header && packet[0]>>4 == 6:
		hops, f.Protocol = packet[7], policy.Protocol(packet[6])
		f.Source, f.Destination = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
		ports = packet[ipv6Header:]
	}
	if len(ports) < 4 || hops <= tracer.LastHops || f.Protocol != policy.TCP && f.Protocol != policy.UDP || !f.Destination.IsGlobalUnicast() {
		return policy.Flow{}, false
	}
	f.Port = binary.BigEndian.Uint16(ports[2:])
	return f, true
}
