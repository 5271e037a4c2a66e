// Package desired says what a node should hold for its containers: their rules,
// the address guard, the egress paths and the wrapper's calls. It is pure: all that
// it knows of the node is in its arguments.
package desired

import (
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/internal/store/records"
)

// State is what some containers need. Each part is worked out when it is asked for.
type State struct {
	// Members is oldest first. Where two claim one address, the later has it.
	Members []inventory.Member
	// Paths, which may be nil, gives the marks of gateways and uplinks.
	Paths *egress.Layout
	// Sets spares building a long list of ranges again for each container.
	Sets *plan.Sets
	// Learnt, which may be nil, has the addresses of hosts.
	Learnt *learnt.Reader
}

// Calls returns those of the wrapper's stored calls whose rules should be there.
// One with other addresses is of an earlier container under the same names.
func Calls(live []*records.Record, stored []records.Call) []records.Call {
	byKey := make(map[names.Key]*records.Record, len(live))
	for _, r := range live {
		byKey[r.Key()] = r
	}
	return slices.DeleteFunc(slices.Clone(stored), func(c records.Call) bool {
		r := byKey[c.Key()]
		return r == nil || !slices.Equal(r.Owned(), c.Addresses)
	})
}
