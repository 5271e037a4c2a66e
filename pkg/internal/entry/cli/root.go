// Package cli is the operator's tool. Each command lives in its own file and
// registers its constructor; nothing is built until Main runs, because the
// same binary is on every container's start path.
//
// Never call cobra's Set*Template methods: they link text/template's method
// lookup, which makes the linker keep every exported method in the binary.
package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/input/config"
)

const dataDirFlag = "data-dir"

var constructors []func() *cobra.Command

// register adds a command to the tool. Call it from init.
func register(constructor func() *cobra.Command) {
	constructors = append(constructors, constructor)
}

// Main runs the tool and returns its exit status. args omits the program's name.
func Main(args []string) int {
	return execute(context.Background(), NewRoot(), args, os.Stdout, os.Stderr)
}

// NewRoot returns the whole command tree.
func NewRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "ip-masq",
		Short: "Masquerade container traffic, except where you say not to",
		Long: `ip-masq is a chained CNI plugin that decides, for each container and
destination, whether the far end sees the container's address or the node's.
These commands install it, show what it does and why, and keep it in step
with its policy files.

Exit status: 0 fine (warnings too), 1 a fault found or a failure, 2 wrong usage.`,
		Example: `  # Add the plugin to this node's network
  ip-masq install

  # Why does this connection leave with the node's address?
  ip-masq explain web 192.0.2.7:443

  # Is anything wrong on this node?
  ip-masq doctor`,
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: followAgent,
		// Nomad runs every program in its cni_path with no arguments, and takes
		// the first version that it prints.
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := fmt.Fprintf(cmd.OutOrStdout(), "%s\n\n", versionLine()); err != nil {
				return err
			}
			return cmd.Help()
		},
	}
	root.PersistentFlags().String(dataDirFlag, config.DefaultDataDir, "`folder` in which ip-masq keeps its state: the conflist's dataDir")
	cobra.CheckErr(root.MarkPersistentFlagDirname(dataDirFlag))
	for _, constructor := range constructors {
		root.AddCommand(constructor())
	}
	return root
}

func execute(ctx context.Context, root *cobra.Command, args []string, stdout, stderr io.Writer) int {
	root.SetOut(stdout)
	root.SetErr(stderr)
	// cobra takes nil to mean os.Args.
	root.SetArgs(append([]string{}, args...))
	root.InitDefaultCompletionCmd(args...)
	addVersionFlag(root)
	markFailures(root)

	cmd, err := root.ExecuteContextC(ctx)
	return reportOutcome(stderr, cmd, err)
}

// dataDir returns the value of --data-dir.
func dataDir(cmd *cobra.Command) string {
	return cmd.Flag(dataDirFlag).Value.String()
}

// stderrLogger returns a logger for the packages that a command calls.
func stderrLogger(cmd *cobra.Command, level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level}))
}
