package revisions

import (
	"errors"
	"fmt"
	"net/netip"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// Log returns where the revision's settings send the log.
func (r *Revision) Log() logging.Destination {
	return logging.Destination{File: r.Settings.LogFile, Level: r.Settings.LogLevel}
}

// LogOf returns where a record says to log, or without one its network's last good policy.
func (s *Store) LogOf(network string, record *records.Record) logging.Destination {
	if record != nil {
		return record.Log()
	}
	if r, err := s.LastGood(network); err == nil {
		return r.Log()
	}
	return logging.Destination{}
}

// Assign points a record at the revision.
func (r *Revision) Assign(to *records.Record) {
	to.Revision, to.Layout = r.ID, plan.CurrentLayout
	to.LogFile, to.LogLevel = r.Settings.LogFile, r.Settings.LogLevel
}

// Of returns the configuration that a record was made with. If that is lost,
// today's for the same conflist entry is the nearest thing to it.
func (s *Store) Of(record *records.Record) (*Revision, error) {
	r, err := s.Get(record.Revision)
	if err == nil {
		return r, nil
	}
	var spareErr error
	if record.Entry != nil {
		r, spareErr = s.Current(record.Network, record.Entry, record.Wrapped)
	} else {
		r, spareErr = s.LastGood(record.Network)
	}
	if spareErr != nil {
		return nil, fmt.Errorf("the policy of %s is lost: %w", record.Attachment, errors.Join(err, spareErr))
	}
	return r, nil
}

// PolicyOf returns the policy that a record's rules follow, to decide flows by.
func (s *Store) PolicyOf(record *records.Record) (policy.Policy, error) {
	p, err := s.policyOf(record, (*config.Settings).Policy)
	if p.HasHosts() {
		key := record.Key()
		p.NamesOf = func(addr netip.Addr) []string { return s.Learnt.NamesOf(key, addr) }
	}
	return p, err
}

// NamedPolicyOf is PolicyOf for making the rules, and leaves the names of the cluster's ranges in place.
func (s *Store) NamedPolicyOf(record *records.Record) (policy.Policy, error) {
	return s.policyOf(record, (*config.Settings).NamedPolicy)
}

func (s *Store) policyOf(record *records.Record, of func(*config.Settings, config.Container) (policy.Policy, error)) (policy.Policy, error) {
	r, err := s.Of(record)
	if err != nil {
		return policy.Policy{}, err
	}
	c := s.WithRanges(record.Container)
	p, err := of(r.Settings, c)
	if err != nil {
		// allowRequests was narrowed after the ADD, which withdraws the request.
		c.Request = config.Request{}
		return of(r.Settings, c)
	}
	return p, nil
}

// Today returns what old's conflist entry gives with today's files. It reads
// them once for each entry, however many containers ask.
type Today struct {
	Store *Store
	known map[todayKey]todayAnswer
}

type todayKey struct{ network, id string }

type todayAnswer struct {
	revision *Revision
	err      error
}

// For also reports whether this is the first time that it was asked so.
func (t *Today) For(network string, old *Revision) (r *Revision, first bool, err error) {
	key := todayKey{network, old.ID}
	answer, known := t.known[key]
	if !known {
		answer.revision, answer.err = t.Store.Current(network, old.Entry, old.Wrapped)
		if t.known == nil {
			t.known = map[todayKey]todayAnswer{}
		}
		t.known[key] = answer
	}
	return answer.revision, !known, answer.err
}
