package ruleset

import (
	"errors"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// PathsPlace names the gateways' and uplinks' paths where a repair is reported.
const PathsPlace = "gateway paths"

// OpenPaths comes between a new record and its rules, and puts back what others have
// lost. It fails only a container that needs a path.
func (rs *Rules) OpenPaths(r *records.Record, rev *revisions.Revision, p *policy.Policy) error {
	if rs.Paths.Ready(r, rev, p) {
		return nil
	}
	_, err := rs.SettlePaths()
	if err == nil || paths.Uses(p) && !rs.Paths.Ready(r, rev, p) {
		return err
	}
	rs.Logs.About(r.Attachment, r.Log()).Warn("the node lacks some of its "+PathsPlace, "error", err)
	return nil
}

// SettlePaths gives the node the paths that its records and policies need now, and
// returns the faults that the earlier ones had.
func (rs *Rules) SettlePaths() (faults []string, err error) {
	if faults, err = rs.Paths.Faults(); err != nil {
		return nil, err
	}
	remarked, err := rs.Paths.Settle()
	if remarked {
		err = errors.Join(err, rs.Reconcile([]backend.RuleSet{{Backend: backend.NFTables}}, Goal{Live: true}))
	}
	if rs.pathsInDoubt = false; err == nil && len(faults) > 0 {
		rs.State.DriftRepairs++
		rs.Repaired = true
		rs.Logs.Own.Warn("the "+PathsPlace+" had been changed, and were put back", "drift", words.Summary(faults))
	}
	return faults, err
}

// ClosePaths ends a session. Whichever way a path's last user went, the path goes too.
func (rs *Rules) ClosePaths() error {
	if !rs.pathsInDoubt || rs.Paths.Settled(rs.WereLost) {
		return nil
	}
	_, err := rs.SettlePaths()
	return err
}
