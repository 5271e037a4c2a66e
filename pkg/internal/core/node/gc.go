package node

import (
	"errors"
	"time"

	"ip-masq/pkg/internal/core/leases"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/core/wrapped"
	"ip-masq/pkg/internal/input/hostlocal"
)

// lookAfterOthers ends an ADD. Other containers' troubles never fail it.
func (a *addition) lookAfterOthers(s *session.Session) {
	r := a.record
	if err := s.Rules.CheckStamps(r.RuleSets()); err != nil {
		a.log.Warn("cannot check other containers' rules", "error", err)
	}
	afterRepair(s)
	if a.request.Adopt {
		return
	}
	request := sweep.Request{
		Network: r.Network, OnlyOurs: !a.revision.Settings.Sweep,
		Adding: sweep.Adding{Key: r.Key(), Replaced: a.old, Ports: a.request.Ports, KnowsPorts: a.request.KnowsPorts},
	}
	outcome := sweep.Due
	if a.isNew && !s.State.ReplayDue {
		outcome = sweep.LookForSuspects(s, r, request)
	}
	var err error
	switch outcome {
	case sweep.NoSuspect:
		err = wrapped.ReplayIfReloaded(s)
	case sweep.Due:
		a.sweep(s, request)
		_, err = wrapped.Replay(s, "")
	}
	if err != nil {
		a.log.Warn("cannot put back other plugins' rules", "error", err)
	}
}

func (a *addition) sweep(s *session.Session, request sweep.Request) {
	r, network := a.record, s.State.Network(a.record.Network)
	network.Swept, network.AllRecorded = time.Now().UTC(), false
	// The store that holds this container's lease is certain to be the network's.
	stores := append([]hostlocal.Store{a.request.Leases, hostlocal.Store(network.LeaseDir)}, hostlocal.UsualStores(r.Network)...)
	if store := hostlocal.Leasing(stores, r.ContainerID, r.Addrs()); store != "" {
		network.LeaseDir = string(store)
	}
	report, err := sweep.Run(s, request)
	if err = errors.Join(append(report.Warnings, err)...); err != nil {
		a.log.Warn("the sweep did not finish", "error", err)
	}
}

// GC is the CNI's verb: it sweeps request.Network, by the runtime's list if there is one.
func (n *Node) GC(request sweep.Request, entry []byte, isWrapped bool) error {
	s, err := n.host.Begin("GC " + request.Network)
	if err != nil {
		return err
	}
	defer s.End()
	if rev, err := n.host.Revisions.Current(request.Network, entry, isWrapped); err == nil {
		request.OnlyOurs = !rev.Settings.Sweep
		s.LogTo(rev.Log())
	} else {
		// With settings that cannot be read, only our own rules are sure to be wanted gone.
		request.OnlyOurs = true
		s.Host.Logs.Own.Warn("leaving other plugins' rules alone", "error", err)
	}
	report, err := sweep.Run(s, request)
	afterRepair(s)
	for _, warning := range report.Warnings {
		s.Host.Logs.Own.Warn(warning.Error(), "network", request.Network)
	}
	return err
}

// Sweep is the gc command: it sweeps every network that has left a trace.
func (n *Node) Sweep(request sweep.Request, withLeases, dryRun bool) (sweep.Report, error) {
	begin := func() (*session.Session, error) { return n.host.Begin("gc") }
	if dryRun {
		begin = n.host.BeginReading
	}
	s, err := begin()
	if err != nil {
		return sweep.Report{}, err
	}
	defer s.End()
	defer afterRepair(s)
	request.Everywhere = true
	report, err := sweep.Run(s, request)
	if !withLeases {
		return report, err
	}
	released, leasesErr := leases.Release(s, report)
	report.Findings = append(report.Findings, released.Findings...)
	return report, errors.Join(err, leasesErr)
}
