package node

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// suspicion is what an ADD has found by looking for suspects.
type suspicion int

const (
	// notLooked means that it had no reason to.
	notLooked suspicion = iota
	// noSuspect means that a sweep would remove nothing that the ADD answers for.
	noSuspect
	// mustSweep is also the answer for every scope that has no newcomer.
	mustSweep
)

func (c *convergence) lookForSuspects() suspicion {
	r := c.scope.newcomer
	if r == nil || c.scope.replay && c.State.ReplayDue {
		return mustSweep
	}
	network, request := c.State.Network(r.Network), c.scope.sweep
	switch {
	case network.SweepDue || network.Swept.IsZero():
		return mustSweep
	case !sweep.MayMeetPorts(network, r):
		return notLooked
	case request.OnlyOurs:
		return noSuspect
	}
	// After an error the sweep tries again, and reports it.
	claims, err := c.quickCheck(r)
	if err != nil {
		return mustSweep
	}
	network.Watched = sweep.StillClaimed(network.Watched, claims)
	if slices.ContainsFunc(claims, sweep.IsSuspect(r, request.Adding.Ports)) || c.completePorts() != nil {
		return mustSweep
	}
	return noSuspect
}

func (c *convergence) quickCheck(r *records.Record) ([]backend.Claim, error) {
	cache := c.Records.Ports(c.State)
	claims, err := c.Kernel.Others().QuickRead(cache, r.PortmapChain())
	if err != nil {
		return nil, err
	}
	return claims, c.Records.SavePorts(c.State, cache)
}

// completePorts gives an ADD's host ports the rules that portmap has skipped. It
// comes before any removal, while the old rules still show portmap's settings.
func (c *convergence) completePorts() error {
	request, r := c.scope.sweep, c.scope.newcomer
	if len(request.Adding.Ports) == 0 || request.OnlyOurs {
		return nil
	}
	if r == nil {
		r = c.scope.adding.Record
	}
	// portmap forwards to the first address of each family.
	addrs := r.Addrs()
	first := slices.IndexFunc(addrs, netip.Addr.Is6)
	if first < 0 {
		return nil
	}
	return c.Kernel.Others().CompletePorts(r.PortmapChain(), addrs[first], request.Adding.Ports)
}

// DrySweep says what a sweep would remove.
func (v *View) DrySweep(request sweep.Request) (sweep.Report, error) {
	verdicts, err := v.judge(request, v.Kernel.Others())
	if err != nil {
		return sweep.Report{}, err
	}
	return verdicts.Report()
}

func (v *View) judge(request sweep.Request, others backend.Others) (*sweep.Sweep, error) {
	for _, learnt := range sweep.Learn(v.Inventory, request.Adding) {
		*v.State.Network(learnt.Name) = learnt
	}
	return sweep.Run(sweep.Node{Inventory: v.Inventory, Kernel: v.Kernel, Others: others}, request)
}

func (c *convergence) sweep(suspects suspicion) {
	switch {
	case c.scope.sweep == nil || suspects != mustSweep:
	case c.readOnly:
		c.swept, c.sweepErr = c.DrySweep(*c.scope.sweep)
	default:
		c.swept, c.sweepErr = c.sweepAndRemove(*c.scope.sweep)
	}
}

func (c *convergence) sweepAndRemove(request sweep.Request) (sweep.Report, error) {
	if c.scope.adding != nil || c.scope.leaving != nil {
		// One that cannot finish must not slow down every call.
		network := c.State.Network(request.Network)
		network.Swept, network.SweepDue = time.Now().UTC(), false
	}
	incomplete := c.completePorts()
	others := c.Kernel.Others()
	verdicts, err := c.judge(request, others)
	if err != nil {
		return sweep.Report{}, err
	}
	c.hasSwept = true
	unremoved := c.removeDead(verdicts, others)
	for _, network := range c.State.Networks {
		if verdicts.Covered(network.Name) {
			network.Swept = time.Now().UTC()
			network.Watched, network.SweepDue = verdicts.Unsettled(*network)
		}
	}
	report, unread := verdicts.Report()
	c.noteSwept(report.Findings)
	return report, errors.Join(unread, incomplete, unremoved, c.reinstateTwins(), c.tidyFiles(verdicts.MayRemain()))
}

func (c *convergence) removeDead(verdicts *sweep.Sweep, others backend.Others) error {
	othersErr := c.removeDeadClaims(verdicts, others)
	if othersErr != nil {
		verdicts.Unfinished(sweep.Others)
	}
	keys, sets := verdicts.DeadRules()
	oursErr := c.reconcile(ruleset.Goal{Remove: keys}, sets...)
	if oursErr != nil {
		verdicts.Unfinished(sweep.Ours)
	}
	// After the rules, or a stream of packets would bind to a dead DNAT again.
	if isDead := verdicts.DeadFlows(); isDead != nil {
		c.Kernel.ForgetFlows(isDead)
		c.Kernel.AwaitFlows()
	}
	if err := errors.Join(othersErr, oursErr); err != nil {
		return err
	}
	return c.Records.Remove(verdicts.DeadRecords()...)
}

func (c *convergence) removeDeadClaims(verdicts *sweep.Sweep, others backend.Others) error {
	whole, forwards := verdicts.DeadClaims()
	if len(whole)+len(forwards) == 0 {
		return nil
	}
	err := errors.Join(c.Records.ForgetPorts(), others.Remove(whole), others.RemoveForwards(forwards))
	return errors.Join(err, others.PutBack(verdicts.Returned()))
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
