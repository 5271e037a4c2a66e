package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/store/records"
)

// findContainer returns the records of the one container that query names. A
// closer kind of match hides the looser ones, so "web" finds web beside web2.
func findContainer(live []*records.Record, query string) ([]*records.Record, error) {
	addr, _ := netip.ParseAddr(query)
	for _, matches := range []func(*records.Record) bool{
		func(r *records.Record) bool { return slices.Contains(r.Owned(), addr) },
		func(r *records.Record) bool { return r.ContainerID == query },
		func(r *records.Record) bool {
			id := r.Container.Identity()
			return id.Name == query || id.Qualified() == query
		},
		func(r *records.Record) bool { return strings.HasPrefix(r.ContainerID, query) },
	} {
		var found []*records.Record
		var ids []string
		for _, r := range live {
			if query != "" && matches(r) {
				found, ids = append(found, r), append(ids, strconv.Quote(r.ContainerID))
			}
		}
		slices.Sort(ids)
		if ids = slices.Compact(ids); len(ids) > 1 {
			return nil, fmt.Errorf("%q fits %d containers: %s; give an ID or an address", query, len(ids), words.Summary(ids))
		}
		if len(found) > 0 {
			return found, nil
		}
	}
	return nil, fmt.Errorf("no running container has the ID, name or address %q; see ip-masq list", query)
}

// chooseSource returns the attachment and address that a container would most
// likely use toward to: those with the longest subnet or route that holds it.
func chooseSource(attachments []*records.Record, query string, to netip.Addr) (best *records.Record, source netip.Addr) {
	named, _ := netip.ParseAddr(query)
	const none, routeless = -2, -1
	longest := none
	for _, r := range attachments {
		for _, own := range r.Addresses {
			if own.Addr().Is4() != to.Is4() || slices.Contains(r.Lost, own.Addr()) {
				continue
			}
			if own.Addr() == named {
				return r, named
			}
			length := routeless
			for _, prefix := range append([]netip.Prefix{own}, r.Routes...) {
				if prefix.Contains(to) {
					length = max(length, prefix.Bits())
				}
			}
			if length > longest {
				best, source, longest = r, own.Addr(), length
			}
		}
	}
	return best, source
}
