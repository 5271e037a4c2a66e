package ruleset

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
)

// Goal is what a rule set is to hold. Attachments that it does not mention stay.
type Goal struct {
	// Records get the rules that they should have there, which may be none.
	Records []*records.Record
	Remove  []names.Key
	// Live stands for every other live record.
	Live bool
	// Thorough also compares the elements of long sets.
	Thorough bool
}

// Loss tells of a rule set that was not as its stamp says, and now is whole again.
type Loss struct {
	// HadStamp is false for one that was not known to hold anything, as at a boot.
	HadStamp bool
	// HadRules is set if it held some attachments, as after a restore.
	HadRules bool
}

// Reconcile brings a rule set to the goal, in one transaction. If its rules were
// flushed, restored or pushed out of place, that also puts back every live container's.
func (rs *Rules) Reconcile(set backend.RuleSet, goal Goal) (loss *Loss, err error) {
	// Other programs may change or flush rules between our reading and writing.
	const attempts = 3
	for range attempts {
		loss, err = rs.reconcileOnce(set, goal)
		if !errors.Is(err, backend.ErrRefused) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("changing the %s rules: %w", set, err)
	}
	return loss, nil
}

func (rs *Rules) reconcileOnce(set backend.RuleSet, goal Goal) (*Loss, error) {
	table, stamp := rs.Kernel.Table(set), rs.Node.State.Stamp(set)
	want := rs.Desired(goal.Records...)
	for _, m := range want.Members {
		if m.Lost != nil {
			return nil, m.Lost
		}
	}
	if !goal.Live && !slices.Contains(want.RuleSets(), set) {
		if present, err := table.Present(); !present || err != nil {
			return nil, err
		}
	}
	view, err := table.Read()
	if err != nil {
		return nil, err
	}
	intact, inPlace := view.Intact(stamp), view.InPlace()
	if goal.Live || !intact || !inPlace {
		others, err := rs.otherLive(goal)
		if err != nil {
			return nil, err
		}
		want.Members = append(rs.Node.Members(others...), want.Members...)
	}
	for _, m := range want.Members {
		// Another container's lost policy must not fail this one.
		if m.Lost != nil && slices.Contains(m.Record.RuleSets(), set) {
			rs.Node.Logs.About(m.Record.Attachment, m.Record.Log()).Warn("cannot put the rules back", "error", m.Lost)
		}
	}
	change := want.Rules(set)
	change.Remove, change.Thorough = append(change.Remove, goal.Remove...), goal.Thorough || !intact
	for _, e := range change.Put {
		for _, a := range e.Addresses {
			rs.Node.Records.Reindex(e.Key, a.Addr)
		}
	}
	next, err := view.Apply(change, stamp)
	if err != nil {
		return nil, err
	}
	rs.Node.State.SetStamp(next)
	if !intact {
		return &Loss{HadStamp: stamp.Epoch != "", HadRules: len(view.Installed()) > 0}, nil
	}
	if !inPlace {
		rs.Node.Logs.Own.Debug("our jumps were out of place, and were put back", "place", set.String())
	}
	return nil, nil
}

// otherLive returns the live records that a goal does not mention.
func (rs *Rules) otherLive(goal Goal) ([]*records.Record, error) {
	mentioned := backend.Change{Remove: goal.Remove}.Keys()
	for _, r := range goal.Records {
		mentioned[r.Key()] = true
	}
	live, err := rs.Node.Live()
	return slices.DeleteFunc(live, func(r *records.Record) bool { return mentioned[r.Key()] }), err
}

// The quick changes list nothing that grows with the node. Each returns
// backend.ErrReadFirst where it takes Reconcile.

// QuickAdd gives rules to an attachment that has none and whose addresses are free.
func (rs *Rules) QuickAdd(set backend.RuleSet, r *records.Record) error {
	want := rs.Desired(r)
	e := want.Entry(want.Members[0], set)
	if e == nil {
		return want.Members[0].Lost
	}
	return rs.keep(rs.Kernel.Table(set).Add(e, rs.Node.State.Stamp(set)))
}

// QuickRemove takes a record's rules away.
func (rs *Rules) QuickRemove(set backend.RuleSet, r *records.Record) error {
	addrs := slices.DeleteFunc(r.Owned(), func(addr netip.Addr) bool { return !r.Uses(set, plan.FamilyOf(addr)) })
	if rs.keep(rs.Kernel.Table(set).Remove(r.Key(), addrs, rs.Node.State.Stamp(set))) != nil {
		return backend.ErrReadFirst
	}
	return nil
}

// QuickCheck looks whether the latest change is still in the kernel.
func (rs *Rules) QuickCheck(set backend.RuleSet) error {
	return rs.keep(rs.Kernel.Table(set).Add(nil, rs.Node.State.Stamp(set)))
}

func (rs *Rules) keep(stamp backend.Stamp, err error) error {
	if err == nil {
		rs.Node.State.SetStamp(stamp)
	}
	return err
}
