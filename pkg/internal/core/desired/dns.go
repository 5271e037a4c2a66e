package desired

import (
	"time"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/learnt"
)

// Asks reports whether a member's DNS replies are held, so that it can learn from them.
func Asks(m inventory.Member) bool {
	return m.Lost == nil && m.Record.Backend == backend.NFTables && m.Policy.HasHosts() && len(m.Record.Owned()) > 0
}

// learntBy returns what belongs in a member's learnt sets at the time that it is called.
func (s State) learntBy(m inventory.Member) func(*plan.Set) []backend.Learnt {
	if s.Learnt == nil || !Asks(m) {
		return nil
	}
	return func(set *plan.Set) (known []backend.Learnt) {
		key := m.Record.Key()
		if set.Shared {
			key = learnt.Shared
		}
		for _, a := range s.Learnt.All(key) {
			if plan.FamilyOf(a.Addr) == set.Family && set.Hosts.Among(a.Names) != "" {
				known = append(known, backend.Learnt{Addr: a.Addr, Since: time.Unix(a.Since, 0)})
			}
		}
		return known
	}
}
