package node

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/core/wrapped"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

func (c *convergence) lookForSuspects() sweep.Outcome {
	s := c.scope
	if s.newcomer == nil || s.replay && c.State.ReplayDue {
		return sweep.Due
	}
	return sweep.LookForSuspects(sweep.Node{Inventory: c.Inventory, Kernel: c.Kernel}, s.newcomer, *s.sweep)
}

func (c *convergence) sweep(suspects sweep.Outcome) {
	request := c.scope.sweep
	if request == nil || suspects != sweep.Due {
		return
	}
	if c.readOnly {
		c.swept, c.sweepErr = c.DrySweep(*request)
		return
	}
	if c.scope.adding != nil || c.scope.leaving != nil {
		// One that cannot finish must not slow down every call.
		network := c.State.Network(request.Network)
		network.Swept, network.SweepDue = time.Now().UTC(), false
	}
	removeRules := func(sets []backend.RuleSet, keys []names.Key) error {
		return c.reconcile(ruleset.Goal{Remove: keys}, sets...)
	}
	c.swept, c.sweepErr = sweep.Run(sweep.Node{Inventory: c.Inventory, Kernel: c.Kernel, RemoveRules: removeRules}, *request)
	c.noteSwept(c.swept.Findings)
	if c.hasSwept() {
		c.sweepErr = errors.Join(c.sweepErr, c.reinstateTwins(), c.tidyFiles(c.swept.MayRemain))
	}
}

func (c *convergence) reinstateTwins() error {
	live, err := c.Live()
	if err != nil {
		return err
	}
	heirs, err := c.reinstate(live)
	return errors.Join(err, c.reconcile(ruleset.Goal{Records: heirs}, ruleSetsOf(heirs)...))
}

func (h *hold) noteSwept(findings []sweep.Finding) {
	for _, f := range findings {
		if f.Removed {
			h.State.SweepRemovals++
			h.Logs.To(h.Revisions.LogOf(f.Network, nil)).Info("swept",
				"network", f.Network, "containerID", f.ContainerID, "plugin", f.Plugin, "object", f.Object, "proof", f.Reason)
		}
	}
}

// tidyFiles removes from them what no record refers to.
func (h *hold) tidyFiles(mayRemain func(chain string) bool) error {
	all, unreadable, err := h.Records.All()
	if err != nil {
		return err
	}
	needed := func(chain string, owner names.Attachment) bool {
		return mayRemain(chain) || slices.ContainsFunc(all, func(r *records.Record) bool { return r.Attachment == owner })
	}
	errs := []error{h.Records.Tidy(), h.Records.Remap(all, needed)}
	if inUse, err := h.Networks(); err == nil {
		errs = append(errs, h.Revisions.Expire(inUse), h.forgetFacts())
	}
	// A newer release's record may name any revision.
	if !slices.ContainsFunc(unreadable, func(u records.Unreadable) bool { return !errors.Is(u.Err, records.ErrCorrupt) }) {
		errs = append(errs, h.Revisions.Prune(all))
	}
	return errors.Join(errs...)
}

// forgetFacts drops what is known of each network that has no policy any more.
func (h *hold) forgetFacts() error {
	networks, err := h.Revisions.Networks()
	if err != nil {
		return err
	}
	return h.Facts.Keep(networks)
}

// replay brings back portmap's and firewall's rules after a firewall reload.
func (c *convergence) replay(suspects sweep.Outcome) {
	if !c.scope.replay || suspects == sweep.NotLooked {
		return
	}
	if suspects == sweep.NoSuspect && c.Kernel.Others().Unmoved(c.State.Landmarks) {
		return
	}
	lost, err := c.lostCalls()
	c.trouble(err)
	if !c.readOnly {
		lost = c.callAgain(lost)
	}
	for _, call := range lost {
		c.repairs = append(c.repairs, Repair{string(call.Plugin), "the rules of " + call.String() + " were gone"})
	}
}

func (c *convergence) lostCalls() ([]records.Call, error) {
	// Cleared first, since the next reload may come while we work.
	wasDue, earlier := c.State.ReplayDue, c.State.Landmarks
	c.State.ReplayDue, c.State.Landmarks = false, nil
	stored := c.Records.Calls(c.State.BootID)
	if len(stored) == 0 {
		return nil, nil
	}
	live, err := c.Live()
	calls := slices.DeleteFunc(desired.Calls(live, stored), func(call records.Call) bool { return c.Stack.Gone(call.HostLink) })
	if len(calls) == 0 {
		return nil, err
	}
	// What has been read may be from before a reload that the landmarks come after.
	landmarks := c.Kernel.Others().Landmarks()
	if wasDue || !c.Kernel.Others().Unmoved(earlier) && len(landmarks) > 0 {
		c.Kernel.Refresh()
	}
	lost, err := wrapped.Lost(c.Kernel.Others(), calls, func(call records.Call) bool { return wasDue || call.Key() == c.scope.checked })
	if err == nil && len(lost) == 0 {
		c.State.Landmarks = landmarks
	}
	return lost, err
}

func (c *convergence) callAgain(lost []records.Call) (made []records.Call) {
	for _, call := range lost {
		// On a full node this takes a while, and those who wait should see it move.
		c.lock.Note(fmt.Sprintf("%s for %s", call.Plugin, call.ContainerID))
		err := wrapped.Replay(call, c.lock.Files())
		if err == nil {
			made = append(made, call)
			continue
		}
		c.State.ReplayDue = true
		c.trouble(fmt.Errorf("putting back %s's rules of %s: %w", call.Plugin, call.Attachment, err))
		if backend.Stalled(err) {
			break
		}
	}
	if len(made) > 0 {
		// portmap puts its jump ahead of ours.
		c.Kernel.Refresh()
		c.checkStamps(nil)
		c.State.DriftRepairs++
	}
	return made
}
