package cli

import (
	"log/slog"
	"path/filepath"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"ip-masq/pkg/internal/tools/install"
)

func init() { register(newInstallCommand) }

func newInstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Add the plugin to a network on this node",
		Long: `Copies this program to the runtime's plugin folder, appends an ip-masq entry
to the conflist, and gives running containers the policy without a restart.
The rest of the conflist stays as it is. It is safe to repeat. It warns of the
destinations that will see another source; --dry-run shows them beforehand.

With --all it joins every network that it can, and says why it skips the others.
With --upgrade it replaces every installed copy, and edits no conflist.

With --nomad it makes the wrapper for Nomad's bridge mode instead, whose
conflist cannot be edited. With --podman or --docker it joins all bridge networks
of podman 5 or Docker, which have no conflist. Neither engine is restarted.`,
		Example: `  # See what would change, in the usual folders
  ip-masq install --dry-run

  ip-masq install --conflist /etc/cni/net.d/10-pods.conflist --bin-dir /opt/cni/bin

  ip-masq install --all

  ip-masq install --nomad

  ip-masq install --podman`,
		Args: cobra.NoArgs,
	}
	flags := addInstallFlags(cmd)
	upgrade := cmd.Flags().Bool("upgrade", false, "only replace every installed copy of the plugin with this program")
	for _, other := range []string{"all", "conflist", "nomad"} {
		cmd.MarkFlagsMutuallyExclusive("upgrade", other)
	}
	addEngineFlags(cmd, "all", "conflist", "nomad", "bin-dir", "upgrade")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		e, err := chosenEngine(cmd)
		if err != nil {
			return err
		}
		if e != nil {
			return flags.run(cmd, true, func(in install.Installer) error { return in.InstallEngine(e) })
		}
		if *upgrade {
			return flags.run(cmd, false, install.Installer.Upgrade)
		}
		if flags.nomad {
			if cmd.Flag(dataDirFlag).Changed {
				return usageErrorf("Nomad's conflist cannot name a dataDir, so --nomad takes no --data-dir")
			}
			return flags.run(cmd, false, install.Installer.InstallNomad)
		}
		return flags.run(cmd, true, func(in install.Installer) error {
			_, err := in.Install()
			return err
		})
	}
	return cmd
}

// addPlaceFlags adds the flags that say where the plugin goes, for newInstaller to read.
func addPlaceFlags(cmd *cobra.Command) {
	cmd.Flags().StringArray("conflist", nil, "a network's `file`; may be repeated (default: the first in the usual folders)")
	cmd.Flags().Bool("all", false, "every network in the usual folders")
	cmd.MarkFlagsMutuallyExclusive("all", "conflist")
	cmd.Flags().String("bin-dir", "", "the runtime's plugin `folder` (default: the usual ones that hold the network's main plugin)")
	cobra.CheckErr(cmd.MarkFlagFilename("conflist", "conflist", "conf", "json"))
	cobra.CheckErr(cmd.MarkFlagDirname("bin-dir"))
}

// newInstaller returns an Installer whose Binary the caller must close.
func newInstaller(cmd *cobra.Command) (in install.Installer, err error) {
	in = install.ForThisNode(stderrLogger(cmd, slog.LevelWarn))
	for _, e := range knownEngines {
		in.Engines = append(in.Engines, e)
	}
	in.All, _ = cmd.Flags().GetBool("all")
	for _, given := range cmd.Flag("conflist").Value.(pflag.SliceValue).GetSlice() {
		path, err := absolutePath("conflist", given)
		if err != nil {
			return in, err
		}
		in.Conflists = append(in.Conflists, path)
	}
	for flag, path := range map[string]*string{"bin-dir": &in.BinDir, dataDirFlag: &in.DataDir} {
		if !cmd.Flag(flag).Changed {
			continue
		}
		*path, err = absolutePath(flag, cmd.Flag(flag).Value.String())
		if err != nil {
			return in, err
		}
	}
	// The program itself, even if its file has since been replaced.
	in.Binary, err = install.OpenBinary("/proc/self/exe")
	return in, err
}

func absolutePath(flag, path string) (string, error) {
	// A script's unset variable must not turn into "look for one".
	if path == "" {
		return "", usageErrorf("--%s is empty; give a path, or leave the flag out", flag)
	}
	return filepath.Abs(path)
}

// installFlags are those of both install and uninstall.
type installFlags struct {
	nomad, dryRun, force bool
	asJSON               *bool
}

func addInstallFlags(cmd *cobra.Command) *installFlags {
	f := installFlags{asJSON: addJSONFlag(cmd)}
	addPlaceFlags(cmd)
	cmd.Flags().BoolVar(&f.nomad, "nomad", false, "the wrapper for Nomad's bridge mode (in /opt/cni/ip-masq, or --bin-dir)")
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "show the changes, and make none")
	cmd.MarkFlagsMutuallyExclusive("nomad", "conflist")
	cmd.MarkFlagsMutuallyExclusive("nomad", "all")
	return &f
}

func (f *installFlags) run(cmd *cobra.Command, changesRules bool, action func(install.Installer) error) error {
	in, err := newInstaller(cmd)
	if err != nil {
		return err
	}
	defer in.Binary.Close()
	if changesRules && !f.dryRun {
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
	}
	report := newInstallReport(cmd, f.dryRun, *f.asJSON)
	in.DryRun, in.Force, in.Report = f.dryRun, f.force, report
	return report.end(action(in))
}
