package node

import (
	"errors"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
)

// ServedQuestion is install's, before it adopts.
type ServedQuestion struct {
	// Main is the type of the network's main plugin.
	Network, Main string
	Settings      *config.Settings
	// Running holds the containers that have no record. Only their names and Interface count.
	Running []Request
	DryRun  bool
}

// AskServed finds out which case of masquerade: auto holds. Unless it is a dry
// run, the answer is stored, and the containers that have a record follow it.
func (n *Node) AskServed(q ServedQuestion) (served.Status, error) {
	if !q.Settings.Auto() {
		return served.Status{}, nil
	}
	var unrecorded []served.Sender
	for _, req := range q.Running {
		unrecorded = append(unrecorded, served.Sender{Record: records.Of(req.Attachment, req.Interface), Path: req.Interface.Sandbox})
	}
	var known facts.Network
	err := n.changingUnless(q.DryRun, "install "+q.Network, func(h *hold) (err error) {
		known, err = h.askAndFollow(served.Question{Network: q.Network, Main: q.Main, Senders: unrecorded})
		return err
	})
	return served.Judge(known, q.Settings), err
}

func (h *hold) ask(q served.Question) (facts.Network, error) {
	q.DryRun = h.readOnly
	known, answered, err := served.Ask(h.Host, q)
	if answered {
		h.State.Network(q.Network).Asked = true
	}
	return known, err
}

// askAndMove puts the recorded containers ahead of the question's senders. It
// gives their records the answer, and returns those that changed.
func (h *hold) askAndMove(q served.Question) (known facts.Network, moved []*records.Record, err error) {
	live, _ := h.Live() // what cannot be read sends nothing
	q.Senders = append(served.Senders(live, q.Network), q.Senders...)
	known, err = h.ask(q)
	if errors.Is(err, served.ErrNoContainer) {
		err = nil
	}
	if h.readOnly {
		return known, nil, err
	}
	moved, followErr := h.follow(known, live)
	return known, moved, errors.Join(err, followErr)
}

// askAndFollow is askAndMove for a verb, and has the kernel follow too.
func (h *hold) askAndFollow(q served.Question) (facts.Network, error) {
	known, moved, err := h.askAndMove(q)
	if len(moved) == 0 {
		return known, err
	}
	tookOver := slices.ContainsFunc(moved, func(r *records.Record) bool { return !r.Container.Served })
	return known, errors.Join(err, h.converge(scope{put: moved, tookOver: tookOver}).allErrors())
}

// follow gives a network's live records what has become known of it, and returns
// those that changed. They keep their revision.
func (h *hold) follow(known facts.Network, live []*records.Record) (moved []*records.Record, err error) {
	var addrs []netip.Addr
	for _, r := range live {
		rev, err := h.Revisions.Of(r)
		if r.Network != known.Name || err != nil || served.Judge(known, rev.Settings).Served == r.Container.Served {
			continue
		}
		next := *r
		next.Container.Served = !r.Container.Served
		moved, addrs = append(moved, &next), append(addrs, r.Addrs()...)
	}
	if err := h.spareFlows(addrs); err != nil {
		return nil, err
	}
	for i, r := range moved {
		if err := h.Records.Update(r); err != nil {
			return moved[:i], err
		}
	}
	return moved, nil
}

// learnServed tells a new record what is known of its network. Before the lock that spares
// a served pod the wait for ranges. Under it, it catches an answer that has come meanwhile.
func (a *addition) learnServed(store facts.Store) {
	if settings := a.revision.Settings; settings.Auto() {
		a.record.Container.Served = served.Judge(store.Network(a.record.Network), settings).Served
	} else {
		a.record.Container.Served = false
	}
}

// askIfFirst is for a network's first ADD of the boot, before its rules are made.
func (a *addition) askIfFirst(h *hold) {
	r := a.record
	if !a.revision.Settings.Auto() || h.State.Network(r.Network).Asked || len(r.Addresses) == 0 {
		return
	}
	h.State.Network(r.Network).Asked = true
	sender := served.Sender{Record: r, Path: a.request.Interface.Sandbox, New: !a.request.Adopt}
	known, err := h.askAndFollow(served.Question{Network: r.Network, Senders: []served.Sender{sender}})
	if err != nil {
		a.log.Warn("cannot apply the result of masquerade: auto to the network's containers; run ip-masq sync", "error", err)
	}
	a.log.Info(served.Judge(known, a.revision.Settings).Describe(r.Network))
}

// askAfterRepair asks about each network that has a container under auto, since
// whatever took our rules may have taken the other program's.
func (c *convergence) askAfterRepair() {
	if all := c.scope.all; !c.mended || all != nil && all.asked {
		return
	}
	live, err := c.Live()
	c.trouble(err)
	asked := map[string]bool{}
	for _, r := range live {
		if rev, err := c.Revisions.Of(r); asked[r.Network] || err != nil || !rev.Settings.Auto() {
			continue
		}
		asked[r.Network] = true
		_, moved, err := c.askAndMove(served.Question{Network: r.Network})
		c.trouble(err)
		c.trouble(c.reconcile(ruleset.Goal{Records: moved}, ruleSetsOf(moved)...))
	}
}

// ask is for sync, and asks once for each network.
func (y *syncing) ask(h *hold, network string, settings *config.Settings) served.Status {
	if !settings.Auto() {
		return served.Status{}
	}
	known, asked := y.known[network]
	if !asked {
		var err error
		known, err = h.ask(served.Question{Network: network, Senders: served.Senders(y.before, network), Doubts: y.doubts})
		if y.known[network] = known; errors.Is(err, served.ErrNoContainer) {
			y.report.AwaitsContainer = true
		} else {
			y.report.fault(err)
		}
	}
	return served.Judge(known, settings)
}
