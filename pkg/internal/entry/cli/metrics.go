package cli

import (
	"io"

	"github.com/spf13/cobra"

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
			text, err := metrics.Collect(dataDir(cmd))
			if err == nil {
				_, err = io.WriteString(cmd.OutOrStdout(), text)
			}
			return err
		},
	}
}
