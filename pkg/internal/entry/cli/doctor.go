package cli

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/tools/doctor"
)

func init() { register(newDoctorCommand) }

type doctorReport struct {
	Findings []doctor.Finding `json:"findings"`
}

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for what is wrong on this node, and say how to fix it",
		Long: `Check that running containers have their rules, and that their connections follow
the policy. Then check the installation, forwarding, conntrack, the policy files,
dead containers' rules and other programs' rules. It changes nothing.
The exit status is 1 if there is a fault; warnings leave it 0.`,
		Example: `  ip-masq doctor
  ip-masq doctor --json | jq -r '.findings[] | select(.level == "fault") | .remedy'`,
		Args: cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		findings, err := doctor.Examine(dataDir(cmd), stderrLogger(cmd, slog.LevelError))
		if findings == nil {
			return err
		}
		ofEngines, unread := examineEngines(dataDir(cmd), stderrLogger(cmd, slog.LevelError))
		findings, err = append(findings, ofEngines...), errors.Join(err, unread)
		if *asJSON {
			err = errors.Join(err, printJSON(cmd.OutOrStdout(), doctorReport{findings}))
		} else {
			printFindings(cmd.OutOrStdout(), findings)
		}
		if err == nil && slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Fault }) {
			return errFaultFound
		}
		return err
	}
	return cmd
}

func printFindings(w io.Writer, findings []doctor.Finding) {
	const levelWidth, checkWidth = len(doctor.Warning) + 2, len("masqueraders") + 2
	c := colorsFor(w)
	paint := map[doctor.Level]func(string) string{doctor.OK: c.green, doctor.Warning: c.yellow, doctor.Fault: c.red}
	for _, f := range findings {
		fmt.Fprintf(w, "%s%-*s%s\n", paint[f.Level](fmt.Sprintf("%-*s", levelWidth, f.Level)), checkWidth, f.Check, safe(f.Message))
		for line := range strings.Lines(f.Remedy) {
			fmt.Fprintf(w, "%*s%s\n", levelWidth+checkWidth+2, "", c.bold(safe(strings.TrimSuffix(line, "\n"))))
		}
	}
}
