package foreign

import (
	"slices"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

const firewallChain = "CNI-FORWARD"

// spot is a chain that no reload of portmap's or firewall's rules leaves as it was.
type spot struct {
	table nft.TableID
	chain string
	// target, unless "", picks the rules that lead to it.
	target string
}

func spots() (all []spot) {
	for _, f := range plan.Families() {
		nat, filter, native := iptables.InNFTables(f, "nat"), iptables.InNFTables(f, "filter"), iptables.InNFTables(f, "cni_hostport")
		all = append(all,
			spot{nat, "PREROUTING", portsChain}, spot{nat, portsChain, ""},
			spot{filter, "FORWARD", firewallChain}, spot{filter, firewallChain, ""},
			spot{native, "hostports", ""}, spot{native, "hostip_hostports", ""},
		)
	}
	return all
}

func (s spot) String() string { return s.table.String() + " " + s.chain }

// handles returns those of a spot's rules, oldest first.
func (p *Plugins) handles(s spot) (handles []uint64, err error) {
	rules, err := s.table.Rules(p.Conn, s.chain)
	for _, rule := range rules {
		if s.target == "" || rule.Summary().Next == s.target {
			handles = append(handles, rule.Handle())
		}
	}
	slices.Sort(handles)
	return handles, err
}

// Landmarks implements backend.Others.
func (p *Plugins) Landmarks() (marks []backend.Landmark) {
	for _, s := range spots() {
		table, err := s.table.Describe(p.Conn)
		if err != nil {
			return nil
		}
		if table.State == nft.Absent {
			continue
		}
		handles, err := p.handles(s)
		// Before Linux 4.16 a table has no handle.
		if err != nil || table.Handle == 0 {
			return nil
		}
		if len(handles) > 0 {
			marks = append(marks, backend.Landmark{Chain: s.String(), Table: table.Handle, Oldest: handles[0], Newest: handles[len(handles)-1]})
		}
	}
	return marks
}

// Unmoved implements backend.Others.
func (p *Plugins) Unmoved(marks []backend.Landmark) bool {
	// iptables-legacy has no handles.
	if len(marks) == 0 || slices.ContainsFunc(plan.Families(), xtables.LegacyInUse) {
		return false
	}
	return !slices.ContainsFunc(spots(), func(s spot) bool {
		var mark *backend.Landmark
		if i := slices.IndexFunc(marks, func(m backend.Landmark) bool { return m.Chain == s.String() }); i >= 0 {
			mark = &marks[i]
		}
		return !p.stands(s, mark)
	})
}

// stands reports whether one of the rules that a spot had is left, or for a nil
// mark that it still has none. A rule that is put back has a higher handle.
func (p *Plugins) stands(s spot, mark *backend.Landmark) bool {
	table, err := s.table.Describe(p.Conn)
	if err != nil || table.State == nft.Absent {
		return err == nil && mark == nil
	}
	if mark != nil && mark.Table != table.Handle {
		return false
	}
	if mark != nil && s.table.HasRule(p.Conn, s.chain, mark.Oldest) {
		return true
	}
	handles, err := p.handles(s)
	if err != nil || mark == nil || len(handles) == 0 {
		return err == nil && mark == nil && len(handles) == 0
	}
	mark.Oldest = min(handles[0], mark.Newest)
	return handles[0] <= mark.Newest
}
