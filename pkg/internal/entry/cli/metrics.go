package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/tools/daemon"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/metrics"
)

func init() { register(newMetricsCommand) }

func newMetricsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "metrics",
		Short: "Print the node's metrics for Prometheus",
		Long: `Print the node's metrics in Prometheus' text format.
"ip-masq sync --watch --metrics-addr ADDR" serves the same at /metrics.`,
		Example: `  # For node_exporter's textfile collector
  ip-masq metrics > ip-masq.new && mv ip-masq.new ip-masq.prom`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := needNetAdmin(cmd); err != nil {
				return err
			}
			text, err := metrics.Collect(dataDir(cmd), examineAll(dataDir(cmd)))
			if err == nil {
				_, err = io.WriteString(cmd.OutOrStdout(), text)
			}
			return err
		},
	}
}

// examineAll has the engines' findings too, unless doctor could look at nothing.
func examineAll(dataDir string) []doctor.Finding {
	findings := daemon.Examine(dataDir)
	if len(findings) == 1 {
		return findings
	}
	ofEngines, _ := examineEngines(dataDir, slog.New(slog.DiscardHandler)) // doctor has read the same records
	return append(findings, ofEngines...)
}

func checkMetricsAddr(addr string) error {
	if _, _, err := net.SplitHostPort(addr); addr != "" && err != nil {
		return usageErrorf("invalid --metrics-addr %q; use host:port, such as 127.0.0.1:9641", addr)
	}
	return nil
}

// serveMetrics serves in the background until ctx ends, if there is an address.
func serveMetrics(ctx context.Context, addr string, server *metrics.Server) error {
	if addr == "" {
		return nil
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return fmt.Errorf("--metrics-addr: %w", err)
	}
	go server.Serve(ctx, listener)
	return nil
}
