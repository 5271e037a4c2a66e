// Package doctor turns a survey of the node into findings with remedies.
package doctor

import (
	"fmt"
	"strings"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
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
	*node.Survey
	node     *node.Node
	findings []Finding
}

// Examine runs every check. Its error says what could not be looked at.
func Examine(n *node.Node) ([]Finding, error) {
	survey, err := n.Survey()
	if err != nil {
		return nil, err
	}
	e := exam{Survey: survey, node: n}
	e.checkBackends()
	e.checkForwarding()
	e.checkConntrack()
	e.checkPolicies()
	e.checkDrift()
	e.checkStale()
	if err := e.checkRivals(); err != nil {
		return e.findings, err
	}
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
	if dir := e.node.Store().Dir; dir != config.DefaultDataDir {
		return "ip-masq " + name + " --data-dir " + quote(dir)
	}
	return "ip-masq " + name
}

// quote makes text one word for a shell.
func quote(text string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:,=+@%"
	if text != "" && strings.Trim(text, plain) == "" {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
