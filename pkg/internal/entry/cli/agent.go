package cli

import (
	"context"
	"errors"
	"log/slog"
	"os/signal"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/dns"
	"ip-masq/pkg/internal/tools/agent"
	"ip-masq/pkg/internal/tools/daemon"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/metrics"
)

func init() { register(newAgentCommand) }

const hostRootFlag = "host-root"

type agentCommand struct {
	agent.Options
	metricsAddr   string
	checkInterval time.Duration
	force         bool
}

func newAgentCommand() *cobra.Command {
	var a agentCommand
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Keep a Kubernetes node installed and in sync (what the DaemonSet runs)",
		Long: `Copies the policy files of mounted ConfigMaps to the node's /etc/cni/ip-masq.d,
installs the plugin, and runs "sync --watch". It adds its entry to a copy of the
conflist that sorts before the original, since another program may rewrite that.
When it stops, everything stays in place.

Only --policy-from and --status-dir are paths in the pod. All others are the node's.`,
		Example: `  ip-masq agent --host-root /host --policy-from /policy/ip-masq`,
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.run(cmd) },
	}
	addPlaceFlags(cmd)
	flags := cmd.Flags()
	flags.StringVar(&a.HostRoot, hostRootFlag, "/", "`folder` at which the node's / is mounted")
	flags.StringArrayVar(&a.PolicyDirs, "policy-from", nil, "`folder` of policy files; may be repeated, and later ones override earlier ones")
	flags.StringVar(&a.DefaultPolicy, "default-policy", "", "the policy, as `text`, of a node that has never had one from --policy-from")
	flags.StringVar(&a.FlowLog, "flow-log", "", "the flowLog `file`, unless the policy names one; /dev/stdout is the pod's log")
	flags.StringVar(&a.metricsAddr, "metrics-addr", "", "`address` for /metrics, and for /healthz, which fails until the node is installed")
	flags.DurationVar(&a.checkInterval, "check-interval", daemon.CheckupInterval, "`time` between runs of doctor, for metrics and Events")
	flags.StringVar(&a.StatusDir, "status-dir", "", "`folder` in which to write the node's status for ip-masq-kube")
	flags.BoolVar(&a.Uninstall, "uninstall", false, "remove ip-masq from the node instead; /healthz fails until that is done")
	flags.BoolVar(&a.force, "force", false, "with --uninstall, go on although running containers would no longer be masqueraded")
	cobra.CheckErr(cmd.MarkFlagRequired("policy-from"))
	return cmd
}

func (a agentCommand) check() error {
	switch {
	case a.force && !a.Uninstall:
		return usageErrorf("--force needs --uninstall")
	case a.checkInterval < time.Second:
		return usageErrorf("--check-interval is %s; use 1s or more", a.checkInterval)
	case a.FlowLog != "" && !filepath.IsAbs(a.FlowLog):
		return usageErrorf("invalid --flow-log %q; use an absolute path on the node, or /dev/stdout", a.FlowLog)
	}
	var names []string
	for _, dir := range a.PolicyDirs {
		name := filepath.Base(dir)
		if slices.Contains(names, name) {
			return usageErrorf("two --policy-from folders are called %q; give each a name of its own", name)
		}
		names = append(names, name)
	}
	if a.DefaultPolicy != "" {
		if _, err := config.ParseFiles([]config.File{{Name: "--default-policy", Data: []byte(a.DefaultPolicy)}}); err != nil {
			return usageError{err}
		}
	}
	return checkMetricsAddr(a.metricsAddr)
}

func (a agentCommand) run(cmd *cobra.Command) error {
	if err := a.check(); err != nil {
		return err
	}
	installer, err := newInstaller(cmd)
	if err != nil {
		return err
	}
	defer installer.Binary.Close()
	if err := needNetAdmin(cmd); err != nil {
		return err
	}
	installer.Force = a.force
	a.Log = stderrLogger(cmd, slog.LevelInfo)
	a.Checkup = daemon.NewCheckup(func() []doctor.Finding { return daemon.Examine(dataDir(cmd)) }, a.checkInterval)
	// Before Start, after which the node's file has that path.
	podResolvers := dns.Nameservers(dns.ResolvConf)
	node, err := agent.Start(installer, a.Options)
	if err != nil {
		return err
	}

	var keeper sync.WaitGroup
	defer keeper.Wait()
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	watcher := &daemon.Daemon{DataDir: dataDir(cmd), Log: a.Log, PodResolvers: podResolvers}
	err = serveMetrics(ctx, a.metricsAddr, &metrics.Server{
		Metrics: func() (string, error) { return metrics.Collect(watcher.DataDir, node.Findings()) },
		Health:  func() error { return errors.Join(node.Health(), watcher.Health()) },
	})
	if err != nil {
		return err
	}
	if !a.Uninstall {
		go a.Checkup.Run(ctx)
	}
	if err := node.AwaitReady(ctx); errors.Is(err, context.Canceled) {
		return nil
	}
	keeper.Go(func() { node.Keep(ctx) })
	if a.Uninstall {
		<-ctx.Done()
	} else {
		watcher.Run(ctx)
	}
	return nil
}
