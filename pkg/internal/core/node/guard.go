package node

import (
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/guard"
	"ip-masq/pkg/internal/core/session"
)

// convergeGuard comes after the records have moved. It tells drift from a move by
// comparing with the records as they were.
func (y *syncing) convergeGuard(s *session.Session) {
	faults, err := s.Guard.Faults(y.before...)
	if err == nil && !s.ReadOnly {
		err = s.Guard.Converge()
	}
	y.report.fault(err)
	if err != nil || len(faults) == 0 {
		return
	}
	y.report.Repaired = append(y.report.Repaired, Repair{guard.Place, words.Summary(faults)})
	if !s.ReadOnly {
		s.State.DriftRepairs++
		s.Host.Logs.Own.Warn("the "+guard.Place+" had been changed, and was put back", "drift", words.Summary(faults))
	}
}
