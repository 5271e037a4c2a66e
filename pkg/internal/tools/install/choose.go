package install

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/input/conflist"
)

// readNamed follows a file to its copy, and a lone plugin's to the list that an install has made of it.
func readNamed(path string) (conflist.File, error) {
	if inUse, ok := conflist.CopyOf(path); ok {
		return inUse, nil
	}
	file, err := conflist.Read(path)
	if errors.Is(err, fs.ErrNotExist) && Exists(path+keptSuffix) && path != listPath(path) {
		return readNamed(listPath(path))
	}
	return file, err
}

func (in Installer) readAllNamed() (files []conflist.File, err error) {
	for _, path := range in.Conflists {
		file, err := readNamed(path)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	return files, nil
}

// readEvery returns each network in the usual folders, and warns of the files
// that cannot be read. Its error is for those of them that may have our entry.
func (in Installer) readEvery() (files []conflist.File, err error) {
	for _, path := range in.Layout.Paths() {
		file, fault := conflist.Read(path)
		switch {
		case fault == nil:
			files = append(files, file.Networks()...)
		case conflist.MentionsUs(path):
			err = errors.Join(err, fault)
		default:
			in.skip(fault)
		}
	}
	return files, err
}

func (in Installer) skip(reason error) { in.Report.Warn("Skipping a network: " + reason.Error()) }

// findFirst reads the first conflist by name, as Kubernetes does.
func (in Installer) findFirst() (conflist.File, error) {
	for _, path := range in.Layout.Paths() {
		if file, err := conflist.Read(path); err != nil || file.Main().Exists() {
			return file, err
		}
	}
	return conflist.File{}, in.noConflist()
}

func (in Installer) noConflist() error {
	err := fmt.Errorf("no conflist is in %s; name one with --conflist, or use --nomad for Nomad's bridge mode%s",
		strings.Join(in.Layout.ConfDirs(), ", "), in.engineAdvice())
	if in.Layout.Podman.UsesNetavark() {
		return fmt.Errorf("%w; %s", err, conflist.NetavarkNote)
	}
	return err
}

// family returns the meta-plugin that file is, or is the default network of,
// and that network's lists. With no lists, there is no meta-plugin either.
func (in Installer) family(file conflist.File) (wrapper conflist.File, lists []conflist.File) {
	if lists := file.DefaultNetwork(); len(lists) > 0 {
		return file, lists
	}
	if wrapper, ok := in.Layout.WrapperOf(file); ok {
		return wrapper, wrapper.DefaultNetwork()
	}
	if original, ok := file.Original(); ok {
		return in.family(original)
	}
	return conflist.File{}, nil
}

// target is a list that is to have our entry.
type target struct {
	conflist.File
	// wrapper is the meta-plugin under whose name the runtime knows the containers.
	wrapper conflist.File
	// source marks the file that another target is copied from. It has no containers of its own.
	source bool
}

// targetsFor returns the lists to join so that file's containers get the policy
// once: a meta-plugin's default network, never the meta-plugin as well.
func (in Installer) targetsFor(file conflist.File) (targets []target) {
	wrapper, lists := in.family(file)
	if len(lists) == 0 {
		targets = []target{{File: file}}
		for _, list := range slices.DeleteFunc(file.IstioSources(), isLoneFile) {
			targets = append(targets, target{File: list, source: true})
		}
		return targets
	}
	// Multus may know a lone plugin's file by its name, which a list could not keep.
	lists = slices.DeleteFunc(lists, isLoneFile)
	if len(lists) == 0 || wrapper.Entry().Exists() && !lists[0].Entry().Exists() {
		return []target{{File: wrapper}}
	}
	for i, list := range lists {
		targets = append(targets, target{File: list, wrapper: wrapper, source: i > 0})
	}
	return targets
}

// findBinDirs returns the named folder, or else each usual one that holds the
// network's main plugin. The runtime's own setting is not known,
// and a plugin that it cannot find would stop every container from starting.
func (in Installer) findBinDirs(file conflist.File) ([]string, error) {
	if in.BinDir != "" {
		return []string{in.BinDir}, nil
	}
	program := file.Main().Type()
	found := holding(in.Layout.BinDirsFor(filepath.Dir(file.Path)), program)
	if len(found) == 0 {
		return nil, fmt.Errorf("%s: the plugin %q is in none of the usual folders; name the runtime's with --bin-dir", file.Path, program)
	}
	return in.skipReadOnly(found)
}

// skipReadOnly leaves out the folders that cannot take the plugin, such as an
// immutable system's /usr, if another will do.
func (in Installer) skipReadOnly(dirs []string) (usable []string, err error) {
	var skipped []string
	for _, dir := range dirs {
		if isReadOnly(dir) && !in.Binary.isAt(filepath.Join(dir, pluginType)) {
			skipped = append(skipped, dir)
		} else {
			usable = append(usable, dir)
		}
	}
	if len(usable) == 0 {
		return nil, fmt.Errorf("the plugin folder is read-only: %s; add a writable one to the runtime's, and name it with --bin-dir", strings.Join(skipped, ", "))
	}
	for _, dir := range skipped {
		in.Report.Warn(fmt.Sprintf("Skipping %s, which is read-only. Unless the runtime also looks in %s, containers will fail to start.", dir, strings.Join(usable, " or ")))
	}
	return usable, nil
}

func isReadOnly(dir string) bool {
	var mount unix.Statfs_t
	return unix.Statfs(dir, &mount) == nil && mount.Flags&unix.ST_RDONLY != 0
}

// holding returns the folders that hold program, each once whatever links to it.
func holding(dirs []string, program string) (found []string) {
	seen := map[string]bool{}
	for _, dir := range dirs {
		resolved, err := filepath.EvalSymlinks(dir)
		if err == nil && !seen[resolved] && Exists(filepath.Join(dir, program)) {
			seen[resolved] = true
			found = append(found, dir)
		}
	}
	return found
}
