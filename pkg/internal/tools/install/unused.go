package install

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/adopt"
)

// removeBinary removes the copies that served the networks that were left, unless something may call them.
func (in Installer) removeBinary(left []leave, staying []conflist.File) error {
	dirs := holding(in.binDirsOf(left), pluginType)
	// The wrapper's links need the copy beside them.
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return isWrapperLink(filepath.Join(dir, "bridge")) })
	if len(dirs) == 0 {
		return nil
	}
	reason, err := in.reasonToKeepBinary(left, staying)
	if err != nil {
		return err
	}
	defer in.noteDirs()
	for _, dir := range dirs {
		path := filepath.Join(dir, pluginType)
		in.removePending(path)
		if reason != "" {
			in.Report.Note(fmt.Sprintf("Keeping %s: %s.", path, reason))
		} else if isReadOnly(dir) {
			in.Report.Note(fmt.Sprintf("Keeping %s: its folder is read-only.", path))
		} else if err := in.change("Removing "+path, "", func() error { return os.Remove(path) }); err != nil {
			return err
		}
	}
	return nil
}

func (in Installer) binDirsOf(left []leave) (dirs []string) {
	switch {
	case in.BinDir != "":
		return []string{in.BinDir}
	case in.All:
		return in.Layout.BinDirsFor("")
	}
	for _, l := range left {
		dirs = append(dirs, in.Layout.BinDirsFor(filepath.Dir(l.Path))...)
	}
	return dirs
}

func (in Installer) reasonToKeepBinary(left []leave, staying []conflist.File) (string, error) {
	if len(staying) > 0 {
		return staying[0].Entry().Path + " uses it", nil
	}
	for _, path := range in.Layout.Paths() {
		if _, err := conflist.Read(path); err != nil && conflist.MentionsUs(path) {
			return path + ", which cannot be read, may use it", nil
		}
	}
	dataDirs := []string{cmp.Or(in.DataDir, config.DefaultDataDir)}
	for _, l := range left {
		dataDirs = append(dataDirs, l.dataDir)
	}
	for _, dataDir := range slices.Compact(dataDirs) {
		known, err := inventory.Read(dataDir, in.Log)
		if err != nil {
			return "", err
		}
		i := slices.IndexFunc(known.Live, func(r *records.Record) bool {
			return !r.Wrapped && !slices.ContainsFunc(left, func(l leave) bool { return l.Name() == r.Network })
		})
		if i >= 0 {
			return fmt.Sprintf("the network %q uses it", known.Live[i].Network), nil
		}
	}
	callers, err := in.countCallers(left)
	if callers == 0 {
		return "", err
	}
	return fmt.Sprintf("the runtime may call it to stop %s. Run uninstall again afterwards", countContainers(callers)), nil
}

// countCallers counts the containers whose DEL may name us: podman, CRI-O and
// Multus stop a container with the conflist that started it.
func (in Installer) countCallers(left []leave) (int, error) {
	caches := []string{in.Layout.Results}
	for _, l := range left {
		caches = append(caches, l.DelegatesCache())
	}
	var started []adopt.Container
	for _, dir := range caches {
		cached, err := adopt.ReadCache(dir)
		if err != nil {
			return 0, err
		}
		started = append(started, cached...)
	}
	return len(adopt.StillRunning(slices.DeleteFunc(started, func(c adopt.Container) bool {
		then, err := conflist.Parse("", c.StartedWith)
		hasEntry := func(l conflist.List) bool { return l.Entry().Exists() }
		return err != nil || !slices.ContainsFunc(append(then.Delegates(), then), hasEntry)
	}))), nil
}
