package cli

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/buildinfo"
)

func init() { register(newVersionCommand) }

type versionReport struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), versionReport{
				Version:  buildinfo.Version,
				Go:       runtime.Version(),
				Platform: runtime.GOOS + "/" + runtime.GOARCH,
			})
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), versionLine())
		return err
	}
	return cmd
}

func versionLine() string {
	return "ip-masq version " + buildinfo.Version
}

// addVersionFlag makes --version print versionLine.
func addVersionFlag(root *cobra.Command) {
	root.Version = buildinfo.Version
	root.Flags().Bool("version", false, "print the version")
}
