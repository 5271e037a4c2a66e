package ruleset

import (
	"errors"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
)

// AddNew gives rules to an attachment that has none and whose addresses are
// free. Its fast path lists nothing that grows with the node, and deletes nothing.
func (rs *Rules) AddNew(r *records.Record) error {
	for _, set := range r.RuleSets() {
		e, err := rs.entry(r, set)
		if e != nil {
			err = rs.tryFastPath(set, e, Goal{Records: []*records.Record{r}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// RemoveRecorded takes a record's rules away by the fast path. It returns the
// rule sets in which that is closed.
func (rs *Rules) RemoveRecorded(r *records.Record) (left []backend.RuleSet) {
	rs.pathsInDoubt = true
	for _, set := range r.RuleSets() {
		addrs := slices.DeleteFunc(r.Owned(), func(addr netip.Addr) bool { return !r.Uses(set, plan.FamilyOf(addr)) })
		if stamp, err := rs.Kernel.Table(set).Remove(r.Key(), addrs, rs.State.Stamp(set)); err == nil {
			rs.State.SetStamp(stamp)
		} else {
			left = append(left, set)
		}
	}
	return left
}

// CheckStamps repairs each rule set, but those that are done, whose latest
// change is no longer in the kernel.
func (rs *Rules) CheckStamps(done []backend.RuleSet) error {
	var live []*records.Record
	if rs.WereLost {
		// The state may have been lost too, so the stamps do not list them all.
		all, _, _ := rs.Records.All()
		live = rs.Liveness.Live(all)
	}
	var errs []error
	for _, set := range rs.InUse(live) {
		if !slices.Contains(done, set) {
			errs = append(errs, rs.tryFastPath(set, nil, Goal{Live: true}))
		}
	}
	return errors.Join(errs...)
}

func (rs *Rules) tryFastPath(set backend.RuleSet, e *backend.Entry, otherwise Goal) error {
	stamp, err := rs.Kernel.Table(set).Add(e, rs.State.Stamp(set))
	if errors.Is(err, backend.ErrReadFirst) {
		return rs.Reconcile([]backend.RuleSet{set}, otherwise)
	}
	if err == nil {
		rs.State.SetStamp(stamp)
	}
	return err
}

// Sightings is what LookFlushed remembers between its calls.
type Sightings map[backend.RuleSet]backend.Sighting

// LookFlushed reports whether a rule set has lost our rules. It is cheap enough to poll.
func (rs *Rules) LookFlushed(sightings Sightings) bool {
	return rs.Paths.LookLost() || slices.ContainsFunc(rs.State.Stamps, func(s backend.Stamp) bool {
		seen := sightings[s.RuleSet]
		flushed := rs.Kernel.Table(s.RuleSet).LooksFlushed(s, &seen)
		sightings[s.RuleSet] = seen
		return flushed
	})
}
