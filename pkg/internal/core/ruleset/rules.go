// Package ruleset keeps the kernel's rules in line with the records, whichever
// back end holds them.
package ruleset

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Rules is our rules, for one hold of the node lock.
type Rules struct {
	Kernel    backend.Kernel
	Records   records.Store
	Revisions *revisions.Store
	State     *records.State
	Liveness  *records.Liveness
	Logs      logging.Logs
	Paths     *paths.Keeper

	// WereLost is set once a rule set was not as its stamp says, or had none.
	WereLost bool
	// Repaired is set once rules that had been there were put back.
	Repaired bool
	sets     plan.Sets
	// pathsInDoubt is set once a path may have lost its last user, or have been flushed.
	pathsInDoubt bool
}

// families returns the families in which a record needs rules.
func families(r *records.Record, p *policy.Policy) []plan.Family {
	var needed []plan.Family
	for _, addr := range r.Owned() {
		if f := plan.FamilyOf(addr); (f == plan.IPv4 || p.EnableIPv6) && !slices.Contains(needed, f) {
			needed = append(needed, f)
		}
	}
	return needed
}

// entry returns the rules that a record should have in a rule set; nil for none.
func (rs *Rules) entry(r *records.Record, set backend.RuleSet) (*backend.Entry, error) {
	if !r.Uses(set, plan.IPv4) && !r.Uses(set, plan.IPv6) {
		return nil, nil
	}
	p, err := rs.Revisions.PolicyOf(r)
	if err != nil {
		return nil, err
	}
	e := &backend.Entry{Names: r.Attachment, Key: r.Key()}
	for _, f := range families(r, &p) {
		if !r.Uses(set, f) {
			continue
		}
		e.Missing = rs.missingFor(r, f)
		target := set.Target(f, e.Missing)
		target.Network, target.PathOf = r.Network, rs.Paths.PathOf(r)
		target.SplitHooks = r.Backend == backend.NFTables && r.DecidesTwice
		program := plan.Compile(&p, r.Subject(), target, &rs.sets)
		for _, addr := range r.Owned() {
			if plan.FamilyOf(addr) == f {
				e.Addresses = append(e.Addresses, backend.Address{Addr: addr, Program: program})
			}
		}
	}
	if len(e.Addresses) == 0 {
		return nil, nil
	}
	return e, nil
}

// missingFor leaves out of an earlier release's rules, when a repair puts them back,
// what that release did not probe the kernel for.
func (rs *Rules) missingFor(r *records.Record, f plan.Family) backend.Missing {
	missing := *r.Missing(f)
	if !r.IsCurrent() {
		rev, err := rs.Revisions.Of(r)
		missing.IPsec, missing.Drop = true, err != nil || !rev.Settings.NamesDropInvalid
	}
	return missing
}

// Needed lists the rule sets in which one of the records should have rules.
func (rs *Rules) Needed(some ...*records.Record) []backend.RuleSet {
	return slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool {
		return !slices.ContainsFunc(some, func(r *records.Record) bool {
			if !slices.Contains(r.RuleSets(), set) {
				return false
			}
			e, _ := rs.entry(r, set) // the loss of a policy is reported by itself
			return e != nil
		})
	})
}

// InUse is Needed, and the rule sets that hold something by their stamp.
func (rs *Rules) InUse(live []*records.Record) []backend.RuleSet {
	needed := rs.Needed(live...)
	return slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool {
		return rs.State.Stamp(set).Epoch == "" && !slices.Contains(needed, set)
	})
}

// Differ reports whether two versions of a record have different rules. An
// edited comment makes no difference.
func (rs *Rules) Differ(a, b *records.Record) bool {
	return a.Layout != b.Layout || rs.fingerprint(a) != rs.fingerprint(b)
}

func (rs *Rules) fingerprint(r *records.Record) string {
	var hashes []byte
	for _, set := range r.RuleSets() {
		e, _ := rs.entry(r, set)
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
		}
	}
	return string(hashes)
}
