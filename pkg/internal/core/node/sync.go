package node

import (
	"fmt"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/gap"
	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/core/wrapped"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// SyncReport says what a sync did.
type SyncReport struct {
	// Moved lists the attachments whose policy changed.
	Moved    []names.Attachment `json:"moved"`
	Repaired []Repair           `json:"repaired"`
	Swept    []sweep.Finding    `json:"swept"`
	// Affected lists the open connections whose like now get another source.
	Affected []outdated.Group `json:"affected"`
	// Serves names the gateways of which this node is a part.
	Serves []string `json:"serves,omitempty"`
	// FlushedFlows counts the conntrack entries that were deleted.
	FlushedFlows int      `json:"flushedFlows"`
	Warnings     []string `json:"warnings"`
	// Faults lists what could not be done. The rest was done all the same.
	Faults []string `json:"faults"`

	// Settings holds each network's current settings.
	Settings []*config.Settings `json:"-"`
	// AwaitsContainer is set if a network under masquerade: auto had none to send a test packet from.
	AwaitsContainer bool `json:"-"`
}

// Repair is drift that was put right.
type Repair struct {
	Place string `json:"place"`
	Drift string `json:"drift"`
}

func (r *SyncReport) fault(err error) {
	if err != nil && !slices.Contains(r.Faults, err.Error()) {
		r.Faults = append(r.Faults, err.Error())
	}
}

func (r *SyncReport) warn(text string) {
	if !slices.Contains(r.Warnings, text) {
		r.Warnings = append(r.Warnings, text)
	}
}

// syncing is one sync.
type syncing struct {
	report SyncReport
	today  revisions.Today
	// before and after hold the live records as they were and as they are.
	before, after []*records.Record
	known         map[string]facts.Network
	doubts        served.Doubts
}

func (n *Node) newSync() *syncing {
	return &syncing{known: map[string]facts.Network{}, doubts: n.Doubts, today: revisions.Today{Store: n.host.Revisions}, report: SyncReport{
		Moved: []names.Attachment{}, Repaired: []Repair{}, Swept: []sweep.Finding{}, Affected: []outdated.Group{}, Warnings: []string{}, Faults: []string{},
	}}
}

// Sync moves running containers to the current policy files, repairs drift and
// sweeps. With flushFlows it then ends the flows whose source is no longer right.
func (n *Node) Sync(flushFlows bool) (SyncReport, error) {
	y := n.newSync()
	err := n.host.Locked("sync", y.run)
	if err == nil && flushFlows {
		y.report.Affected, y.report.FlushedFlows, err = outdated.Between(n.host.Revisions, y.before, y.after).Flush()
	} else if err == nil && len(y.report.Moved) > 0 {
		y.listAffected()
	}
	return y.report, err
}

// PreviewSync reports what Sync would do, and changes nothing.
func (n *Node) PreviewSync() (SyncReport, error) {
	y := n.newSync()
	s, err := n.host.BeginReading()
	if err != nil {
		return y.report, err
	}
	err = y.run(s)
	s.End()
	if err == nil {
		y.listAffected()
	}
	return y.report, err
}

func (y *syncing) listAffected() {
	var err error
	y.report.Affected, err = outdated.Between(y.today.Store, y.before, y.after).List()
	if err != nil {
		y.report.warn("cannot tell which open connections are affected: " + err.Error())
	}
}

// LooksFlushed reports, cheaply enough to poll, whether the kernel has lost our
// rules. It takes no lock, so during a change it may raise a false alarm.
func (n *Node) LooksFlushed() bool {
	s, err := n.host.Peek()
	if err != nil {
		return false
	}
	defer s.End()
	return s.Rules.LookFlushed(n.sightings) || s.Guard.LooksFlushed()
}

func (y *syncing) run(s *session.Session) error {
	s.Rules.Paths.Reviews = true
	all, unreadable, err := s.AllRecords()
	if err != nil {
		return err
	}
	for _, u := range unreadable {
		y.report.warn(u.Err.Error())
	}
	networks, err := s.Host.Networks(all)
	if err != nil {
		return err
	}
	y.before, s.State.Relay = s.Liveness.Live(all), s.Host.Stack.Relay()
	for _, r := range y.before {
		if !slices.Contains(networks, r.Network) {
			networks = append(networks, r.Network)
		}
		moved, err := y.move(s, r)
		y.report.fault(err)
		y.after = append(y.after, moved)
	}
	for _, network := range networks {
		y.markGood(s, network)
	}
	y.findRole(s, networks)
	// Drift is told from a move by comparing with the records and the marks as they were.
	sets := s.Rules.InUse(y.after)
	drifts, errs := make([]ruleset.Drift, len(sets)), make([]error, len(sets))
	for i, set := range sets {
		drifts[i], errs[i] = s.Rules.Drift(set, y.before)
	}
	y.settlePaths(s)
	for i, set := range sets {
		if y.report.fault(errs[i]); errs[i] == nil {
			y.report.fault(y.reconcile(s, set, drifts[i]))
		}
	}
	if !s.ReadOnly {
		gap.Review(s, y.before, y.after)
		y.report.fault(pods.FollowRanges(s.Host.Revisions, y.report.Settings, y.after))
	}

	swept, err := sweep.Run(s, sweep.Request{})
	y.report.fault(err)
	y.report.Swept = append(y.report.Swept, slices.DeleteFunc(swept.Findings, func(f sweep.Finding) bool { return !f.Removed })...)
	for _, warning := range swept.Warnings {
		y.report.warn(warning.Error())
	}
	y.convergeGuard(s)
	replayed, err := wrapped.Replay(s, "")
	y.report.fault(err)
	for _, call := range replayed {
		y.report.Repaired = append(y.report.Repaired, Repair{string(call.Plugin), "the rules of " + call.String() + " were gone"})
	}
	if len(y.report.Faults) == 0 {
		s.State.LastGoodSync = time.Now().UTC()
	}
	return nil
}

// markGood goes by the entry of the network's latest ADD, whatever older containers have.
func (y *syncing) markGood(s *session.Session, network string) {
	latest, err := s.Host.Revisions.LastGood(network)
	for _, r := range slices.Backward(y.after) {
		if err != nil && r.Network == network {
			latest, err = s.Host.Revisions.Of(r)
		}
	}
	if err != nil {
		return // the next ADD writes a torn one again
	}
	rev := y.current(s, network, latest)
	if rev == nil {
		return
	}
	y.ask(s, network, rev.Settings)
	if y.report.Settings = append(y.report.Settings, rev.Settings); !s.ReadOnly {
		y.report.fault(s.Host.Revisions.MarkGood(network, rev))
	}
}

// current stores what old's conflist entry gives with today's files. It is nil if that cannot be had.
func (y *syncing) current(s *session.Session, network string, old *revisions.Revision) *revisions.Revision {
	rev, first, err := y.today.For(network, old)
	if err == nil && !s.ReadOnly {
		err = s.Host.Revisions.Put(rev)
	}
	switch {
	case !first:
	case err != nil:
		s.State.PolicyErrors++
		y.report.fault(fmt.Errorf("network %s: %w", network, err))
	case rev.Fault != nil:
		s.State.PolicyErrors++
		y.report.fault(fmt.Errorf("network %s stays on its last good policy: %w", network, rev.Fault))
	case rev.Fresh:
		for _, warning := range rev.Warnings {
			y.report.warn(warning.String())
		}
	}
	if err != nil {
		return nil
	}
	return rev
}

// move returns the record as it is afterwards: with the current revision, if it can have that.
func (y *syncing) move(s *session.Session, r *records.Record) (*records.Record, error) {
	old, err := s.Host.Revisions.Of(r)
	if err != nil {
		return r, err
	}
	rev := y.current(s, r.Network, old)
	if rev == nil {
		return r, nil
	}
	told := *r
	told.Container.Served, told.Relay = y.ask(s, r.Network, rev.Settings).Served, s.State.Relay
	moved, err := pods.Moved(s.Host.Revisions, &told, rev)
	if err != nil || moved == &told && told.Container.Served == r.Container.Served && told.Relay == r.Relay {
		return r, err
	}
	s.Host.Revisions.NoteChange(r, moved)
	p, err := s.Host.Revisions.PolicyOf(moved)
	if err == nil {
		err = s.Rules.CheckFeatures(moved, rev.Settings, &p)
	}
	if err == nil && !s.ReadOnly {
		err = pods.Save(s.Host, moved)
	}
	if err != nil {
		return r, fmt.Errorf("network %s: containers stay on their policy: %w", r.Network, err)
	}
	if _, err := rev.Settings.Policy(moved.Container); err != nil {
		y.report.warn(fmt.Sprintf("the request of %s is withdrawn: %v", r.Attachment, err))
	}
	if s.Rules.Differ(r, moved) {
		served.NoteTakeOver(s, r, moved)
		y.report.Moved = append(y.report.Moved, r.Attachment)
		if !s.ReadOnly {
			s.Host.Logs.About(r.Attachment, moved.Log()).Info("moved to the current policy", "revision", rev.ID)
		}
	}
	return moved, nil
}

func (y *syncing) reconcile(s *session.Session, set backend.RuleSet, drift ruleset.Drift) (err error) {
	if len(drift.All()) == 0 && drift.Intact && len(y.report.Moved) == 0 {
		return nil
	}
	if !s.ReadOnly {
		err = s.Rules.Repair([]backend.RuleSet{set}, drift.All())
	}
	if err == nil && len(drift.All()) > 0 {
		y.report.Repaired = append(y.report.Repaired, Repair{set.String(), words.Summary(drift.All())})
	}
	return err
}
