package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/tools/metrics"
	"ip-masq/pkg/internal/tools/watch"
)

func init() { register(newSyncCommand) }

func newSyncCommand() *cobra.Command {
	var keepWatching, flushFlows bool
	var metricsAddr string
	cmd := &cobra.Command{
		Use:   "sync",
		Short: "Apply the current policy files to running containers, and repair drift",
		Long: `Move running containers to the current policy files, put back rules that are
missing or changed, and sweep. Each rule set changes atomically, and open
connections keep the source that they have.`,
		Example: `  ip-masq sync
  ip-masq sync --flush-conntrack
  ip-masq sync --watch --metrics-addr 127.0.0.1:9641`,
		Args: cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.Flags().BoolVar(&keepWatching, "watch", false, "keep running; sync on an edit, on an nftables flush, and every resyncInterval")
	cmd.Flags().BoolVar(&flushFlows, "flush-conntrack", false, "make flows whose verdict changed start afresh")
	cmd.Flags().StringVar(&metricsAddr, "metrics-addr", "", "with --watch, serve /metrics and /healthz on this `host:port`")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if metricsAddr != "" && !keepWatching {
			return usageErrorf("--metrics-addr needs --watch")
		}
		if _, _, err := net.SplitHostPort(metricsAddr); metricsAddr != "" && err != nil {
			return usageErrorf("invalid --metrics-addr %q; use host:port, such as 127.0.0.1:9641", metricsAddr)
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		if !keepWatching {
			return syncOnce(cmd, flushFlows, *asJSON)
		}
		log := stderrLogger(cmd, slog.LevelInfo)
		if *asJSON {
			log = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
		}
		return watchNode(cmd.Context(), &watch.Watcher{DataDir: dataDir(cmd), FlushFlows: flushFlows, Log: log}, metricsAddr)
	}
	return cmd
}

func syncOnce(cmd *cobra.Command, flushFlows, asJSON bool) error {
	// The report says all that the log would.
	report, err := node.Open(dataDir(cmd), slog.New(slog.DiscardHandler)).Sync(flushFlows)
	if err != nil {
		return err
	}
	if asJSON {
		err = printJSON(cmd.OutOrStdout(), report)
	} else {
		printSync(cmd.OutOrStdout(), cmd.ErrOrStderr(), report)
	}
	if err == nil && len(report.Faults) > 0 {
		return errFaultFound
	}
	return err
}

func printSync(stdout, stderr io.Writer, report node.SyncReport) {
	if len(report.Moved) > 0 {
		fmt.Fprintf(stdout, "Moved %s to the current policy.\n", counted(len(report.Moved), "attachment", "attachments"))
	}
	for _, repair := range report.Repaired {
		fmt.Fprintf(stdout, "Repaired %s: %s\n", repair.Place, safe(repair.Drift))
	}
	for _, f := range report.Swept {
		fmt.Fprintf(stdout, "Removed %s's %s of %s: %s\n", f.Plugin, safe(f.Object), safe(f.ContainerID), safe(f.Reason))
	}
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

func watchNode(ctx context.Context, watcher *watch.Watcher, metricsAddr string) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if metricsAddr != "" {
		listener, err := net.Listen("tcp", metricsAddr)
		if err != nil {
			return fmt.Errorf("--metrics-addr: %w", err)
		}
		server := metrics.Server{Metrics: func() (string, error) { return metrics.Collect(watcher.DataDir) }, Health: watcher.Health}
		go server.Serve(ctx, listener)
	}
	watcher.Run(ctx)
	return nil
}
