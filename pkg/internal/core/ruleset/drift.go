package ruleset

import (
	"errors"
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Drift is how a rule set differs from some records.
type Drift struct {
	Faults []string
	// Displaced is set if another program has put a rule ahead of our jumps.
	Displaced bool
	// Intact is set if the latest change is still there.
	Intact bool
}

// All returns the faults, or if there are none and the jumps are displaced, that.
func (d Drift) All() []string {
	if len(d.Faults) == 0 && d.Displaced {
		return []string{"ip-masq's jumps are no longer first and last in POSTROUTING"}
	}
	return d.Faults
}

// Drift compares a rule set with live records, and changes nothing.
func (rs *Rules) Drift(set backend.RuleSet, live []*records.Record) (Drift, error) {
	defer rs.Node.PauseLearning()()
	view, err := rs.Kernel.Table(set).Read()
	if err != nil {
		return Drift{}, err
	}
	installed := map[names.Key]bool{}
	for _, i := range view.Installed() {
		installed[i.Key] = true
	}
	d := Drift{Displaced: !view.InPlace(), Intact: view.Intact(rs.Node.State.Stamp(set))}
	want := rs.Desired(live...)
	for _, m := range want.Members {
		r, e := m.Record, want.Entry(m, set)
		switch {
		case m.Lost != nil: // the loss of a policy is reported by itself
		case e != nil && !r.IsCurrent():
			if !installed[r.Key()] {
				d.Faults = append(d.Faults, fmt.Sprintf("%s has no rules", r.Attachment))
			}
		case e != nil:
			faults, err := view.Diff(*e)
			if err != nil {
				return Drift{}, err
			}
			d.Faults = append(d.Faults, faults...)
		case slices.Contains(r.RuleSets(), set) && installed[r.Key()]:
			d.Faults = append(d.Faults, fmt.Sprintf("%s has rules that its policy does not ask for", r.Attachment))
		}
	}
	slices.Sort(d.Faults)
	d.Faults = slices.Compact(d.Faults)
	return d, nil
}

// Faults is Drift for one record, in each rule set that it needs.
func (rs *Rules) Faults(r *records.Record) (faults []string, err error) {
	for _, set := range rs.Desired(r).RuleSets() {
		drift, err := rs.Drift(set, []*records.Record{r})
		if err != nil {
			return nil, err
		}
		for _, fault := range drift.Faults {
			faults = append(faults, set.String()+": "+fault)
		}
	}
	return faults, nil
}

// Found is what a rule set holds of ours.
type Found struct {
	RuleSet    backend.RuleSet
	Installed  []backend.Installed
	HasOrphans bool
}

// Find reads the rule sets that may hold anything of ours. The error
// names those that cannot be read.
func Find(kernel backend.Kernel, state *records.State, known []*records.Record) (found []Found, err error) {
	var errs []error
	for _, set := range backend.RuleSets() {
		table := kernel.Table(set)
		present, err := table.Present()
		if !present {
			errs = append(errs, err)
			continue
		}
		view, err := table.Read()
		if err == nil {
			found = append(found, Found{set, view.Installed(), view.HasOrphans()})
			continue
		}
		used := state.Stamp(set).Epoch != "" || slices.ContainsFunc(known, func(r *records.Record) bool { return slices.Contains(r.RuleSets(), set) })
		// Someone else's table, on a node without its program, is not our concern.
		if used || !errors.Is(err, backend.ErrNoProgram) {
			errs = append(errs, fmt.Errorf("our rules in %s cannot be read: %w", set, err))
		}
	}
	return found, errors.Join(errs...)
}
