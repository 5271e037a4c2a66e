// Package doctor turns a survey of the node into findings with remedies.
package doctor

import (
	"fmt"
	"log/slog"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/logging"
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
}

type exam struct {
	*Survey
	findings []Finding
}

// Examine runs every check. Its error says what could not be looked at.
func Examine(dataDir string, log *slog.Logger) ([]Finding, error) {
	survey, err := takeSurvey(session.NewHost(dataDir, logging.ForCommand(log)))
	if err != nil {
		return nil, err
	}
	e := exam{Survey: survey}
	e.checkBackends()
	e.checkSavedRules()
	e.checkForwarding()
	e.checkConntrack()
	e.checkPolicies()
	e.checkDrift()
	e.checkStale()
	e.checkLeases()
	e.checkRivals()
	return e.findings, survey.Unread
}

func (e *exam) add(level Level, check, message, remedy string) {
	e.findings = append(e.findings, Finding{level, check, message, remedy})
}

// otherwise adds an OK finding if the check has none.
func (e *exam) otherwise(check, message string) {
	if n := len(e.findings); n == 0 || e.findings[n-1].Check != check {
		e.add(OK, check, message, "")
	}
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
