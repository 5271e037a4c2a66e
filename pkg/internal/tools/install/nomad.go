package install

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/revisions"
)

const (
	defaultNomadPath = "/opt/cni/bin"

	// Nomad 1.9 stops looking for plugins at an empty folder in its cni_path.
	placeholderName = "README"
	placeholderText = "Nomad's cni_path may name this folder, and some releases of Nomad find no plugin after an empty one.\n" +
		"Take the folder out of cni_path, and then delete it.\n"
)

// wrappedPlugins ends with bridge, the one that changes what containers see.
func wrappedPlugins() []string { return []string{"firewall", "portmap", "bridge"} }

// InstallNomad makes the wrapper's links. Nothing changes for an allocation
// until Nomad restarts with the new cni_path; its CHECK then adopts it.
func (in Installer) InstallNomad() error {
	dir, err := in.wrapperDir()
	if err != nil {
		return err
	}
	rev, err := revisions.Open(config.DefaultDataDir).Current("nomad", []byte("{}"), true)
	if err != nil {
		return fmt.Errorf("not installing, because allocations would fail to start: %w", err)
	}
	if err := in.PlaceBinary(dir); err != nil {
		return err
	}
	for _, name := range wrappedPlugins() {
		link := filepath.Join(dir, name)
		if Exists(link) {
			continue
		}
		if err := in.change("Linking "+link+" to it", "", func() error { return os.Symlink(pluginType, link) }); err != nil {
			return err
		}
	}
	if text, _ := os.ReadFile(filepath.Join(dir, placeholderName)); string(text) == placeholderText && !in.DryRun {
		_ = os.Remove(filepath.Join(dir, placeholderName)) // if it stays, it harms nothing
	}
	in.checkWatcher(node.Open(config.DefaultDataDir, in.Log), rev.Settings)
	realDir := append(holding(in.Layout.BinDirsFor("/opt/cni/config"), "bridge"), defaultNomadPath)[0]
	in.Report.Note(fmt.Sprintf("Put this in the client block of Nomad's configuration, and restart the agent:\n\n  cni_path = %q\n", dir+":"+realDir))
	return nil
}

// UninstallNomad hands each allocation back to bridge's ipMasq and removes the
// links, whereupon Nomad finds the real plugins further along its path.
func (in Installer) UninstallNomad() error {
	if _, err := in.releaseGateway(); err != nil {
		return err
	}
	dir, err := in.wrapperDir()
	if err != nil {
		return err
	}
	dataDir := cmp.Or(in.DataDir, config.DefaultDataDir)
	host := node.Open(dataDir, in.Log)
	if err := in.handBack(host); err != nil {
		return err
	}
	if err := in.keepFolderFilled(dir); err != nil {
		return err
	}
	defer in.noteDirs()
	var removed bool
	for _, name := range slices.Backward(append([]string{pluginType}, wrappedPlugins()...)) {
		path := filepath.Join(dir, name)
		if !Exists(path) {
			continue
		}
		if name == pluginType {
			if user := in.conflistThatMayUse(); user != "" {
				in.Report.Note(fmt.Sprintf("Keeping %s: %s may use it.", path, user))
				continue
			}
		}
		if err := in.change("Removing "+path, "", func() error { return os.Remove(path) }); err != nil {
			return err
		}
		removed = true
	}
	if !removed || in.DryRun {
		return nil
	}
	// An allocation may have started while the links were going.
	if err := in.handBack(host); err != nil {
		return err
	}
	if tagged, err := node.Open(dataDir, in.Log).HasComments(); err == nil && !tagged {
		in.Report.Warn("This kernel has no xt_comment, so without the wrapper no new bridge-mode allocation can start.")
	}
	in.Report.Note(fmt.Sprintf("Take %s out of Nomad's cni_path before you delete that folder.", dir))
	return nil
}

// keepFolderFilled comes before the links go, so that the folder is at no time empty.
func (in Installer) keepFolderFilled(dir string) error {
	path := filepath.Join(dir, placeholderName)
	entries, err := os.ReadDir(dir)
	wouldStayFilled := slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		return entry.Name() != pluginType && !slices.Contains(wrappedPlugins(), entry.Name())
	})
	if err != nil || wouldStayFilled {
		return nil
	}
	return in.change("Writing "+path+", since Nomad 1.9 stops at an empty folder", "", func() error {
		return os.WriteFile(path, []byte(placeholderText), 0o644)
	})
}

func isWrapperLink(path string) bool {
	target, _ := os.Readlink(path)
	return filepath.Base(target) == pluginType
}

func (in Installer) handBack(host *node.Node) error {
	known, err := host.Inventory()
	if err != nil {
		return err
	}
	var networks []string
	for _, r := range known.Records {
		if r.Wrapped && !slices.Contains(networks, r.Network) {
			networks = append(networks, r.Network)
		}
	}
	for _, name := range networks {
		text := fmt.Sprintf("Handing the allocations of the network %q back to bridge's ipMasq", name)
		if err := in.change(text, "", func() error { return host.HandBack(name) }); err != nil {
			return err
		}
	}
	return nil
}

// conflistThatMayUse returns a conflist that names ip-masq while no usual
// folder holds it: Nomad would then have been finding it beside the links.
func (in Installer) conflistThatMayUse() string {
	for _, file := range in.othersWithEntry(nil) {
		if len(holding(in.Layout.BinDirsFor(filepath.Dir(file.Path)), pluginType)) == 0 {
			return file.Path
		}
	}
	return ""
}

// wrapperDir refuses a folder that holds the real plugins.
func (in Installer) wrapperDir() (string, error) {
	dir := cmp.Or(in.BinDir, in.WrapperDir)
	for _, name := range wrappedPlugins() {
		path := filepath.Join(dir, name)
		if Exists(path) && !isWrapperLink(path) {
			return "", fmt.Errorf("%s is not a link to ip-masq; the wrapper needs a folder of its own, such as %s", path, in.WrapperDir)
		}
	}
	return dir, nil
}
