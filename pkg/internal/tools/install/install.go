package install

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/internal/tools/adopt"
)

// ErrNotAdopted marks an Install that did all but adopt some containers.
var ErrNotAdopted = errors.New("the plugin is installed, but not every running container has the policy")

// Install puts the binary in place, then the entries that make the runtime call
// it, and then adopts the containers that started without it. Every network is
// checked before any is changed, and repeating it changes only what is no
// longer so. It returns the files that it looks after.
func (in Installer) Install() (paths []string, err error) {
	if err := in.followOriginals(); err != nil {
		return nil, err
	}
	joins, unjoined := in.plan()
	if len(joins) == 0 {
		return nil, unjoined
	}
	var binDirs []string
	for _, j := range joins {
		if err := in.checkJoin(j); err != nil {
			return nil, err
		}
		binDirs = append(binDirs, j.binDirs...)
	}
	slices.Sort(binDirs)
	for _, dir := range slices.Compact(binDirs) {
		if err := in.PlaceBinary(dir); err != nil {
			return nil, err
		}
		paths = append(paths, filepath.Join(dir, pluginType))
	}
	failures := []error{unjoined}
	// Once, since the first network's adoption starts tracking for the others too.
	tracked := sync.OnceValue(adopt.ReadTracked)
	for _, j := range joins {
		path, err := in.placeEntry(j)
		if err != nil {
			return nil, err
		}
		paths = append(paths, path, cmp.Or(j.Entry().Path, path), cmp.Or(j.wrapper.Path, path))
		if original := j.followed(); original != "" {
			paths = append(paths, original)
			if err := in.noteOriginal(j.dataDir, original); err != nil {
				return nil, err
			}
		}
		// This comes after the binary, which a DEL needs all the same.
		rev, err := j.network.resolve()
		if err == nil && !in.DryRun {
			err = pods.AskForRanges(j.network.policies, rev.Settings)
		}
		if err != nil {
			return nil, fmt.Errorf("the plugin is installed, but containers fail to start: %w", err)
		}
		if !j.source {
			in.checkWatcher(j.network.node, rev.Settings)
			isJoined := func(network string) bool { return network == j.Name() }
			failures = append(failures, in.repairRecorded(j.network.node, isJoined), in.adoptRunning(j, rev.Settings, tracked))
		}
		if errors.Is(errors.Join(failures...), pods.ErrUnknown) {
			paths = append(paths, j.network.policies.Cluster().StampPath())
		}
	}
	if err := errors.Join(failures...); err != nil {
		return paths, fmt.Errorf("%w: %w", ErrNotAdopted, err)
	}
	return paths, nil
}

// checkJoin refuses a new entry that would stop containers, and warns of one that would do nothing.
func (in Installer) checkJoin(j join) error {
	if reason := j.Main().NoEffect(); reason != "" {
		in.Report.Warn(fmt.Sprintf("%s: %s.", j.Path, reason))
	}
	if j.isPodmans() && in.Layout.Podman.UsesNetavark() {
		in.Report.Warn(fmt.Sprintf("%s: %s.", j.Path, conflist.NetavarkNote))
	}
	if j.Entry().Exists() {
		return nil
	}
	if !hasLoadableName(j.File) {
		in.Report.Warn(fmt.Sprintf("Runtimes skip a file named %s: a list's name ends in .conflist, and a single plugin's in .conf.", filepath.Base(j.Path)))
	}
	if err := in.prepare(j.network); err != nil {
		return fmt.Errorf("not installing, because containers would fail to start: %w", err)
	}
	for _, dir := range j.binDirs {
		if program := j.Main().Type(); !Exists(filepath.Join(dir, program)) {
			in.Report.Warn(fmt.Sprintf("%s does not hold the plugin %q. Unless the runtime looks there, containers will fail to start.", dir, program))
		}
	}
	return nil
}

func (in Installer) prepare(n network) error {
	call, err := n.list.Call(nil)
	if err == nil {
		_, err = in.storeLastGood(n.node, n.list.Name(), call.Entry)
	}
	return err
}

// storeLastGood makes sure that an ADD would work. It stores the policy as the last
// good one, so that a bad edit before the first ADD cannot stop containers.
func (in Installer) storeLastGood(n *node.Node, network string, entry []byte) (*revisions.Revision, error) {
	host := n.Host()
	// A dry run may lack the right to try the kernel.
	if !in.DryRun {
		if err := n.Status(network, entry, false); err != nil {
			return nil, err
		}
		lock, err := nodelock.Take(host.Records.Dir, "install")
		if err != nil {
			return nil, err
		}
		defer lock.Release()
	}
	rev, err := host.Revisions.Current(network, entry, false)
	if err != nil {
		return nil, err
	}
	if rev.Fault != nil {
		in.Report.Warn("The last good policy stays in force: " + rev.Fault.Error())
	}
	for _, warning := range rev.Warnings {
		in.Report.Warn(warning.String())
	}
	if in.DryRun {
		return rev, nil
	}
	return rev, host.Revisions.MarkGood(network, rev)
}

// placeEntry returns the path that the list has afterwards.
func (in Installer) placeEntry(j join) (string, error) {
	if j.copied {
		return in.placeCopy(j)
	}
	file, err := current(j.File)
	if err != nil {
		return "", err
	}
	edited, err := file.With(j.network.list.Entry())
	if err != nil {
		return "", err
	}
	in.removePending(file.Path, listPath(file.Path))
	if edited.Text == file.Text {
		return file.Path, nil
	}
	path, text := file.Path, fmt.Sprintf("Adding ip-masq to the network %q in %s", file.Name(), file.Path)
	if isLoneFile(file) {
		path = listPath(file.Path)
		text += ", which becomes " + filepath.Base(path)
	}
	return path, in.change(text, unifiedDiff(file.Path, file.Text, path, edited.Text), func() error {
		// The list first, so that the folder is never without the network.
		if err := writeAs(file, path, edited.Text); err != nil || !isLoneFile(file) {
			return err
		}
		return os.Rename(file.Path, file.Path+keptSuffix)
	})
}

// checkRoomForList refuses to turn a lone plugin's file into a list that is
// someone else's. Ours is there if an install was cut short, or if the file's
// owner has written it again.
func checkRoomForList(file conflist.File) error {
	path := listPath(file.Path)
	if !isLoneFile(file) {
		return nil
	}
	if !slices.Contains(conflist.LoneExtensions(), filepath.Ext(file.Path)) {
		return fmt.Errorf(`%s has no "plugins" list, so runtimes read it only if its name ends in .conf; rename it`, file.Path)
	}
	if !Exists(path) || isListOf(path, file.Path) || isListOf(path, file.Path+keptSuffix) {
		return nil
	}
	return fmt.Errorf("%s has to become %s, which exists; remove the one that is not in use", file.Path, path)
}

// isListOf reports whether the file at list is the one at lone with an entry of ours, and no more.
func isListOf(list, lone string) bool {
	original, err := conflist.Read(lone)
	if err != nil {
		return false
	}
	found, err := conflist.Read(list)
	if err != nil || !found.Entry().Exists() {
		return false
	}
	made, err := original.With(found.Entry())
	return err == nil && made.Text == found.Text
}
