// Package doctor turns a survey of the node into findings with remedies.
package doctor

import (
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/tools/trace"
)

// Level says how much a finding matters.
type Level string

// The levels. Only a fault makes the command fail.
const (
	OK      Level = "ok"
	Warning Level = "warning"
	Fault   Level = "fault"
)

// Finding is one thing that doctor saw. Remedy is shell text, and is set
// unless the level is OK.
type Finding struct {
	Level   Level  `json:"level"`
	Check   string `json:"check"`
	Message string `json:"message"`
	Remedy  string `json:"remedy,omitempty"`
	// Since, if set, is when a fault began that a container in mid-start also shows.
	Since time.Time `json:"-"`

	// cause is the same for findings that may be told as one.
	cause string
}

type exam struct {
	*Survey
	uplinks   map[plan.Family][]string
	members   []member
	outsiders []sender
	// translated holds those, not ours, whose tracked connections some rule has given another source.
	translated []sender
	// outings holds a few traces to the world at large for each subnet.
	outings [][]outing
	// isBlocked holds the VNIs of the served tunnels whose traces are lost.
	isBlocked map[uint32]bool
	answers   map[exemption]*trace.Answers
	findings  []Finding
}

// Examine runs every check. Its error says what could not be looked at.
func Examine(dataDir string, log *slog.Logger) ([]Finding, error) {
	survey, err := takeSurvey(node.Open(filepath.Clean(dataDir), log))
	if err != nil {
		return nil, err
	}
	e := exam{Survey: survey, uplinks: findUplinks(), answers: map[exemption]*trace.Answers{}, isBlocked: map[uint32]bool{}}
	e.members, e.outsiders = e.findMembers(), e.findOutsiders()
	e.outings = e.goOut()
	e.checkInstallation()
	e.checkCoverage()
	e.checkFlows()
	e.checkBackends()
	e.checkSavedRules()
	e.checkForwarding()
	e.checkFilters()
	e.checkReplies()
	e.checkBridgeFilter()
	e.checkConntrack()
	e.checkTracking()
	e.checkEffect()
	e.checkNames()
	e.checkPolicies()
	e.checkAuto()
	e.checkCluster()
	e.checkDrift()
	e.checkStale()
	e.checkLeases()
	e.checkSNAT()
	e.checkSourcePorts()
	e.checkGuard()
	e.checkHosts()
	e.checkGateways()
	e.checkRivals()
	e.checkAccepts()
	return e.findings, survey.Unread
}

func (e *exam) add(level Level, check, message, remedy string) {
	e.findings = append(e.findings, Finding{Level: level, Check: check, Message: message, Remedy: remedy})
}

// otherwise adds an OK finding if the check has none. It gives the good news only if the check could look.
func (e *exam) otherwise(check, message string) {
	if err := e.unchecked[check]; err != nil {
		message = "not checked: " + err.Error()
	}
	if !e.hasSaid(check) {
		e.add(OK, check, message, "")
	}
}

func (e *exam) hasSaid(check string) bool {
	return slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Check == check })
}

func (e *exam) hasWarned(check string) bool {
	return slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Check == check && f.Level != OK })
}

// command returns a call of our own tool on this node.
func (e *exam) command(name string) string {
	if dir := e.Store().Dir; dir != config.DefaultDataDir {
		return "ip-masq " + name + " --data-dir " + words.Quote(dir)
	}
	return "ip-masq " + name
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
