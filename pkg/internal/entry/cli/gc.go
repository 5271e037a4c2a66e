package cli

import (
	"errors"
	"fmt"
	"io"
	"log/slog"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/core/node"
)

func init() { register(newGCCommand) }

type gcReport struct {
	DryRun   bool           `json:"dryRun"`
	Findings []node.Finding `json:"findings"`
}

func newGCCommand() *cobra.Command {
	var options node.SweepOptions
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove the rules of containers that are proven dead",
		Long: `Remove the rules that ip-masq, bridge and portmap hold for dead containers, and
their conntrack entries. Each removal is printed with its proof, and each suspect
that is kept with the reason. ip-masq need not be in any conflist.`,
		Example: `  ip-masq gc --dry-run
  ip-masq gc
  ip-masq gc --container default-web`,
		Args: cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "only say what would be removed")
	cmd.Flags().StringVar(&options.Only, "container", "", "remove the rules of this whole `ID` alone, even if it is alive")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("container") && options.Only == "" {
			return usageErrorf("--container needs a container's ID")
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		findings, err := node.Open(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn)).Sweep(options)
		switch {
		case len(findings) == 0 && err != nil:
			return err
		case len(findings) == 0 && options.Only != "":
			return fmt.Errorf("no rule or record belongs to container %q; give its whole ID, as gc --dry-run or list --json shows it", options.Only)
		}
		report := gcReport{options.DryRun, append([]node.Finding{}, findings...)}
		if *asJSON {
			return errors.Join(err, printJSON(cmd.OutOrStdout(), report))
		}
		return errors.Join(err, report.print(cmd.OutOrStdout()))
	}
	return cmd
}

func (r gcReport) print(w io.Writer) error {
	if len(r.Findings) == 0 {
		_, err := fmt.Fprintln(w, "Nothing to remove.")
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
		t.add(action, f.Network, f.ContainerID, f.Plugin, f.Object, f.Reason)
	}
	return t.print(w)
}
