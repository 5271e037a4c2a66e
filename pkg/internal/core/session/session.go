// Package session is one hold of the node lock, with all that is known during it.
package session

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/guard"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/netfilter"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Host is a node's files and its kernel. It is not for concurrent use.
type Host struct {
	Records    records.Store
	Revisions  *revisions.Store
	Facts      facts.Store
	Logs       logging.Logs
	Stack      links.Stack
	OpenKernel func(backend.Access) backend.Kernel
	SharedLock string
	// Conflists reads the runtimes' usual folders.
	Conflists func() []conflist.Network
}

// NewHost returns the real node whose records are in dataDir. It touches nothing.
func NewHost(dataDir string, logs logging.Logs) Host {
	return Host{
		Records: records.Store{Dir: dataDir, Log: logs.Own}, Revisions: revisions.Open(dataDir), Facts: facts.Store{Dir: dataDir}, Logs: logs,
		Stack: links.Kernel{}, OpenKernel: netfilter.Open, Conflists: conflist.Configured, SharedLock: nodelock.SharedPath,
	}
}

// Session lasts until End.
type Session struct {
	Host     Host
	Lock     *nodelock.Lock
	State    *records.State
	Liveness *records.Liveness
	Kernel   backend.Kernel
	Rules    *ruleset.Rules
	Guard    *guard.Keeper
	ReadOnly bool
}

// Begin takes the lock for a change.
func (h Host) Begin(purpose string) (*Session, error) {
	lock, err := nodelock.Take(h.Records.Dir, purpose)
	if err == nil {
		err = lock.Widen(h.SharedLock, true)
	}
	if err != nil {
		return nil, err
	}
	lock.Note(purpose)
	return h.open(lock, false)
}

// Locked makes a change in a session of its own.
func (h Host) Locked(purpose string, change func(*Session) error) error {
	s, err := h.Begin(purpose)
	if err != nil {
		return err
	}
	defer s.End()
	return change(s)
}

// BeginReading waits for changes to end, and itself changes nothing.
func (h Host) BeginReading() (*Session, error) {
	lock, err := nodelock.Share(h.Records.Dir)
	if err == nil {
		err = lock.Widen(h.SharedLock, false)
	}
	if err != nil {
		return nil, err
	}
	return h.open(lock, true)
}

// Peek is BeginReading without the wait, for answers that may be a moment old.
func (h Host) Peek() (*Session, error) { return h.open(&nodelock.Lock{}, true) }

func (h Host) open(lock *nodelock.Lock, readOnly bool) (*Session, error) {
	bootID, err := records.BootID()
	if err != nil {
		lock.Release()
		return nil, err
	}
	s := &Session{Host: h, Lock: lock, State: h.Records.State(bootID), ReadOnly: readOnly}
	s.Liveness = records.NewLiveness(s.State, h.Stack)
	s.Kernel = h.OpenKernel(backend.Access{
		Probes: &s.State.Probes, Lock: lock.Files(), ReadOnly: readOnly,
		Warn: func(message string, err error) { s.Host.Logs.Own.Warn(message, "error", err) },
	})
	s.Rules = &ruleset.Rules{Kernel: s.Kernel, Records: h.Records, Revisions: h.Revisions, State: s.State, Liveness: s.Liveness, Logs: h.Logs}
	s.Rules.Paths = &paths.Keeper{Kernel: s.Kernel, Records: h.Records, Revisions: h.Revisions, State: s.State, Liveness: s.Liveness, Networks: h.Networks}
	s.Guard = &guard.Keeper{Kernel: s.Kernel.Guard(h.Records.Dir), Records: h.Records, Revisions: h.Revisions, Liveness: s.Liveness, Stamp: &s.State.Guard}
	return s, nil
}

// LogTo sends the session's own lines where some settings say.
func (s *Session) LogTo(d logging.Destination) {
	logs := s.Host.Logs.Under(d)
	s.Host.Logs, s.Rules.Logs = logs, logs
	s.Host.Records.Log, s.Rules.Records.Log = logs.Own, logs.Own
}

// End releases the lock before the waits that do not need it.
func (s *Session) End() {
	if !s.ReadOnly {
		if err := s.Rules.ClosePaths(); err != nil {
			s.Host.Logs.Own.Warn("the "+ruleset.PathsPlace+" are left to the next call", "error", err)
		}
		if err := s.Guard.Close(s.Rules.WereLost); err != nil {
			s.Host.Logs.Own.Warn("the "+guard.Place+" is left to the next sync", "error", err)
		}
		if err := s.Host.Records.SaveState(s.State); err != nil {
			s.Host.Logs.Own.Warn("the next call will have to read all rules", "error", err)
		}
	}
	s.Lock.Release()
	s.Kernel.Close()
}

// AllRecords is for a caller that judges them, and so must be in their namespace.
func (s *Session) AllRecords() ([]*records.Record, []records.Unreadable, error) {
	all, unreadable, err := s.Host.Records.All()
	if err == nil {
		err = s.Liveness.AtHome(all)
	}
	return all, unreadable, err
}

// ForgetFlows deletes every flow from or to the addresses, in the background.
func (s *Session) ForgetFlows(addrs []netip.Addr) {
	if len(addrs) > 0 {
		s.Kernel.ForgetAddresses(addrs)
	}
}

// Networks returns, in order, the networks that use ip-masq: those with a last
// good policy that still have a record or a conflist.
func (h Host) Networks(all []*records.Record) ([]string, error) {
	marked, err := h.Revisions.Networks()
	// Nomad's conflist is in no file.
	inUse := map[string]bool{revisions.NodeNetwork: true}
	if rev, err := h.Revisions.LastGood("nomad"); err == nil {
		inUse["nomad"] = rev.Wrapped
	}
	for _, r := range all {
		inUse[r.Network] = true
	}
	if slices.ContainsFunc(marked, func(name string) bool { return !inUse[name] }) {
		for _, n := range h.Conflists() {
			inUse[n.Name] = true
		}
	}
	return slices.DeleteFunc(marked, func(name string) bool { return !inUse[name] }), err
}
