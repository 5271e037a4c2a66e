package install

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"ip-masq/pkg/internal/input/conflist"
)

// findConflist reads the named file, or else the first by name, as Kubernetes does.
func (in Installer) findConflist() (conflist.File, error) {
	if named := in.Conflist; named != "" {
		file, err := conflist.Read(named)
		if errors.Is(err, fs.ErrNotExist) && exists(named+keptSuffix) {
			return conflist.Read(listPath(named))
		}
		return file, err
	}
	for _, path := range in.Layout.Paths() {
		if file, err := conflist.Read(path); err != nil || file.Main().Exists() {
			return file, err
		}
	}
	return conflist.File{}, fmt.Errorf("no conflist is in %s; name one with --conflist, or use --nomad for Nomad's bridge mode",
		strings.Join(in.Layout.ConfDirs(), ", "))
}

// findBinDirs returns the named folder, or else each usual one that holds the
// network's main plugin. The runtime's own setting is not known, and a plugin
// that it cannot find would stop every container from starting.
func (in Installer) findBinDirs(file conflist.File) ([]string, error) {
	if in.BinDir != "" {
		return []string{in.BinDir}, nil
	}
	program := file.Main().Type()
	found := holding(in.Layout.BinDirsFor(filepath.Dir(file.Path)), program)
	if len(found) == 0 {
		return nil, fmt.Errorf("the plugin %q is in none of the usual folders; name the runtime's with --bin-dir", program)
	}
	return found, nil
}

// holding returns the folders that hold program, each once whatever links to it.
func holding(dirs []string, program string) (found []string) {
	seen := map[string]bool{}
	for _, dir := range dirs {
		resolved, err := filepath.EvalSymlinks(dir)
		if err == nil && !seen[resolved] && exists(filepath.Join(dir, program)) {
			seen[resolved] = true
			found = append(found, dir)
		}
	}
	return found
}
