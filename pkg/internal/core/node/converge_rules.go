package node

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/guard"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/records"
)

// compare comes before the paths change, since the rules have their marks.
func (c *convergence) compare() {
	all := c.scope.all
	if all == nil {
		return
	}
	c.drifts = map[backend.RuleSet]ruleset.Drift{}
	for _, set := range c.Rules.InUse(all.after) {
		drift, err := c.Rules.Drift(set, all.before)
		c.trouble(err)
		if err == nil {
			c.drifts[set] = drift
		}
	}
	faults, err := c.Guard.Faults(all.before...)
	c.trouble(err)
	c.guardFaults = faults
}

func (c *convergence) guardOne() (err error) {
	switch s := c.scope; {
	case s.adding != nil:
		c.guarded, err = c.Guard.Add(s.adding.Record, s.isNew)
	case s.leaving != nil:
		c.guarded = c.Guard.QuickRemove(s.leaving)
	}
	return err
}

func (c *convergence) guardAll() {
	var err error
	switch s := c.scope; {
	case c.readOnly:
	case c.lost || s.all != nil:
		err = c.Guard.Converge()
	case c.hasSwept() || !c.guarded && (c.removes() || s.adding != nil || s.migrating != nil):
		err = c.Guard.Tidy()
	}
	c.trouble(err)
	if err != nil || len(c.guardFaults) == 0 {
		return
	}
	drift := words.Summary(c.guardFaults)
	c.repairs = append(c.repairs, Repair{guard.Place, drift})
	if !c.readOnly {
		c.State.DriftRepairs++
		c.Logs.Own.Warn("the "+guard.Place+" had been changed, and was put back", "drift", drift)
	}
}

// openPaths comes before the rules that lead to them. It fails an ADD only if that container needs one.
func (c *convergence) openPaths() error {
	switch s := c.scope; {
	case s.all != nil:
		c.trouble(c.settlePaths())
	case s.migrating != nil:
		if m := c.Members(s.migrating)[0]; paths.Uses(&m.Policy) || c.State.Paths != nil {
			return c.settlePaths()
		}
	case s.adding != nil && !c.Paths.Ready(*s.adding):
		err := c.settlePaths()
		if err != nil && paths.Uses(&s.adding.Policy) && !c.Paths.Ready(*s.adding) {
			return err
		}
		c.trouble(err)
	}
	return nil
}

// closePaths takes a path away with its last user, whichever way that went.
func (c *convergence) closePaths() {
	if !c.readOnly && (c.removes() || c.lost) && !c.Paths.Settled(c.lost) {
		c.trouble(c.settlePaths())
	}
}

func (c *convergence) settlePaths() error {
	faults, err := c.Paths.Faults()
	if err != nil {
		return err
	}
	if !c.readOnly {
		remarked, err := c.Paths.Settle()
		if remarked {
			err = errors.Join(err, c.reconcile(ruleset.Goal{Live: true}, backend.RuleSet{Backend: backend.NFTables}))
		}
		if err != nil {
			return err
		}
	}
	if len(faults) == 0 {
		return nil
	}
	drift := words.Summary(faults)
	c.repairs = append(c.repairs, Repair{paths.Place, drift})
	if !c.readOnly {
		c.noteRepair()
		c.Logs.Own.Warn("the "+paths.Place+" had been changed, and were put back", "drift", drift)
	}
	return nil
}

// goal returns the scope's own change to the rules, and where it applies.
func (s scope) goal() (ruleset.Goal, []backend.RuleSet) {
	goal := ruleset.Goal{Records: slices.Clone(s.put), Remove: slices.Clone(s.evict)}
	if s.migrating != nil {
		goal.Records = append(goal.Records, s.migrating)
	}
	if s.adding != nil {
		goal.Records = append(goal.Records, s.adding.Record)
	}
	for _, removal := range s.remove {
		goal.Remove = append(goal.Remove, removal.Key)
	}
	sets := slices.Concat(s.sets, ruleSetsOf(goal.Records))
	return goal, slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool { return !slices.Contains(sets, set) })
}

