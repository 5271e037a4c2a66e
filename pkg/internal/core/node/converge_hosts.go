package node

import (
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/hosts"
)

// holdReplies comes before the rules, so that a container never has those while its lookups
// pass unlearnt. It fails an ADD only if that container's policy has hosts.
func (c *convergence) holdReplies() error {
	s := c.scope
	switch {
	case s.all != nil:
		c.trouble(c.reviewReplies())
	case s.adding != nil && desired.Asks(*s.adding):
		if !c.Hosts.QuickAdd(*s.adding) {
			return c.Hosts.Reconcile()
		}
	case c.Hosts.LooksFlushed():
		c.trouble(c.Hosts.Reconcile())
	}
	return nil
}

func (c *convergence) reviewReplies() error {
	faults, err := c.Hosts.Faults(c.scope.all.before...)
	if err == nil && !c.readOnly {
		err = c.Hosts.Reconcile()
	}
	if err != nil || len(faults) == 0 {
		return err
	}
	drift := words.Summary(faults)
	c.repairs = append(c.repairs, Repair{hosts.Place, drift})
	if !c.readOnly {
		c.State.DriftRepairs++
		c.Logs.Own.Warn("the "+hosts.Place+" had been changed, and were put back", "drift", drift)
	}
	return nil
}

// forgetLearnt comes before a new container's record is written, since an earlier one may have had its names.
func (a *addition) forgetLearnt(h *hold) error {
	if !h.Hosts.InUse() && !a.policy.HasHosts() {
		return nil
	}
	return h.Revisions.Learnt.Forget(a.record.Key())
}

func (h *hold) resumeLearning() {
	if h.resume != nil {
		h.resume()
		h.resume = nil
	}
}

// releaseReplies lets go of the containers that have left, or whose policy has lost its hosts.
func (c *convergence) releaseReplies() {
	s := c.scope
	changed := c.removes() || s.adding != nil && !s.isNew
	// Others than the ADD's container may have come to need the tables, or the state may have been lost.
	inDoubt := s.undone || s.migrating != nil || len(s.put) > 0 || s.all == nil && len(c.unstamped) > 0
	if !c.readOnly && (c.Hosts.InUse() && changed || inDoubt) {
		c.trouble(c.Hosts.Reconcile())
	}
}
