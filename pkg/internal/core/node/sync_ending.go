package node

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// Ending is an open connection whose gateway or uplink goes. On a gateway its Source is the sender's.
type Ending struct {
	Protocol    string         `json:"protocol"`
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
}

func (e Ending) String() string {
	return fmt.Sprintf("%s %s to %s", e.Protocol, e.Source, e.Destination)
}

// wouldEnd lists those of a dry run. A flow of another protocol only starts afresh.
func (h *hold) wouldEnd(live []*records.Record, current []desired.Role) (ending []Ending, err error) {
	ends, err := h.Paths.WouldEnd(live, current)
	if ends == nil {
		return nil, err
	}
	err = conntrack.Each(func(f conntrack.Flow) {
		if (f.Protocol == policy.TCP || f.Protocol == policy.SCTP) && f.Answered && !f.Closed && ends(f) {
			ending = append(ending, Ending{f.ProtocolName(), f.Original.Source, f.Original.Destination})
		}
	})
	slices.SortFunc(ending, func(a, b Ending) int { return cmp.Or(a.Source.Compare(b.Source), a.Destination.Compare(b.Destination)) })
	return ending, err
}