func ruleSetsOf(some []*records.Record) (sets []backend.RuleSet) {
	for _, r := range some {
		sets = append(sets, r.RuleSets()...)
	}
	return slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool { return !slices.Contains(sets, set) })
}

func (c *convergence) changeRules() error {
	s := c.scope
	if s.all != nil {
		c.changeAllRules()
		return nil
	}
	goal, sets := s.goal()
	for _, set := range sets {
		err := backend.ErrReadFirst
		switch {
		case s.isNew:
			err = c.Rules.QuickAdd(set, s.adding.Record)
		case s.leaving != nil && len(s.put) == 0:
			err = c.Rules.QuickRemove(set, s.leaving)
		}
		if errors.Is(err, backend.ErrReadFirst) {
			err = c.reconcile(goal, set)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// changeAllRules does not let one rule set hold up another.
func (c *convergence) changeAllRules() {
	for _, set := range backend.RuleSets() {
		drift, compared := c.drifts[set]
		faults := drift.All()
		if !compared || len(faults) == 0 && drift.Intact && !c.scope.all.moved {
			continue
		}
		if !c.readOnly {
			counted := c.State.DriftRepairs
			if err := c.reconcile(ruleset.Goal{Live: true, Thorough: true}, set); err != nil {
				c.trouble(err)
				continue
			}
			if len(faults) > 0 && c.State.DriftRepairs == counted {
				c.noteRepair()
			}
		}
		if len(faults) > 0 {
			c.repairs = append(c.repairs, Repair{set.String(), words.Summary(faults)})
		}
	}
}

// settleRecords comes after the rules: a kill must leave a trail.
func (c *convergence) settleRecords() error {
	switch s := c.scope; {
	case s.migrating != nil:
		return c.Records.Update(s.migrating)
	case len(s.remove) > 0:
		return c.Records.Remove(s.remove...)
	}
	return nil
}

// checkOtherRuleSets is the work of an ADD, and of whoever has met damage in its own.
func (c *convergence) checkOtherRuleSets() {
	if s := c.scope; s.all == nil && (s.adding != nil || c.lost) {
		_, done := s.goal()
		c.checkStamps(done)
	}
}

// checkStamps repairs each rule set, but those that are done, whose latest change is no longer in the kernel.
func (c *convergence) checkStamps(done []backend.RuleSet) {
	var live []*records.Record
	if c.lost {
		// The state may have been lost too, so the stamps do not list them all.
		live, _ = c.Live()
	}
	for _, set := range c.Rules.InUse(live) {
		if slices.Contains(done, set) {
			continue
		}
		err := c.Rules.QuickCheck(set)
		if errors.Is(err, backend.ErrReadFirst) {
			err = c.reconcile(ruleset.Goal{Live: true}, set)
		}
		c.trouble(err)
	}
}

func (c *convergence) reconcile(goal ruleset.Goal, sets ...backend.RuleSet) error {
	for _, set := range sets {
		loss, err := c.Rules.Reconcile(set, goal)
		if err != nil {
			return err
		}
		if loss != nil {
			c.noteLoss(set, *loss)
		}
	}
	return nil
}

func (c *convergence) noteLoss(set backend.RuleSet, loss ruleset.Loss) {
	c.lost, c.State.ReplayDue = true, true
	if loss.HadRules {
		// Restored rules may be those of dead containers.
		for _, network := range c.State.Networks {
			network.SweepDue = true
		}
	}
	live, _ := c.Live()
	live = slices.DeleteFunc(live, func(r *records.Record) bool { return !slices.Contains(r.RuleSets(), set) })
	if !loss.HadStamp {
		for _, r := range live {
			if c.scope.adding == nil || r != c.scope.adding.Record {
				c.unstamped = append(c.unstamped, r.Addrs()...)
			}
		}
		return
	}
	c.noteRepair()
	// Each network's log is told, whichever call made the repair.
	repaired := map[logging.Destination]int{}
	for _, r := range live {
		repaired[r.Log()]++
	}
	for to, count := range repaired {
		c.Logs.To(to).Warn("the rules had been flushed or replaced, and were put back", "place", set.String(), "containers", count)
	}
}

func (c *convergence) noteRepair() {
	c.mended = true
	c.State.DriftRepairs++
}
