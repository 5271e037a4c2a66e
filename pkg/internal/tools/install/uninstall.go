package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/store/records"
)

// Uninstall removes the entry, then the rules and records, and the binary last
// and only when no runtime can call it again: a missing plugin fails a DEL.
func (in Installer) Uninstall() error {
	file, err := in.findInstalled()
	if err != nil {
		return err
	}
	edited, err := file.withoutEntry()
	if err != nil {
		return fmt.Errorf("%s: %w", file.path, err)
	}
	binDirs := []string{in.BinDir}
	if in.BinDir == "" {
		binDirs = in.Layout.binDirsFor(filepath.Dir(file.path))
	}
	dataDir, err := in.dataDirOf(file)
	if err != nil {
		return err
	}
	network := in.openNetwork(dataDir, file.conflist)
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
func (in Installer) findInstalled() (conflistFile, error) {
	if in.Conflist == "" {
		for _, path := range in.Layout.conflists() {
			if file, err := readConflist(path); err == nil && file.entry().Exists() {
				return file, nil
			}
		}
	}
	return in.Layout.findConflist(in.Conflist)
}

// checkWayOut refuses to leave containers with nothing that masquerades them.
func (in Installer) checkWayOut(n network) error {
	live, err := n.node.Live()
	if err != nil {
		return err
	}
	cached, err := readCache(in.Layout.Results)
	if err != nil {
		return err
	}
	var stranded []string
	for _, r := range live {
		if r.Network != n.name() || r.Wrapped {
			continue
		}
		// What counts is the conflist of its ADD; today's may have gained ipMasq since.
		startedWith := n.conflist
		if i := slices.IndexFunc(cached, func(c container) bool { return c.Attachment == r.Attachment }); i >= 0 {
			if then, err := parseConflist(cached[i].startedWith); err == nil {
				startedWith = then
			}
		}
		if !startedWith.masqueradesWithoutUs() {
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

func (in Installer) removeEntry(file conflistFile, edited conflist, dataDir string) error {
	if edited.text == file.text {
		return nil
	}
	text := fmt.Sprintf("Removing ip-masq from the network %q in %s", file.name(), file.path)
	for _, extension := range loneExtensions() {
		lone := strings.TrimSuffix(file.path, filepath.Ext(file.path)) + extension
		kept, err := os.ReadFile(lone + keptSuffix)
		if err != nil {
			continue
		}
		if exists(lone) || !isListOf(file.path, lone+keptSuffix, dataDir) {
			in.Report.Note(fmt.Sprintf("%s stays a list, because the network has been edited since. Its old form is %s.", file.path, lone+keptSuffix))
			continue
		}
		diff := unifiedDiff(file.path, file.text, lone, string(kept))
		return in.change(text+", which becomes "+filepath.Base(lone)+" again", diff, func() error {
			if err := os.Rename(lone+keptSuffix, lone); err != nil {
				return err
			}
			return os.Remove(file.path)
		})
	}
	diff := unifiedDiff(file.path, file.text, file.path, edited.text)
	return in.change(text, diff, func() error { return file.writeAs(file.path, edited.text) })
}

func (in Installer) release(n network) error {
	all, err := n.node.Records()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(all, func(r *records.Record) bool { return r.Network == n.name() && !r.Wrapped }) {
		in.Report.Change(fmt.Sprintf("Removing the rules and records of the network %q", n.name()), "")
	}
	if in.DryRun {
		return nil
	}
	// With no record too, since rules can outlive theirs.
	return n.node.Release(n.name())
}

func (in Installer) removeBinary(dirs []string, file conflistFile, n network) error {
	if len(dirs) == 0 {
		return nil
	}
	reason, err := in.reasonToKeepBinary(file, n)
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		path := filepath.Join(dir, pluginType)
		if reason != "" {
			in.Report.Note(fmt.Sprintf("Keeping %s: %s.", path, reason))
		} else if err := in.change("Removing "+path, "", func() error { return os.Remove(path) }); err != nil {
			return err
		}
	}
	return nil
}

func (in Installer) reasonToKeepBinary(file conflistFile, n network) (string, error) {
	for _, path := range in.Layout.conflists(filepath.Dir(file.path)) {
		if other, err := readConflist(path); err == nil && other.entry().Exists() && !os.SameFile(other.info, file.info) {
			return path + " uses it", nil
		}
	}
	live, err := n.node.Live()
	if err != nil {
		return "", err
	}
	if i := slices.IndexFunc(live, func(r *records.Record) bool { return r.Network != n.name() && !r.Wrapped }); i >= 0 {
		return fmt.Sprintf("the network %q uses it", live[i].Network), nil
	}
	// podman and CRI-O stop a container with the conflist that started it.
	cached, err := readCache(in.Layout.Results)
	if err != nil {
		return "", err
	}
	callers := stillRunning(slices.DeleteFunc(cached, func(c container) bool {
		then, err := parseConflist(c.startedWith)
		return err != nil || !then.entry().Exists()
	}))
	if len(callers) == 0 {
		return "", nil
	}
	return fmt.Sprintf("the runtime may call it to stop %s. Run uninstall again afterwards", countContainers(len(callers))), nil
}
