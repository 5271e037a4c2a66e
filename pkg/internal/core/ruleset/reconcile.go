package ruleset

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/logging"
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

// Reconcile brings each rule set to the goal, in one transaction. If its rules
// were flushed, restored or pushed out of place, that also puts back every live
// container's.
func (rs *Rules) Reconcile(sets []backend.RuleSet, goal Goal) error {
	// Other programs may change or flush rules between our reading and writing.
	const attempts = 3
	rs.pathsInDoubt = rs.pathsInDoubt || len(goal.Records) == 0
	for _, set := range sets {
		err := backend.ErrRefused
		for attempt := 0; attempt < attempts && errors.Is(err, backend.ErrRefused); attempt++ {
			err = rs.reconcileOnce(set, goal)
		}
		if err != nil {
			return fmt.Errorf("changing the %s rules: %w", set, err)
		}
	}
	return nil
}

func (rs *Rules) reconcileOnce(set backend.RuleSet, goal Goal) error {
	table, stamp := rs.Kernel.Table(set), rs.State.Stamp(set)
	change := backend.Change{Remove: slices.Clone(goal.Remove), Thorough: goal.Thorough}
	if err := rs.addRecords(&change, set, goal.Records); err != nil {
		return err
	}
	if len(change.Put) == 0 && !goal.Live {
		if present, err := table.Present(); !present || err != nil {
			return err
		}
	}
	view, err := table.Read()
	if err != nil {
		return err
	}
	intact, inPlace := view.Intact(stamp), view.InPlace()
	var live []*records.Record
	if goal.Live || !intact || !inPlace {
		all, _, err := rs.Records.All()
		if err != nil {
			return err
		}
		live = rs.Liveness.Live(all)
		// Another container's lost policy must not fail this one.
		_ = rs.addRecords(&change, set, live)
		change.Thorough = change.Thorough || !intact
	}
	next, err := view.Apply(change, stamp)
	if err != nil {
		return err
	}
	rs.State.SetStamp(next)
	if !intact {
		rs.noteLoss(view, stamp, live)
	} else if !inPlace {
		rs.Logs.Own.Debug("our jumps were out of place, and were put back", "place", set.String())
	}
	return nil
}

// Repair is Reconcile for every live record, after Drift has found faults or a
// sync has moved records.
func (rs *Rules) Repair(sets []backend.RuleSet, faults []string) error {
	repairs := rs.State.DriftRepairs
	err := rs.Reconcile(sets, Goal{Live: true, Thorough: true})
	if err == nil && len(faults) > 0 {
		rs.State.DriftRepairs, rs.Repaired = repairs+1, true
	}
	return err
}

// addRecords adds the records that the change does not mention yet. Where two
// claim one address, the change's or else the newer has it.
func (rs *Rules) addRecords(change *backend.Change, set backend.RuleSet, oldestFirst []*records.Record) (lost error) {
	mentioned, taken := change.Keys(), change.Addresses()
	for _, r := range slices.Backward(oldestFirst) {
		if mentioned[r.Key()] {
			continue
		}
		e, err := rs.entry(r, set)
		if err != nil {
			rs.Logs.About(r.Attachment, r.Log()).Warn("cannot put the rules back", "error", err)
			lost = err
			continue
		}
		if e != nil {
			e.Addresses = slices.DeleteFunc(e.Addresses, func(a backend.Address) bool { return taken[a.Addr] })
		}
		if e == nil || len(e.Addresses) == 0 {
			change.Remove = append(change.Remove, r.Key())
			continue
		}
		change.Put = append(change.Put, *e)
		for _, a := range e.Addresses {
			taken[a.Addr] = true
			rs.Records.Reindex(e.Key, a.Addr)
		}
	}
	return lost
}

func (rs *Rules) noteLoss(before backend.View, stamp backend.Stamp, live []*records.Record) {
	rs.WereLost, rs.State.ReplayDue, rs.pathsInDoubt = true, true, true
	if len(before.Installed()) > 0 {
		// Restored rules may be those of dead containers.
		for _, network := range rs.State.Networks {
			network.Swept = time.Time{}
		}
	}
	if stamp.Epoch == "" {
		return
	}
	rs.State.DriftRepairs++
	rs.Repaired = true
	// Each network's log is told, whichever call made the repair.
	repaired := map[logging.Destination]int{}
	for _, r := range live {
		if slices.Contains(r.RuleSets(), stamp.RuleSet) {
			repaired[r.Log()]++
		}
	}
	for to, count := range repaired {
		rs.Logs.To(to).Warn("the rules had been flushed or replaced, and were put back", "place", stamp.RuleSet.String(), "containers", count)
	}
}

// Reinstate gives each live record back the addresses that it lost to a
// container that has since gone, and returns them.
func (rs *Rules) Reinstate(live []*records.Record) (regained []netip.Addr, err error) {
	owned := map[netip.Addr]bool{}
	for _, r := range live {
		for _, addr := range r.Owned() {
			owned[addr] = true
		}
	}
	for _, r := range slices.Backward(live) {
		free := slices.DeleteFunc(slices.Clone(r.Lost), func(addr netip.Addr) bool { return owned[addr] })
		if len(free) == 0 {
			continue
		}
		r.Lost = slices.DeleteFunc(r.Lost, func(addr netip.Addr) bool { return !owned[addr] })
		r.Follows = false
		for _, addr := range free {
			owned[addr] = true
		}
		if err := rs.Records.Put(r, nil); err != nil {
			return regained, err
		}
		if err := rs.Reconcile(r.RuleSets(), Goal{Records: []*records.Record{r}}); err != nil {
			return regained, err
		}
		regained = append(regained, free...)
		rs.Logs.About(r.Attachment, r.Log()).Info("has its addresses back", "addresses", free)
	}
	return regained, nil
}
