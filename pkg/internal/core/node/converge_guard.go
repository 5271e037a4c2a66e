package node

import (
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/guard"
	"ip-masq/pkg/internal/store/records"
)

func (c *convergence) guardOne() error {
	switch s := c.scope; {
	case s.adding != nil && s.adding.Record.AwaitsLink:
		// Link adds it whole, which is quick.
		c.guarded = s.isNew
	case s.adding != nil:
		return c.guardArrival(s.adding.Record)
	}
	return nil
}

// guardArrival fails only a container that is to be guarded. Another's veth can wait for guardAll.
func (c *convergence) guardArrival(r *records.Record) error {
	c.guarded = c.Guard.QuickAdd(r, c.scope.isNew)
	if c.guarded || !c.Guard.Guards(r) {
		return nil
	}
	if err := c.reconcileGuard(); err != nil {
		return err
	}
	c.guarded = true
	return c.Guard.Refusal(r)
}

func (c *convergence) guardAll() {
	var err error
	switch s := c.scope; {
	case c.readOnly:
	case c.lost || s.all != nil:
		err = c.reconcileGuard()
	case c.hasSwept || !c.guarded && (c.removes() || s.adding != nil || s.migrating != nil):
		err = c.tidyGuard()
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

// tidyGuard makes no tables on a node that has none.
func (c *convergence) tidyGuard() error {
	present, err := c.Guard.Present()
	if !present {
		return err
	}
	return c.reconcileGuard()
}

func (c *convergence) reconcileGuard() error {
	stamp, err := c.Guard.Reconcile()
	if err == nil {
		c.State.Guard = stamp
	}
	return err
}
