package conntrack

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// From linux/netfilter/nfnetlink_conntrack.h, and nf_internals.h for the flag.
const (
	msgNew                      = unix.NFNL_SUBSYS_CTNETLINK << 8
	attrTimeout, attrFilter     = 7, 25
	filterOriginal, filterReply = 1, 2
	filterSource                = 1 << 0
)

// Filtering is how far a kernel can pick a family's entries by their source.
type Filtering uint8

// From the worst to the best.
const (
	Unfiltered Filtering = iota
	FiltersListings
	FiltersFlushes
)

// Filters holds what ProveFilters found.
type Filters struct {
	IPv4 Filtering `json:"ipv4"`
	IPv6 Filtering `json:"ipv6"`
}

func (f Filters) of(addr netip.Addr) Filtering {
	if addr.Is4() {
		return f.IPv4
	}
	return f.IPv6
}

// crowded reports whether the table is large enough for filtered listings to pay.
// Each locks every bucket, even an empty one, and an address needs two.
func crowded() bool {
	const entries = 20000
	text, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	count, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return count >= entries
}

// Forget deletes every flow from or to the addresses.
func Forget(conn *nfnetlink.Conn, addrs []netip.Addr, proven Filters) error {
	involved := func(f Flow) bool { return slices.ContainsFunc(addrs, f.Involves) }
	var listings []nfnetlink.Message
	var unfiltered []netip.Addr
	for _, addr := range addrs {
		switch filtering := proven.of(addr); {
		case filtering == FiltersFlushes:
			if err := flush(conn, addr); err != nil {
				return err
			}
		case filtering == FiltersListings && crowded():
			listings = append(listings, bySource(msgGet, attrOriginal, addr), bySource(msgGet, attrReply, addr))
		default:
			unfiltered = append(unfiltered, addr)
		}
	}
	if len(unfiltered) > 0 {
		listings = append(listings, wholeListing(unfiltered))
	}
	for _, listing := range listings {
		if _, err := deleteListed(conn, listing, involved); err != nil {
			return err
		}
	}
	return nil
}

// flush is safe only where ProveFilters has found it so.
func flush(conn *nfnetlink.Conn, addr netip.Addr) error {
	for _, direction := range []uint16{attrOriginal, attrReply} {
		if err := conn.Do(bySource(msgDelete, direction, addr), nil); err != nil {
			return fmt.Errorf("flushing the conntrack entries of %s: %w", addr, err)
		}
	}
	return nil
}

// wholeListing asks for every entry in the addresses' families.
func wholeListing(addrs []netip.Addr) nfnetlink.Message {
	if slices.ContainsFunc(addrs, netip.Addr.Is4) && slices.ContainsFunc(addrs, netip.Addr.Is6) {
		return nfnetlink.Message{Type: msgGet}
	}
	return nfnetlink.Message{Type: msgGet, Family: familyOf(addrs[0])}
}

func familyOf(addr netip.Addr) uint8 {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func addresses(source, destination netip.Addr) nfnetlink.Attrs {
	kind := uint16(ip6Source)
	if source.Is4() {
		kind = ip4Source
	}
	ip := nfnetlink.Attrs{}.Put(kind, source.AsSlice())
	if destination.IsValid() {
		ip = ip.Put(kind+1, destination.AsSlice())
	}
	return nfnetlink.Attrs{}.Nest(tupleIP, ip)
}

// bySource returns a request for the entries whose packets in one direction come from addr.
func bySource(operation, direction uint16, addr netip.Addr) nfnetlink.Message {
	var original, reply uint32 = filterSource, 0
	if direction == attrReply {
		original, reply = reply, original
	}
	flags := nfnetlink.Attrs{}.Put(filterOriginal, binary.NativeEndian.AppendUint32(nil, original)).
		Put(filterReply, binary.NativeEndian.AppendUint32(nil, reply))
	return nfnetlink.Message{
		Type: operation, Family: familyOf(addr),
		Attrs: nfnetlink.Attrs{}.Nest(direction, addresses(addr, netip.Addr{})).Nest(attrFilter, flags),
	}
}
