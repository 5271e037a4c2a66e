package explain

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/store/records"
)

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
