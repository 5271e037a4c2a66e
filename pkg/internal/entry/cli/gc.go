package cli

import (
	"errors"
	"fmt"
	"io"
	"log/slog"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/sweep"
)

func init() { register(newGCCommand) }

type gcReport struct {
	DryRun   bool            `json:"dryRun"`
	Findings []sweep.Finding `json:"findings"`
	// Warnings name what could not be read.
	Warnings []string `json:"warnings"`
}

func newGCCommand() *cobra.Command {
	var request sweep.Request
	var withLeases, dryRun bool
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove the rules of containers that are proven dead",
		Long: `Remove the rules that ip-masq, bridge and portmap hold for dead containers, and
their conntrack entries. Each removal is printed with its proof, and each suspect
that is kept with the reason. ip-masq need not be in any conflist.`,
		Example: `  ip-masq gc --dry-run
  ip-masq gc
  ip-masq gc --leases
  ip-masq gc --container default-web`,
		Args: cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only say what would be removed")
	cmd.Flags().StringVar(&request.Only, "container", "", "remove the rules of the one container with this `ID`, short ID or name, even if it is alive")
	cmd.Flags().BoolVar(&withLeases, "leases", false, "also release host-local's leases that are over ten minutes old and whose address no namespace holds")
	cmd.MarkFlagsMutuallyExclusive("container", "leases")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("container") && request.Only == "" {
			return usageErrorf("--container needs a container's ID")
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		swept, err := sweepByName(cmd, request, withLeases, dryRun)
		findings, warnings := swept.Findings, []string{}
		for _, warning := range swept.Warnings {
			warnings = append(warnings, warning.Error())
			cmd.PrintErrln(colorsFor(cmd.ErrOrStderr()).yellow("warning:"), safe(warning.Error()))
		}
		if withLeases && swept.NoCensus != nil {
			err = errors.Join(err, fmt.Errorf("the leases were not checked: %w", swept.NoCensus))
		}
		switch {
		case len(findings) == 0 && err != nil:
			return err
		case len(findings) == 0 && request.Only != "":
			return fmt.Errorf("no rule or record belongs to container %q; give its whole ID as gc --dry-run shows it, or its ID or name as list does", request.Only)
		}
		report := gcReport{dryRun, append([]sweep.Finding{}, findings...), warnings}
		if *asJSON {
			return errors.Join(err, printJSON(cmd.OutOrStdout(), report))
		}
		return errors.Join(err, report.print(cmd.OutOrStdout()))
	}
	return cmd
}

// sweepByName takes request.Only for a name only if nothing has it as its whole
// ID: other plugins' rules may belong to a container that has no record.
func sweepByName(cmd *cobra.Command, request sweep.Request, withLeases, dryRun bool) (sweep.Report, error) {
	n := node.Open(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
	swept, err := n.Sweep(request, withLeases, dryRun)
	if request.Only == "" || err != nil || len(swept.Findings) > 0 || len(swept.Warnings) > 0 {
		return swept, err
	}
	known, err := inventory.ReadAnywhere(dataDir(cmd), slog.New(slog.DiscardHandler))
	if err != nil {
		return swept, err
	}
	if request.Only, err = known.FindExactly(request.Only); err != nil || request.Only == "" {
		return swept, err
	}
	return n.Sweep(request, withLeases, dryRun)
}

func (r gcReport) print(w io.Writer) error {
	if len(r.Findings) == 0 {
		text := "Nothing to remove."
		if len(r.Warnings) > 0 {
			text = "Nothing to remove in what could be read."
		}
		_, err := fmt.Fprintln(w, text)
		return err
	}
	t := newTable("ACTION", "NETWORK", "CONTAINER", "PLUGIN", "OBJECT", "WHY")
	for _, f := range r.Findings {
		action := "kept"
		if f.Removed && r.DryRun {
			action = "would remove"
		} else if f.Removed {
			action = "removed"
		}
		t.add(action, f.Network, f.ContainerID, string(f.Plugin), f.Object, f.Reason)
	}
	return t.print(w)
}
