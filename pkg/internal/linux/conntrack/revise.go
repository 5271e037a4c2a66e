package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	attrSourceNAT, attrDestinationNAT = 6, 13
	natIP4, natPorts, natIP6          = 1, 3, 4
	natFirstPort                      = 1
)

// Revision is what becomes of an entry. The zero value leaves it alone.
type Revision struct {
	// Ends deletes it.
	Ends bool
	// Successor, unless nil, takes the place of an open TCP connection's entry. It may
	// differ in its mark, its labels and the source that the far end sees.
	Successor *Flow
	// Loosens is for a TCP connection whose packets have gone another way. The entry then takes
	// them however far their numbers have moved on. LapsesIn, unless 0, also bounds its timeout.
	Loosens  bool
	LapsesIn time.Duration
}

// Revise passes every flow to judge, and does as that says.
func Revise(conn *nfnetlink.Conn, judge func(Flow) Revision) error {
	var requests []nfnetlink.Message
	err := dump(conn, nfnetlink.Message{Type: msgGet}, func(m nfnetlink.Message) {
		visitReal(m, func(f Flow) { requests = append(requests, judge(f).requests(m)...) })
	})
	if err != nil {
		return err
	}
	for _, request := range requests {
		// The entry may have gone, or another may have its new port.
		if err := conn.Do(request, nil); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("changing a conntrack entry: %w", err)
		}
	}
	return nil
}

func (r Revision) requests(listed nfnetlink.Message) []nfnetlink.Message {
	if r == (Revision{}) {
		return nil
	}
	deletion, isNamed := deletionOf(listed)
	switch {
	case !isNamed:
		return nil
	case r.Ends:
		return []nfnetlink.Message{deletion}
	case r.Successor != nil:
		request := r.Successor.translated()
		if zone := listed.Attrs.Get(attrZone); zone != nil {
			request = request.Put(attrZone, zone)
		}
		return []nfnetlink.Message{deletion, {Type: msgNew, Flags: unix.NLM_F_CREATE | unix.NLM_F_EXCL, Family: listed.Family, Attrs: request}}
	}
	update, limit := deletion.Attrs.Nest(attrProtoInfo, nfnetlink.Attrs{}.Nest(protoInfoTCP, liberal())), uint32(r.LapsesIn.Seconds())
	if limit > 0 && listed.Attrs.Get(attrTimeout).Uint() > uint64(limit) {
		update = update.PutUint32(attrTimeout, limit)
	} else if flags := listed.Attrs.Get(attrProtoInfo).Get(protoInfoTCP).Get(tcpFlagsOriginal); len(flags) > 0 && flags[0]&tcpLiberal != 0 {
		return nil
	}
	return []nfnetlink.Message{{Type: msgNew, Family: listed.Family, Attrs: update}}
}

// translated returns the request for an open TCP connection. The kernel translates
// only by what it has set up itself, so it is given the reply as it would be without NAT.
func (f Flow) translated() nfnetlink.Attrs {
	plain := f
	plain.Reply.Destination = f.Original.Source
	if f.DNATed {
		plain.Reply.Source = f.Original.Destination
	}
	request := plain.established().Nest(attrSourceNAT, natTo(f.Reply.Destination)).PutUint32(attrMark, f.Mark).Put(attrLabels, f.Labels[:])
	if f.DNATed {
		request = request.Nest(attrDestinationNAT, natTo(f.Reply.Source))
	}
	return request
}

func natTo(end netip.AddrPort) nfnetlink.Attrs {
	kind := uint16(natIP4)
	if end.Addr().Is6() {
		kind = natIP6
	}
	port := nfnetlink.Attrs{}.Put(natFirstPort, binary.BigEndian.AppendUint16(nil, end.Port()))
	return nfnetlink.Attrs{}.Put(kind, end.Addr().AsSlice()).Nest(natPorts, port)
}
