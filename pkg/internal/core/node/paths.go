package node

import (
	"slices"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
)

// findRole comes after the networks' own policies are marked good.
func (y *syncing) findRole(s *session.Session, networks []string) {
	found, err := s.Rules.Paths.FindRole(networks, s.Host.Conflists(), !s.ReadOnly)
	y.report.fault(err)
	for _, rev := range found {
		y.report.Settings = append(y.report.Settings, rev.Settings)
	}
	for _, settings := range y.report.Settings {
		y.report.Serves = append(y.report.Serves, s.Rules.Paths.Serves(&settings.Egress)...)
	}
	slices.Sort(y.report.Serves)
	y.report.Serves = slices.Compact(y.report.Serves)
}

// settlePaths comes before the rules that lead to the paths are changed.
func (y *syncing) settlePaths(s *session.Session) {
	settle := s.Rules.SettlePaths
	if s.ReadOnly {
		settle = s.Rules.Paths.Faults
	}
	faults, err := settle()
	if y.report.fault(err); err == nil && len(faults) > 0 {
		y.report.Repaired = append(y.report.Repaired, Repair{ruleset.PathsPlace, words.Summary(faults)})
	}
}
