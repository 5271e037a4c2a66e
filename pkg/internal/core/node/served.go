package node

import (
	"errors"
	"slices"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/gap"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
)

// ServedQuestion is install's, before it adopts.
type ServedQuestion struct {
	// Main is the type of the network's main plugin.
	Network, Main string
	Settings      *config.Settings
	// Running holds the containers that have no record. Only their names and Result count.
	Running []Request
	DryRun  bool
}

// AskServed finds out which case of masquerade: auto holds. Unless it is a dry
// run, the answer is stored, and the containers that have a record follow it.
func (n *Node) AskServed(q ServedQuestion) (served.Status, error) {
	if !q.Settings.Auto() {
		return served.Status{}, nil
	}
	begin := func() (*session.Session, error) { return n.host.Begin("install " + q.Network) }
	if q.DryRun {
		begin = n.host.BeginReading
	}
	s, err := begin()
	if err != nil {
		return served.Status{}, err
	}
	defer s.End()
	var unrecorded []served.Sender
	for _, req := range q.Running {
		r := &records.Record{Attachment: names.Attachment{Network: req.Network, ContainerID: req.ContainerID, IfName: req.IfName}}
		if r.ReadResult(req.Result) == nil {
			unrecorded = append(unrecorded, served.Sender{Record: r, Path: sandboxOf(req.Result)})
		}
	}
	known, err := askServed(s, served.Question{Network: q.Network, Main: q.Main, Senders: unrecorded})
	return served.Judge(known, q.Settings), err
}

// askServed puts the recorded containers ahead of the question's senders, and has them follow the answer.
func askServed(s *session.Session, q served.Question) (facts.Network, error) {
	all, _, _ := s.Host.Records.All() // what cannot be read sends nothing
	live := s.Liveness.Live(all)
	q.Senders = append(served.Senders(live, q.Network), q.Senders...)
	known, err := served.Ask(s, q)
	if errors.Is(err, served.ErrNoContainer) {
		err = nil
	}
	if s.ReadOnly {
		return known, err
	}
	return known, errors.Join(err, served.Follow(s, known, live))
}

func sandboxOf(result *types100.Result) string {
	if i := slices.IndexFunc(result.Interfaces, func(i *types100.Interface) bool { return i.Sandbox != "" }); i >= 0 {
		return result.Interfaces[i].Sandbox
	}
	return ""
}

// learnServed tells a new record what is known of its network.
func (a *addition) learnServed(store facts.Store) {
	if settings := a.revision.Settings; settings.Auto() {
		a.record.Container.Served = served.Judge(store.Network(a.record.Network), settings).Served
	} else {
		a.record.Container.Served = false
	}
}

// askIfFirst is for a network's first ADD of the boot, before its rules are made.
func (a *addition) askIfFirst(s *session.Session) {
	r := a.record
	if !a.revision.Settings.Auto() || s.State.Network(r.Network).Asked || len(r.Addresses) == 0 {
		return
	}
	s.State.Network(r.Network).Asked = true
	sender := served.Sender{Record: r, Path: sandboxOf(a.request.Result), New: !a.request.Adopt}
	known, err := askServed(s, served.Question{Network: r.Network, Senders: []served.Sender{sender}})
	if err != nil {
		a.log.Warn("cannot pass on whether the network is served", "error", err)
	}
	a.log.Info(served.Judge(known, a.revision.Settings).Describe(r.Network))
}

// afterRepair does nothing if the session has put no rules back.
func afterRepair(s *session.Session) {
	if !s.Rules.Repaired {
		return
	}
	if err := served.Review(s); err != nil {
		s.Host.Logs.Own.Warn("cannot pass on whether the networks are served", "error", err)
	}
	gap.Close(s)
}

// ask is for sync, and asks once for each network.
func (y *syncing) ask(s *session.Session, network string, settings *config.Settings) served.Status {
	if !settings.Auto() {
		return served.Status{}
	}
	known, asked := y.known[network]
	if !asked {
		var err error
		known, err = served.Ask(s, served.Question{Network: network, Senders: served.Senders(y.before, network), Doubts: y.doubts})
		if y.known[network] = known; errors.Is(err, served.ErrNoContainer) {
			y.report.AwaitsContainer = true
		} else {
			y.report.fault(err)
		}
	}
	return served.Judge(known, settings)
}
