package cli

import (
	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/tools/install"
)

func init() { register(newUninstallCommand) }

func newUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Take the plugin out of a network on this node",
		Long: `Removes the ip-masq entry from the conflist, then the network's rules and
records, then the plugin itself. The plugin stays while another network uses
it, or a runtime may still call it to stop a container.

It refuses to leave running containers with nothing that masquerades them,
unless it is forced. With --nomad, each running allocation first gets the
rules that bridge's ipMasq would have made. With --podman or --docker, running
containers go back to the engine's own masquerade.`,
		Example: `  ip-masq uninstall --dry-run

  ip-masq uninstall --all

  # Something else on this node masquerades the containers
  ip-masq uninstall --force

  ip-masq uninstall --nomad`,
		Args: cobra.NoArgs,
	}
	flags := addInstallFlags(cmd)
	cmd.Flags().BoolVar(&flags.force, "force", false, "go on although running containers would no longer be masqueraded")
	addEngineFlags(cmd, "all", "conflist", "nomad", "bin-dir")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		e, err := chosenEngine(cmd)
		if err != nil {
			return err
		}
		if e != nil {
			return flags.run(cmd, true, func(in install.Installer) error { return in.UninstallEngine(e) })
		}
		if flags.nomad {
			return flags.run(cmd, true, install.Installer.UninstallNomad)
		}
		return flags.run(cmd, true, install.Installer.Uninstall)
	}
	return cmd
}
