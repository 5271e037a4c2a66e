package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/adopt"
)

// Uninstall removes the entry, then the rules and records, and the binary last
// and only when no runtime can call it again: a missing plugin fails a DEL.
func (in Installer) Uninstall() error {
	file, err := in.findInstalled()
	if err != nil {
		return err
	}
	edited, err := file.WithoutEntry()
	if err != nil {
		return err
	}
	binDirs := []string{in.BinDir}
	if in.BinDir == "" {
		binDirs = in.Layout.BinDirsFor(filepath.Dir(file.Path))
	}
	dataDir, err := in.dataDirOf(file)
	if err != nil {
		return err
	}
	network := in.openNetwork(dataDir, file.List)
	if err := in.checkWayOut(network); err != nil {
		return err
	}

	if err := in.removeEntry(file, edited, dataDir); err != nil {
		return err
	}
	if err := in.release(network); err != nil {
		return err
	}
	return in.removeBinary(holding(binDirs, pluginType), file, network)
}

// findInstalled falls back on the file that Install would choose, so that a
// second run can finish what the first had to leave.
func (in Installer) findInstalled() (conflist.File, error) {
	if in.Conflist == "" {
		for _, path := range in.Layout.Paths() {
			if file, err := conflist.Read(path); err == nil && file.Entry().Exists() {
				return file, nil
			}
		}
	}
	file, err := in.findConflist()
	if err == nil && file.Lone {
		// A run that was killed leaves both the plugin's file and our list.
		if list, err := conflist.Read(listPath(file.Path)); err == nil && list.Name() == file.Name() && list.Entry().Exists() {
			return list, nil
		}
	}
	return file, err
}

// checkWayOut refuses to leave containers with nothing that masquerades them.
func (in Installer) checkWayOut(n network) error {
	live, err := n.node.Live()
	if err != nil {
		return err
	}
	cached, err := adopt.ReadCache(in.Layout.Results)
	if err != nil {
		return err
	}
	var stranded []string
	for _, r := range live {
		if r.Network != n.list.Name() || r.Wrapped {
			continue
		}
		// What counts is the conflist of its ADD; today's may have gained ipMasq since.
		startedWith := n.list
		if i := slices.IndexFunc(cached, func(c adopt.Container) bool { return c.Attachment == r.Attachment }); i >= 0 {
			if then, err := conflist.Parse("", cached[i].StartedWith); err == nil {
				startedWith = then
			}
		}
		if !startedWith.Main().Masquerades() {
			stranded = append(stranded, names.ShortID(r.ContainerID))
		}
	}
	if len(stranded) == 0 {
		return nil
	}
	loss := fmt.Sprintf("%s (%s) would lose their way out: no other plugin masquerades them",
		countContainers(len(stranded)), firstFew(stranded))
	if in.Force {
		in.Report.Warn(loss + ".")
		return nil
	}
	return fmt.Errorf("%s. Stop them first, or add --force if something else on this node does", loss)
}

func firstFew(names []string) string {
	const shown = 5
	if len(names) > shown {
		names = append(names[:shown:shown], "...")
	}
	return strings.Join(names, ", ")
}

func (in Installer) removeEntry(file conflist.File, edited conflist.List, dataDir string) error {
	in.removePending(file.Path)
	if edited.Text == file.Text {
		return nil
	}
	text := fmt.Sprintf("Removing ip-masq from the network %q in %s", file.Name(), file.Path)
	for _, extension := range conflist.LoneExtensions() {
		lone := strings.TrimSuffix(file.Path, filepath.Ext(file.Path)) + extension
		kept, err := os.ReadFile(lone + keptSuffix)
		if err != nil && isListOf(file.Path, lone, dataDir) {
			// An earlier run was killed between its two steps.
			return in.change("Removing "+file.Path+", since "+filepath.Base(lone)+" is back", "", func() error { return os.Remove(file.Path) })
		}
		if err != nil {
			continue
		}
		if exists(lone) || !isListOf(file.Path, lone+keptSuffix, dataDir) {
			in.Report.Note(fmt.Sprintf("%s stays a list, because the network has been edited since. Its old form is %s.", file.Path, lone+keptSuffix))
			continue
		}
		diff := unifiedDiff(file.Path, file.Text, lone, string(kept))
		return in.change(text+", which becomes "+filepath.Base(lone)+" again", diff, func() error {
			if err := os.Rename(lone+keptSuffix, lone); err != nil {
				return err
			}
			return os.Remove(file.Path)
		})
	}
	diff := unifiedDiff(file.Path, file.Text, file.Path, edited.Text)
	return in.change(text, diff, func() error { return writeAs(file, file.Path, edited.Text) })
}

func (in Installer) release(n network) error {
	all, err := n.node.Records()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(all, func(r *records.Record) bool { return r.Network == n.list.Name() && !r.Wrapped }) {
		in.Report.Change(fmt.Sprintf("Removing the rules and records of the network %q", n.list.Name()), "")
	}
	if in.DryRun {
		return nil
	}
	// With no record too, since rules can outlive theirs.
	return n.node.Release(n.list.Name())
}

func (in Installer) removeBinary(dirs []string, file conflist.File, n network) error {
	if len(dirs) == 0 {
		return nil
	}
	reason, err := in.reasonToKeepBinary(file, n)
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		path := filepath.Join(dir, pluginType)
		in.removePending(path)
		if reason != "" {
			in.Report.Note(fmt.Sprintf("Keeping %s: %s.", path, reason))
		} else if err := in.change("Removing "+path, "", func() error { return os.Remove(path) }); err != nil {
			return err
		}
	}
	return nil
}

func (in Installer) reasonToKeepBinary(file conflist.File, n network) (string, error) {
	for _, path := range in.Layout.Paths(filepath.Dir(file.Path)) {
		if other, err := conflist.Read(path); err == nil && other.Entry().Exists() && !os.SameFile(other.Info, file.Info) {
			return path + " uses it", nil
		}
	}
	live, err := n.node.Live()
	if err != nil {
		return "", err
	}
	if i := slices.IndexFunc(live, func(r *records.Record) bool { return r.Network != n.list.Name() && !r.Wrapped }); i >= 0 {
		return fmt.Sprintf("the network %q uses it", live[i].Network), nil
	}
	// podman and CRI-O stop a container with the conflist that started it.
	cached, err := adopt.ReadCache(in.Layout.Results)
	if err != nil {
		return "", err
	}
	callers := adopt.StillRunning(slices.DeleteFunc(cached, func(c adopt.Container) bool {
		then, err := conflist.Parse("", c.StartedWith)
		return err != nil || !then.Entry().Exists()
	}))
	if len(callers) == 0 {
		return "", nil
	}
	return fmt.Sprintf("the runtime may call it to stop %s. Run uninstall again afterwards", countContainers(len(callers))), nil
}
