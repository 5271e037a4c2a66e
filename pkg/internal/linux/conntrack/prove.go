package conntrack

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/netns"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// ProveFilters tries them on entries of its own, in a namespace of its own. Old
// kernels ignore a filter, and many invert one on IPv6: a flush would then end
// everyone else's connections.
func ProveFilters() (proven Filters, err error) {
	err = netns.DoInScratch(func() error {
		var conn nfnetlink.Conn
		defer conn.Close()
		var errs [2]error
		proven.IPv4, errs[0] = prove(&conn, netip.MustParseAddr("192.0.2.1"))
		proven.IPv6, errs[1] = prove(&conn, netip.MustParseAddr("2001:db8::1"))
		return errors.Join(errs[:]...)
	})
	return proven, err
}

func prove(conn *nfnetlink.Conn, own netip.Addr) (Filtering, error) {
	peer, stranger := own.Next(), own.Next().Next()
	outbound, inbound, others := trial{own, peer}, trial{peer, own}, trial{stranger, peer}
	create := func() error {
		for _, t := range []trial{outbound, inbound, others} {
			if err := t.create(conn); err != nil {
				return err
			}
		}
		return nil
	}
	if err := create(); err != nil {
		return Unfiltered, err
	}
	if flush(conn, own) == nil && others.find(conn) == nil && errors.Is(outbound.find(conn), unix.ENOENT) && errors.Is(inbound.find(conn), unix.ENOENT) {
		return FiltersFlushes, nil
	}
	listsOnly := func(direction uint16, want trial) bool {
		var clients []netip.Addr
		err := dump(conn, bySource(msgGet, direction, own), func(m nfnetlink.Message) { clients = append(clients, decode(m.Attrs).Original.Source.Addr()) })
		return err == nil && slices.Equal(clients, []netip.Addr{want.client})
	}
	if err := create(); err != nil || !listsOnly(attrOriginal, outbound) || !listsOnly(attrReply, inbound) {
		return Unfiltered, err
	}
	return FiltersListings, nil
}

// trial is a UDP flow that no packet belongs to.
type trial struct{ client, server netip.Addr }

func (t trial) flow() Flow {
	const clientPort, serverPort = 2304, 9
	return Untranslated(policy.UDP, netip.AddrPortFrom(t.client, clientPort), netip.AddrPortFrom(t.server, serverPort))
}

func (t trial) create(conn *nfnetlink.Conn) error { return create(conn, t.flow(), t.flow().creation()) }

func (t trial) find(conn *nfnetlink.Conn) error {
	original := nfnetlink.Attrs{}.Nest(attrOriginal, t.flow().Original.encode(policy.UDP))
	return conn.Do(nfnetlink.Message{Type: msgGet, Family: familyOf(t.client), Attrs: original}, nil)
}
