// Package conntrack reads, makes and deletes connection-tracking entries.
package conntrack

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	msgGet    = unix.NFNL_SUBSYS_CTNETLINK<<8 | 1
	msgDelete = unix.NFNL_SUBSYS_CTNETLINK<<8 | 2
	groupNew  = 1

	attrOriginal, attrReply, attrStatus, attrMark, attrID, attrZone = 1, 2, 3, 8, 12, 18
	attrLabels                                                      = 22
	tupleIP, tupleProto                                             = 1, 2
	ip4Source, ip4Destination, ip6Source, ip6Destination            = 1, 2, 3, 4
	protoNumber, protoSourcePort, protoDestinationPort              = 1, 2, 3

	statusSeenReply, statusDestinationNAT = 1 << 1, 1 << 5
)

// ErrUnsupported means that the kernel has no nf_conntrack_netlink.
var ErrUnsupported = errors.New("this kernel has no conntrack netlink interface; load nf_conntrack_netlink")

// Tuple is one direction of a flow. Ports are 0 where the protocol has none.
type Tuple struct {
	Source, Destination netip.AddrPort
}

// Flow is a conntrack entry. The far end is Reply.Source, and it sees the
// flow as coming from Reply.Destination.
type Flow struct {
	Protocol        policy.Protocol
	Original, Reply Tuple
	DNATed          bool
	// Answered is set once a packet has come back.
	Answered bool
	// Closed is set for a connection that has ended, and whose entry only awaits its timeout.
	Closed bool
	Mark   uint32
	Labels Labels
}

// Labels is the bits that rules have set on a connection, beside its mark.
type Labels = [16]byte

// Involves reports whether addr is the real client or the real server.
func (f Flow) Involves(addr netip.Addr) bool {
	return f.Original.Source.Addr() == addr || f.Reply.Source.Addr() == addr
}

// ProtocolName returns a name, or a number.
func (f Flow) ProtocolName() string {
	const icmp, icmpv6 = 1, 58
	switch f.Protocol {
	case policy.TCP:
		return "tcp"
	case policy.UDP:
		return "udp"
	case policy.SCTP:
		return "sctp"
	case icmp:
		return "icmp"
	case icmpv6:
		return "icmpv6"
	}
	return strconv.Itoa(int(f.Protocol))
}

func decode(attrs nfnetlink.Attrs) Flow {
	original, status := attrs.Get(attrOriginal), attrs.Get(attrStatus).Uint()
	var labels Labels
	copy(labels[:], attrs.Get(attrLabels))
	return Flow{
		Labels:   labels,
		Protocol: policy.Protocol(original.Get(tupleProto).Get(protoNumber).Uint()),
		Original: decodeTuple(original),
		Reply:    decodeTuple(attrs.Get(attrReply)),
		DNATed:   status&statusDestinationNAT != 0,
		Answered: status&statusSeenReply != 0,
		Closed:   isClosed(attrs),
		Mark:     uint32(attrs.Get(attrMark).Uint()),
	}
}

func decodeTuple(tuple nfnetlink.Attrs) Tuple {
	ip, proto := tuple.Get(tupleIP), tuple.Get(tupleProto)
	end := func(ip4, ip6, port uint16) netip.AddrPort {
		addr, ok := netip.AddrFromSlice(ip.Get(ip4))
		if !ok {
			addr, _ = netip.AddrFromSlice(ip.Get(ip6))
		}
		return netip.AddrPortFrom(addr, uint16(proto.Get(port).Uint()))
	}
	return Tuple{end(ip4Source, ip6Source, protoSourcePort), end(ip4Destination, ip6Destination, protoDestinationPort)}
}

func dump(conn *nfnetlink.Conn, listing nfnetlink.Message, visit func(nfnetlink.Message)) error {
	listing.Flags = unix.NLM_F_DUMP
	err := conn.Do(listing, visit)
	if nfnetlink.Unsupported(err) {
		return ErrUnsupported
	}
	if err != nil {
		return fmt.Errorf("listing conntrack entries: %w", err)
	}
	return nil
}

// Each passes every flow of both families to visit, holding none in memory.
func Each(visit func(Flow)) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	return dump(&conn, nfnetlink.Message{Type: msgGet}, func(m nfnetlink.Message) { visitReal(m, visit) })
}

// Delete removes the flows that match and returns their number. It uses the
// caller's socket, since closing one can stall behind an nftables delete.
func Delete(conn *nfnetlink.Conn, match func(Flow) bool) (int, error) {
	return deleteListed(conn, nfnetlink.Message{Type: msgGet}, match)
}

func deleteListed(conn *nfnetlink.Conn, listing nfnetlink.Message, match func(Flow) bool) (int, error) {
	var deletions []nfnetlink.Message
	err := dump(conn, listing, func(m nfnetlink.Message) {
		if !match(decode(m.Attrs)) {
			return
		}
		if request, ok := deletionOf(m); ok {
			deletions = append(deletions, request)
		}
	})
	if err != nil {
		return 0, err
	}
	for i, request := range deletions {
		if err := conn.Do(request, nil); err != nil && !errors.Is(err, unix.ENOENT) {
			return i, fmt.Errorf("deleting a conntrack entry: %w", err)
		}
	}
	return len(deletions), nil
}

// deletionOf returns the request that deletes a listed entry and no other.
func deletionOf(listed nfnetlink.Message) (nfnetlink.Message, bool) {
	original := listed.Attrs.Get(attrOriginal)
	if len(original) == 0 {
		// A delete that names no tuple would empty the whole table.
		return nfnetlink.Message{}, false
	}
	request := nfnetlink.Attrs{}.Nest(attrOriginal, original)
	for _, kind := range []uint16{attrID, attrZone} {
		if value := listed.Attrs.Get(kind); value != nil {
			request = request.Put(kind, value)
		}
	}
	return nfnetlink.Message{Type: msgDelete, Family: listed.Family, Attrs: request}, true
}
