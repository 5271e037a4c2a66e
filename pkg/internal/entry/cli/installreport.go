package cli

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/core/flows"
)

// installReport tells of an install or uninstall as it goes, or as JSON at its
// end. It ignores write errors meanwhile: a closed terminal must not stop an
// install halfway.
type installReport struct {
	DryRun   bool            `json:"dryRun"`
	Changes  []installChange `json:"changes"`
	Groups   []flows.Group   `json:"affected"`
	Notes    []string        `json:"notes"`
	Warnings []string        `json:"warnings"`
	Error    string          `json:"error,omitempty"`

	stdout, stderr io.Writer
	// json is nil unless that is wanted, and the other two then discard.
	json io.Writer
}

type installChange struct {
	Text string `json:"text"`
	Diff string `json:"diff,omitempty"`
}

func newInstallReport(cmd *cobra.Command, dryRun, asJSON bool) *installReport {
	r := &installReport{
		DryRun: dryRun, Changes: []installChange{}, Groups: []flows.Group{}, Notes: []string{}, Warnings: []string{},
		stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(),
	}
	if asJSON {
		r.json, r.stdout, r.stderr = r.stdout, io.Discard, io.Discard
	}
	return r
}

func (r *installReport) say(text string) { _, _ = fmt.Fprintln(r.stdout, safeLines(text)) }

func (r *installReport) Change(text, diff string) {
	r.Changes = append(r.Changes, installChange{text, diff})
	r.say(text)
	paint := colorsFor(r.stdout)
	for line := range strings.Lines(diff) {
		shown := safeLines(strings.TrimRight(line, "\r\n"))
		switch line[0] {
		case '+':
			shown = paint.green(shown)
		case '-':
			shown = paint.red(shown)
		}
		_, _ = fmt.Fprintln(r.stdout, shown)
	}
}

func (r *installReport) Note(text string) {
	r.Notes = append(r.Notes, text)
	r.say(text)
}

func (r *installReport) Warn(text string) {
	r.Warnings = append(r.Warnings, text)
	_, _ = fmt.Fprintln(r.stderr, colorsFor(r.stderr).yellow("warning:"), safe(text))
}

func (r *installReport) Affected(groups []flows.Group) {
	r.Groups = append(r.Groups, groups...)
	printAffected(r.stdout, r.stderr, groups, r.DryRun)
}

// end returns the action's error.
func (r *installReport) end(err error) error {
	switch {
	case err != nil:
		r.Error = err.Error()
	case len(r.Changes) == 0:
		r.say("Nothing to change.")
	case r.DryRun:
		r.say(dryRunNote)
	}
	if r.json == nil {
		return err
	}
	return errors.Join(err, printJSON(r.json, r))
}
