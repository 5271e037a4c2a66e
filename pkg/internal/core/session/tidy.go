package session

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/store/records"
)

// Tidy follows the removal of records, and takes all that are left. It gives
// twins their addresses back, and removes from the files what nothing refers to.
func (s *Session) Tidy(all []*records.Record, unreadable []records.Unreadable, mayRemain func(chain string) bool) error {
	s.Guard.Doubt()
	needed := func(chain string, owner names.Attachment) bool {
		return mayRemain(chain) || slices.ContainsFunc(all, func(r *records.Record) bool { return r.Attachment == owner })
	}
	errs := []error{s.Reinstate(s.Liveness.Live(all)), s.Host.Records.Tidy(), s.Host.Records.Remap(all, needed)}
	if inUse, err := s.Host.Networks(all); err == nil {
		errs = append(errs, s.Host.Revisions.Expire(inUse), s.ForgetFacts())
	}
	// A newer release's record may name any revision.
	if !slices.ContainsFunc(unreadable, func(u records.Unreadable) bool { return !errors.Is(u.Err, records.ErrCorrupt) }) {
		errs = append(errs, s.Host.Revisions.Prune(all))
	}
	return errors.Join(errs...)
}

// ForgetFacts drops what is known of each network that has no policy any more.
func (s *Session) ForgetFacts() error {
	networks, err := s.Host.Revisions.Networks()
	if err != nil {
		return err
	}
	return s.Host.Facts.Keep(networks)
}
