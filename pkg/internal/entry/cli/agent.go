package cli

import (
	"context"
	"errors"
	"log/slog"
	"os/signal"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/tools/agent"
)

func init() { register(newAgentCommand) }

func newAgentCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Keep a Kubernetes node installed and in sync (what the DaemonSet runs)",
		Long: `Copies the policy files of a mounted ConfigMap to the node's /etc/cni/ip-masq.d,
installs the plugin, and runs "sync --watch". It installs again whenever another
program rewrites the conflist. When it stops, everything stays in place.

Only --policy-from is a path in the pod. All others are the node's.`,
		Example: `  ip-masq agent --host-root /host --policy-from /policy/ip-masq`,
		Args:    cobra.NoArgs,
	}
	addPlaceFlags(cmd)
	hostRoot := cmd.Flags().String("host-root", "/", "`folder` at which the node's / is mounted")
	policyDirs := cmd.Flags().StringArray("policy-from", nil, "`folder` of policy files; if repeated, the first that holds a file is used")
	metricsAddr := cmd.Flags().String("metrics-addr", "", "`address` for /metrics and /healthz, served once the node is installed")
	cobra.CheckErr(cmd.MarkFlagRequired("policy-from"))

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		installer, err := newInstaller(cmd)
		if err != nil {
			return err
		}
		defer installer.Binary.Close()
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		node, err := agent.Start(installer, *policyDirs, *hostRoot, stderrLogger(cmd, slog.LevelInfo))
		if err != nil {
			return err
		}

		var keeper sync.WaitGroup
		defer keeper.Wait()
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		if err := node.AwaitInstalled(ctx); errors.Is(err, context.Canceled) {
			return nil
		}
		keeper.Go(func() { node.Keep(ctx) })

		watch := NewRoot()
		watch.SetOut(cmd.OutOrStdout())
		watch.SetErr(cmd.ErrOrStderr())
		args := []string{"sync", "--watch", "--" + dataDirFlag, dataDir(cmd)}
		if *metricsAddr != "" {
			args = append(args, "--metrics-addr", *metricsAddr)
		}
		watch.SetArgs(args)
		return watch.ExecuteContext(ctx)
	}
	return cmd
}
