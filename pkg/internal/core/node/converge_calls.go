package node

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/wrapped"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// replay brings back portmap's and firewall's rules after a firewall reload.
func (c *convergence) replay(suspects suspicion) {
	if !c.scope.replay || suspects == notLooked {
		return
	}
	if suspects == noSuspect && c.Kernel.Others().NotReloaded(c.State.RuleHandles) {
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
	wasDue, earlier := c.State.ReplayDue, c.State.RuleHandles
	c.State.ReplayDue, c.State.RuleHandles = false, nil
	stored := c.Records.Calls(c.State.BootID)
	if len(stored) == 0 {
		return nil, nil
	}
	live, err := c.Live()
	calls := slices.DeleteFunc(desired.Calls(live, stored), func(call records.Call) bool { return c.Stack.Gone(call.HostLink) })
	if len(calls) == 0 {
		return nil, err
	}
	// What has been read may be from before a reload that the handles come after.
	handles := c.Kernel.Others().RuleHandles()
	if wasDue || !c.Kernel.Others().NotReloaded(earlier) && len(handles) > 0 {
		c.Kernel.Refresh()
	}
	reading := wrapped.Read(c.Kernel.Others())
	if stale, found := reading.Dropped(calls); found {
		c.trouble(c.removeDroppedPorts(calls, stale))
		reading = wrapped.Read(c.Kernel.Others())
	}
	lost, err := reading.Lost(calls, func(call records.Call) bool { return wasDue || call.Key() == c.scope.checked })
	if err == nil && len(lost) == 0 {
		c.State.RuleHandles = handles
	}
	return lost, err
}

// removeDroppedPorts is for restored rules, in which a running container's ID and address had other ports.
// It reports the one that was found first.
func (c *convergence) removeDroppedPorts(calls []records.Call, stale backend.Claim) error {
	c.repairs = append(c.repairs, Repair{string(backend.Portmap), fmt.Sprintf("port %d led to %s, which no longer publishes it", stale.Port.Port, stale.Addr)})
	if c.readOnly {
		return nil
	}
	defer c.Kernel.Refresh()
	return c.removeClaims(func(claim backend.Claim) bool {
		return slices.ContainsFunc(calls, func(call records.Call) bool { return wrapped.IsDropped(call, claim) })
	})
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
