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

// sharedChain is one that no reload of portmap's or firewall's rules leaves as it was.
type sharedChain struct {
	table nft.TableID
	chain string
	// target, unless "", picks the rules that lead to it.
	target string
}

func sharedChains() (all []sharedChain) {
	for _, f := range plan.Families() {
		nat, filter, native := iptables.InNFTables(f, "nat"), iptables.InNFTables(f, "filter"), iptables.InNFTables(f, "cni_hostport")
		all = append(all,
			sharedChain{nat, "PREROUTING", portsChain}, sharedChain{nat, portsChain, ""},
			sharedChain{filter, "FORWARD", firewallChain}, sharedChain{filter, firewallChain, ""},
			sharedChain{native, "hostports", ""}, sharedChain{native, "hostip_hostports", ""},
		)
	}
	return all
}

func (s sharedChain) String() string { return s.table.String() + " " + s.chain }

// handles returns those of a chain's rules, oldest first.
func (p *Plugins) handles(s sharedChain) (handles []uint64, err error) {
	rules, err := s.table.Rules(p.Conn, s.chain)
	for _, rule := range rules {
		if s.target == "" || rule.Summary().Next == s.target {
			handles = append(handles, rule.Handle())
		}
	}
	slices.Sort(handles)
	return handles, err
}

// RuleHandles implements backend.Others.
func (p *Plugins) RuleHandles() (ranges []backend.HandleRange) {
	for _, s := range sharedChains() {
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
			ranges = append(ranges, backend.HandleRange{Chain: s.String(), Table: table.Handle, Oldest: handles[0], Newest: handles[len(handles)-1]})
		}
	}
	return ranges
}

// NotReloaded implements backend.Others.
func (p *Plugins) NotReloaded(ranges []backend.HandleRange) bool {
	// iptables-legacy has no handles.
	if len(ranges) == 0 || slices.ContainsFunc(plan.Families(), xtables.LegacyInUse) {
		return false
	}
	return !slices.ContainsFunc(sharedChains(), func(s sharedChain) bool {
		var noted *backend.HandleRange
		if i := slices.IndexFunc(ranges, func(r backend.HandleRange) bool { return r.Chain == s.String() }); i >= 0 {
			noted = &ranges[i]
		}
		return !p.stands(s, noted)
	})
}

// stands reports whether one of the rules that a chain had is left, or if none
// was noted that it still has none. A rule that is put back has a higher handle.
func (p *Plugins) stands(s sharedChain, noted *backend.HandleRange) bool {
	table, err := s.table.Describe(p.Conn)
	if err != nil || table.State == nft.Absent {
		return err == nil && noted == nil
	}
	if noted != nil && noted.Table != table.Handle {
		return false
	}
	if noted != nil && s.table.HasRule(p.Conn, s.chain, noted.Oldest) {
		return true
	}
	handles, err := p.handles(s)
	if err != nil || noted == nil || len(handles) == 0 {
		return err == nil && noted == nil && len(handles) == 0
	}
	noted.Oldest = min(handles[0], noted.Newest)
	return handles[0] <= noted.Newest
}
