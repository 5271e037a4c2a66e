package node

import (
	"errors"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/rules/backend"
)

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
