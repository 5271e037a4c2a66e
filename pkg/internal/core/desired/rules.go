package desired

import (
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// Families returns those in which a record needs rules.
func Families(r *records.Record, p *policy.Policy) []plan.Family {
	var needed []plan.Family
	for _, addr := range r.Owned() {
		if f := plan.FamilyOf(addr); (f == plan.IPv4 || p.EnableIPv6) && !slices.Contains(needed, f) {
			needed = append(needed, f)
		}
	}
	return needed
}

func familiesIn(set backend.RuleSet, m *inventory.Member) []plan.Family {
	if m.Lost != nil {
		return nil
	}
	return slices.DeleteFunc(Families(m.Record, &m.Policy), func(f plan.Family) bool { return !m.Record.Uses(set, f) })
}

// RuleSets lists those in which a member should have rules.
func (s State) RuleSets() []backend.RuleSet {
	return slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool {
		return !slices.ContainsFunc(s.Members, func(m inventory.Member) bool { return len(familiesIn(set, &m)) > 0 })
	})
}

// Rules returns the change that gives each member the rules that it should have in
// a rule set, which may be none. One whose policy is lost keeps what it has.
func (s State) Rules(set backend.RuleSet) (change backend.Change) {
	taken := map[netip.Addr]bool{}
	for _, m := range slices.Backward(s.Members) {
		if m.Lost != nil {
			continue
		}
		e := s.Entry(m, set)
		if e != nil {
			e.Addresses = slices.DeleteFunc(e.Addresses, func(a backend.Address) bool { return taken[a.Addr] })
		}
		if e == nil || len(e.Addresses) == 0 {
			change.Remove = append(change.Remove, m.Record.Key())
			continue
		}
		change.Put = append(change.Put, *e)
		for _, a := range e.Addresses {
			taken[a.Addr] = true
		}
	}
	return change
}

// Entry returns the rules that one member should have in a rule set; nil for none.
func (s State) Entry(m inventory.Member, set backend.RuleSet) *backend.Entry {
	r, families := m.Record, familiesIn(set, &m)
	if len(families) == 0 {
		return nil
	}
	e := &backend.Entry{Names: r.Attachment, Key: r.Key(), Learnt: s.learntBy(m)}
	for _, f := range families {
		e.Missing = missing(&m, f)
		target := set.Target(f, e.Missing)
		target.Network, target.Names = r.Network, m.Ranges
		target.PathOf = func(entry policy.SNAT) plan.Path { return s.Paths.PathOf(&m.Revision.Settings.Egress, entry) }
		target.SplitHooks = r.Backend == backend.NFTables
		program := plan.Compile(&m.Policy, r.Subject(), target, s.Sets)
		for _, addr := range r.Owned() {
			if plan.FamilyOf(addr) == f {
				e.Addresses = append(e.Addresses, backend.Address{Addr: addr, Program: program})
			}
		}
	}
	return e
}

// missing leaves out of an earlier release's rules, when a repair puts them back,
// what that release did not probe the kernel for.
func missing(m *inventory.Member, f plan.Family) backend.Missing {
	missing := *m.Record.Missing(f)
	if !m.Record.IsCurrent() {
		missing.IPsec, missing.Drop = true, !m.Revision.Settings.NamesDropInvalid
	}
	return missing
}

// Differ reports whether two versions of a member have different rules. An
// edited comment makes no difference.
func (s State) Differ(a, b inventory.Member) bool {
	return a.Record.Layout != b.Record.Layout || s.fingerprint(a) != s.fingerprint(b)
}

func (s State) fingerprint(m inventory.Member) string {
	var hashes []byte
	for _, set := range m.Record.RuleSets() {
		e := s.Entry(m, set)
		if e == nil {
			continue
		}
		hashes = fmt.Append(hashes, e.Missing)
		for _, a := range e.Addresses {
			for _, chain := range a.Program {
				if chain != nil {
					hashes = append(hashes, chain.Hash...)
				}
			}
			for _, ranges := range a.Program.ChangingSets() {
				hashes = append(hashes, ranges.Version()...)
			}
		}
	}
	return string(hashes)
}
