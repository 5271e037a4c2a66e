package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/nodelock"
)

// ErrNotAdopted marks an Install that did all but adopt some containers.
var ErrNotAdopted = errors.New("the plugin is installed, but not every running container has the policy")

// Install puts the binary in place, then the entry that makes the runtime call
// it, and then adopts the containers that started without it. Repeating it
// changes only what is no longer so. It returns the files that it looks after.
func (in Installer) Install() (paths []string, err error) {
	file, err := in.findConflist()
	if err != nil {
		return nil, err
	}
	if err := file.Check(); err != nil {
		return nil, err
	}
	binDirs, err := in.findBinDirs(file)
	if err != nil {
		return nil, err
	}
	dataDir, err := in.dataDirOf(file)
	if err != nil {
		return nil, err
	}
	edited, err := file.WithEntry(dataDir)
	if err != nil {
		return nil, err
	}
	if err := checkRoomForList(file, dataDir); err != nil {
		return nil, err
	}
	network := in.openNetwork(dataDir, edited)
	if edited.Text != file.Text {
		if err := in.prepare(network); err != nil {
			return nil, fmt.Errorf("not installing, because containers would fail to start: %w", err)
		}
	}

	for _, dir := range binDirs {
		if program := file.Main().Type(); edited.Text != file.Text && !exists(filepath.Join(dir, program)) {
			in.Report.Warn(fmt.Sprintf("%s does not hold the plugin %q. Unless the runtime looks there, containers will fail to start.", dir, program))
		}
		if err := in.placeBinary(dir); err != nil {
			return nil, err
		}
		paths = append(paths, filepath.Join(dir, pluginType))
	}
	path, err := in.placeEntry(file, edited)
	if err != nil {
		return nil, err
	}
	if edited.Text == file.Text {
		// The binary is in place all the same, since a DEL needs it.
		if _, err := network.resolve(); err != nil {
			return nil, fmt.Errorf("the plugin is installed, but containers fail to start: %w", err)
		}
	}
	err = errors.Join(in.repairRecorded(network), in.adoptRunning(network))
	if err != nil {
		err = fmt.Errorf("%w: %w", ErrNotAdopted, err)
	}
	return append(paths, path), err
}

// prepare makes sure that an ADD would work. It stores the policy as the last
// good one, so that a bad edit before the first ADD cannot stop containers.
func (in Installer) prepare(n network) error {
	call, err := n.list.Call(nil)
	if err != nil {
		return err
	}
	// A dry run may lack the right to try the kernel.
	if !in.DryRun {
		if err := n.node.Status(n.list.Name(), call.Entry, false); err != nil {
			return err
		}
		lock, err := nodelock.Take(n.node.Store().Dir, "install")
		if err != nil {
			return err
		}
		defer lock.Release()
	}
	rev, err := n.resolve()
	if err != nil {
		return err
	}
	if rev.Fault != nil {
		in.Report.Warn("The last good policy stays in force: " + rev.Fault.Error())
	}
	for _, warning := range rev.Warnings {
		in.Report.Warn(warning.String())
	}
	if in.DryRun {
		return nil
	}
	return n.node.Revisions().Save(n.list.Name(), rev)
}

// placeEntry returns the path that the list has afterwards.
func (in Installer) placeEntry(file conflist.File, edited conflist.List) (string, error) {
	in.removePending(file.Path, listPath(file.Path))
	if edited.Text == file.Text {
		return file.Path, nil
	}
	path, text := file.Path, fmt.Sprintf("Adding ip-masq to the network %q in %s", file.Name(), file.Path)
	if file.Lone {
		path = listPath(file.Path)
		text += ", which becomes " + filepath.Base(path)
	}
	return path, in.change(text, unifiedDiff(file.Path, file.Text, path, edited.Text), func() error {
		// The list first, so that the folder is never without the network.
		if err := writeAs(file, path, edited.Text); err != nil || !file.Lone {
			return err
		}
		return os.Rename(file.Path, file.Path+keptSuffix)
	})
}

// checkRoomForList refuses to turn a lone plugin's file into a list that is
// someone else's. Ours is there if an install was cut short, or if the file's
// owner has written it again.
func checkRoomForList(file conflist.File, dataDir string) error {
	path := listPath(file.Path)
	if !file.Lone {
		return nil
	}
	if !slices.Contains(conflist.LoneExtensions(), filepath.Ext(file.Path)) {
		return fmt.Errorf(`%s has no "plugins" list, so runtimes read it only if its name ends in .conf; rename it`, file.Path)
	}
	if !exists(path) || isListOf(path, file.Path, dataDir) || isListOf(path, file.Path+keptSuffix, dataDir) {
		return nil
	}
	return fmt.Errorf("%s has to become %s, which exists; remove the one that is not in use", file.Path, path)
}

// isListOf reports whether the file at list is just what Install makes of the one at lone.
func isListOf(list, lone, dataDir string) bool {
	original, err := conflist.Read(lone)
	if err != nil {
		return false
	}
	made, err := original.WithEntry(dataDir)
	if err != nil {
		return false
	}
	text, err := os.ReadFile(list)
	return err == nil && string(text) == made.Text
}
