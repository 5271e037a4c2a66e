package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/entry/docker"
	"ip-masq/pkg/internal/tools/daemon"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/metrics"
)

func init() { register(newSyncCommand) }

const dryRunNote = "That was a dry run: nothing was changed."

func newSyncCommand() *cobra.Command {
	var keepWatching, flushFlows, dryRun bool
	var metricsAddr string
	cmd := &cobra.Command{
		Use:   "sync",
		Short: "Apply the current policy files to running containers, and repair drift",
		Long: `Move running containers to the current policy files, put back rules that are
missing or changed, and remove those of dead containers. Each rule set changes
atomically, and open connections keep the source that they have. They are listed
if new ones would have another. --flush-conntrack ends exactly those.`,
		Example: `  ip-masq sync --dry-run
  ip-masq sync
  ip-masq sync --flush-conntrack
  ip-masq sync --watch --metrics-addr 127.0.0.1:9641`,
		Args: cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.Flags().BoolVar(&keepWatching, "watch", false, "keep running; sync when a file is edited, when rules are flushed, and every resyncInterval")
	cmd.Flags().BoolVar(&flushFlows, "flush-conntrack", false, "delete the conntrack entries of connections that would now get another source")
	cmd.Flags().StringVar(&metricsAddr, "metrics-addr", "", "with --watch, serve /metrics and /healthz on this `host:port`")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only say what would change, and which open connections that concerns")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "watch")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if metricsAddr != "" && !keepWatching {
			return usageErrorf("--metrics-addr needs --watch")
		}
		if err := checkMetricsAddr(metricsAddr); err != nil {
			return err
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		if !keepWatching {
			return syncOnce(cmd, flushFlows, dryRun, *asJSON)
		}
		log := stderrLogger(cmd, slog.LevelInfo)
		if *asJSON {
			log = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
		}
		return watchNode(cmd.Context(), &daemon.Daemon{DataDir: dataDir(cmd), FlushFlows: flushFlows, Log: log}, metricsAddr)
	}
	return cmd
}

type syncReport struct {
	DryRun bool `json:"dryRun"`
	node.SyncReport
}

func syncOnce(cmd *cobra.Command, flushFlows, dryRun, asJSON bool) (err error) {
	// The report says all that the log would.
	n, report := node.Open(dataDir(cmd), slog.New(slog.DiscardHandler)), syncReport{DryRun: dryRun}
	if dryRun {
		report.SyncReport, err = n.PreviewSync()
	} else {
		report.SyncReport, err = n.Sync(flushFlows)
	}
	if err != nil {
		return err
	}
	if !dryRun && docker.Serves(dataDir(cmd)) {
		report.Faults = append(report.Faults, docker.Sync(cmd.Context(), stderrLogger(cmd, slog.LevelWarn))...)
	}
	if asJSON {
		err = printJSON(cmd.OutOrStdout(), report)
	} else {
		report.print(cmd.OutOrStdout(), cmd.ErrOrStderr())
	}
	if err == nil && len(report.Faults) > 0 {
		return errFaultFound
	}
	return err
}

func (report syncReport) print(stdout, stderr io.Writer) {
	moved, repaired, removed, serves := "Moved", "Repaired", "Removed", "This node is a gateway of"
	if report.DryRun {
		moved, repaired, removed, serves = "Would move", "Would repair", "Would remove", "This node would be a gateway of"
		defer fmt.Fprintln(stdout, dryRunNote)
	}
	if len(report.Moved) > 0 {
		fmt.Fprintf(stdout, "%s %s to the current policy.\n", moved, counted(len(report.Moved), "attachment", "attachments"))
	}
	if report.DryRun {
		for _, a := range report.Moved {
			fmt.Fprintln(stdout, " ", safe(fmt.Sprintf("%s, %s on network %s", names.ShortID(a.ContainerID), a.IfName, a.Network)))
		}
	}
	for _, repair := range report.Repaired {
		fmt.Fprintf(stdout, "%s %s: %s\n", repaired, repair.Place, safe(repair.Drift))
	}
	for _, f := range report.Swept {
		fmt.Fprintf(stdout, "%s %s's %s of %s: %s\n", removed, f.Plugin, safe(f.Object), safe(f.ContainerID), safe(f.Reason))
	}
	if len(report.Serves) > 0 && len(report.Faults) == 0 {
		fmt.Fprintf(stdout, "%s: %s.\n", serves, strings.Join(report.Serves, ", "))
	}
	if len(report.Ending) > 0 {
		fmt.Fprintf(stdout, "Would end %s, whose gateway node or interface is being removed:\n", counted(len(report.Ending), "open connection", "open connections"))
	}
	for _, connection := range report.Ending {
		fmt.Fprintln(stdout, " ", connection)
	}
	printAffected(stdout, stderr, report.Affected, report.DryRun)
	if report.FlushedFlows > 0 {
		fmt.Fprintf(stdout, "Flushed %s.\n", counted(report.FlushedFlows, "flow", "flows"))
	}
	for _, warning := range report.Warnings {
		fmt.Fprintln(stderr, colorsFor(stderr).yellow("warning:"), safe(warning))
	}
	for _, fault := range report.Faults {
		fmt.Fprintln(stderr, colorsFor(stderr).red("error:"), safe(fault))
	}
}

// printAffected prints all in a dry run, and otherwise the first few as a warning.
func printAffected(stdout, stderr io.Writer, groups []flows.Group, dryRun bool) {
	if len(groups) == 0 {
		return
	}
	w, shown := stdout, len(groups)
	if !dryRun {
		const few = 20
		w, shown = stderr, min(shown, few)
		fmt.Fprint(w, colorsFor(w).yellow("warning:"), " ")
	}
	fmt.Fprintln(w, flows.Heading(groups))
	for _, group := range groups[:shown] {
		fmt.Fprintln(w, " ", safe(group.String()))
	}
	if shown < len(groups) {
		fmt.Fprintf(w, "  and %d more such lines; --dry-run and --json show all\n", len(groups)-shown)
	}
}

func watchNode(ctx context.Context, watcher *daemon.Daemon, metricsAddr string) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if metricsAddr != "" {
		checkup := daemon.NewCheckup(func() []doctor.Finding { return examineAll(watcher.DataDir) }, daemon.CheckupInterval)
		collect := func() (string, error) { return metrics.Collect(watcher.DataDir, checkup.Findings()) }
		if err := serveMetrics(ctx, metricsAddr, &metrics.Server{Metrics: collect, Health: watcher.Health}); err != nil {
			return err
		}
		go checkup.Run(ctx)
	}
	ready := func() { tellSystemd(watcher.Log) }
	if docker.Serves(watcher.DataDir) {
		follower := docker.NewFollower(watcher.Log)
		watcher.Synced, watcher.Files = follower.Synced, []string{docker.Marker}
		go follower.Run(ctx, ready)
	} else {
		ready()
	}
	watcher.Run(ctx)
	return nil
}

// tellSystemd lets the units that are ordered after ours start.
func tellSystemd(log *slog.Logger) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", socket)
	if err == nil {
		_, err = io.WriteString(conn, "READY=1")
		err = errors.Join(err, conn.Close())
	}
	if err != nil {
		log.Warn("cannot tell systemd that the service has started", "error", err)
	}
}
