package cli

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/tools/agent"
)

// followAgent makes a command that is run in the DaemonSet's pod act on the
// node, as the agent there does. It goes by the container's first process, and
// so needs nothing of the manifests.
func followAgent(cmd *cobra.Command, _ []string) error {
	if !cmd.HasParent() || cmd.Parent().HasParent() || slices.Contains([]string{"agent", "version", "help"}, cmd.Name()) {
		return nil
	}
	commandLine, _ := os.ReadFile("/proc/1/cmdline") // hidden from some users, who are in no pod of ours
	first := strings.Split(strings.TrimSuffix(string(commandLine), "\x00"), "\x00")
	if filepath.Base(first[0]) == "ip-masq-kube" {
		return failure{errors.New(`this container does not see the node; run the command in the container "agent"`)}
	}
	hostRoot, agentsDataDir, isAgent := agentFlags(first)
	if !isAgent {
		return nil
	}
	if cmd.Name() == "trace" && !hasCapability(unix.CAP_SYS_ADMIN) {
		return failure{errors.New("trace enters the container's network namespace, which takes CAP_SYS_ADMIN; set the chart's value allowTrace to true, or run it on the node")}
	}
	if err := agent.Enter(hostRoot); err != nil {
		return failure{err}
	}
	if agentsDataDir == "" || cmd.Flag(dataDirFlag).Changed {
		return nil
	}
	return cmd.Flags().Set(dataDirFlag, agentsDataDir)
}

// agentFlags reads a command line, if it is the agent's.
func agentFlags(argv []string) (hostRoot, dataDir string, isAgent bool) {
	if filepath.Base(argv[0]) != "ip-masq" {
		return "", "", false
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.StringVar(&hostRoot, hostRootFlag, "/", "")
	flags.StringVar(&dataDir, dataDirFlag, "", "")
	isAgent = flags.Parse(argv[1:]) == nil && flags.Arg(0) == "agent"
	return hostRoot, dataDir, isAgent
}
