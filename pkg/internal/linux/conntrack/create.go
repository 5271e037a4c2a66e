package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_common.h and nf_conntrack_tcp.h.
const (
	attrProtoInfo, protoInfoTCP               = 4, 1
	tcpState, tcpFlagsOriginal, tcpFlagsReply = 1, 4, 5
	tcpEstablished                            = 3
	tcpSACKPermitted, tcpLiberal              = 0x02, 0x08
	statusAssured, statusConfirmed            = 1 << 2, 1 << 3

	// The kernel's defaults, in seconds. A flow's next packet sets the node's own.
	tcpTimeout, udpTimeout = 5 * 24 * 3600, 120
)

// Untranslated returns an answered flow whose ends see each other's own addresses.
func Untranslated(protocol policy.Protocol, client, server netip.AddrPort) Flow {
	return Flow{Protocol: protocol, Original: Tuple{client, server}, Reply: Tuple{server, client}, Answered: true}
}

// Establish makes an entry for an untranslated flow that is under way, so that
// no NAT rule takes it for a new one. An entry that has either tuple stays as it is.
// netlink's ConntrackCreate can set neither the status nor TCP's flags.
func Establish(conn *nfnetlink.Conn, f Flow) error {
	err := create(conn, f, f.established())
	if nfnetlink.Unsupported(err) {
		return ErrUnsupported
	}
	return err
}

func (f Flow) established() nfnetlink.Attrs {
	request := f.creation().PutUint32(attrStatus, statusSeenReply|statusAssured|statusConfirmed)
	if f.Protocol != policy.TCP {
		return request
	}
	// The window's scale is not known, so a check of the window would find most packets invalid.
	return request.Nest(attrProtoInfo, nfnetlink.Attrs{}.Nest(protoInfoTCP, liberal().Put(tcpState, []byte{tcpEstablished})))
}

func liberal() nfnetlink.Attrs {
	const flags = tcpSACKPermitted | tcpLiberal
	return nfnetlink.Attrs{}.Put(tcpFlagsOriginal, []byte{flags, flags}).Put(tcpFlagsReply, []byte{flags, flags})
}

func (f Flow) creation() nfnetlink.Attrs {
	timeout := uint32(udpTimeout)
	if f.Protocol == policy.TCP {
		timeout = tcpTimeout
	}
	return nfnetlink.Attrs{}.Nest(attrOriginal, f.Original.encode(f.Protocol)).Nest(attrReply, f.Reply.encode(f.Protocol)).PutUint32(attrTimeout, timeout)
}

func create(conn *nfnetlink.Conn, f Flow, request nfnetlink.Attrs) error {
	message := nfnetlink.Message{Type: msgNew, Flags: unix.NLM_F_CREATE | unix.NLM_F_EXCL, Family: familyOf(f.Original.Source.Addr()), Attrs: request}
	if err := conn.Do(message, nil); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("making a conntrack entry: %w", err)
	}
	return nil
}

func (t Tuple) encode(protocol policy.Protocol) nfnetlink.Attrs {
	ports := nfnetlink.Attrs{}.Put(protoNumber, []byte{byte(protocol)}).
		Put(protoSourcePort, binary.BigEndian.AppendUint16(nil, t.Source.Port())).
		Put(protoDestinationPort, binary.BigEndian.AppendUint16(nil, t.Destination.Port()))
	return addresses(t.Source.Addr(), t.Destination.Addr()).Nest(tupleProto, ports)
}
