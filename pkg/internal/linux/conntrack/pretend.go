package conntrack

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// No packet renews an entry with this bit, which the kernel never sets by itself.
const statusFixedTimeout = 1 << 10

// Pretend makes the entry that a flow's first packet would have left, with its NAT, mark
// and labels, so that a reply can be traced. It expires in seconds, and Each and Events pass it over.
func Pretend(conn *nfnetlink.Conn, f Flow) (forget func(), err error) {
	const attrSourceNAT, attrDestinationNAT, tcpSYNSent, seconds = 6, 13, 1, 10
	original := f.Original.encode(f.Protocol)
	untranslated := Tuple{f.Original.Destination, f.Original.Source}
	request := nfnetlink.Attrs{}.Nest(attrOriginal, original).Nest(attrReply, untranslated.encode(f.Protocol)).
		PutUint32(attrTimeout, seconds).PutUint32(attrStatus, statusConfirmed|statusFixedTimeout).PutUint32(attrMark, f.Mark)
	if f.Reply.Destination != untranslated.Destination {
		request = request.Nest(attrSourceNAT, translationTo(f.Reply.Destination))
	}
	if f.Reply.Source != untranslated.Source {
		request = request.Nest(attrDestinationNAT, translationTo(f.Reply.Source))
	}
	if f.Labels != (Labels{}) {
		request = request.Put(attrLabels, f.Labels[:])
	}
	if f.Protocol == policy.TCP {
		liberal := []byte{tcpLiberal, tcpLiberal}
		tcp := nfnetlink.Attrs{}.Put(tcpState, []byte{tcpSYNSent}).Put(tcpFlagsOriginal, liberal).Put(tcpFlagsReply, liberal)
		request = request.Nest(attrProtoInfo, nfnetlink.Attrs{}.Nest(protoInfoTCP, tcp))
	}
	family := familyOf(f.Original.Source.Addr())
	// Unlike create, this fails on a real connection's entry, which forget would end.
	err = conn.Do(nfnetlink.Message{Type: msgNew, Flags: unix.NLM_F_CREATE | unix.NLM_F_EXCL, Family: family, Attrs: request}, nil)
	if err != nil {
		return nil, fmt.Errorf("making a conntrack entry, which takes nf_conntrack_netlink: %w", err)
	}
	deletion := nfnetlink.Message{Type: msgDelete, Family: family, Attrs: nfnetlink.Attrs{}.Nest(attrOriginal, original)}
	return func() { _ = conn.Do(deletion, nil) }, nil // it expires anyway
}

func translationTo(end netip.AddrPort) nfnetlink.Attrs {
	const lowestIPv4, ports, lowestIPv6, lowestPort = 1, 3, 4, 1
	kind := uint16(lowestIPv4)
	if end.Addr().Is6() {
		kind = lowestIPv6
	}
	return nfnetlink.Attrs{}.Put(kind, end.Addr().AsSlice()).Nest(ports, nfnetlink.Attrs{}.Put(lowestPort, binary.BigEndian.AppendUint16(nil, end.Port())))
}

// visitReal passes on any entry but one of Pretend's.
func visitReal(m nfnetlink.Message, visit func(Flow)) {
	if m.Attrs.Get(attrStatus).Uint()&statusFixedTimeout == 0 {
		visit(decode(m.Attrs))
	}
}
