package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Layout says where a node's runtimes keep things.
type Layout struct {
	// Runtimes is searched in order for a conflist.
	Runtimes []Runtime
	// Results is libcni's cache.
	Results string
}

// Runtime pairs a folder of conflists with the folders that may hold their plugins.
type Runtime struct {
	ConfDir string
	BinDirs []string
}

// UsualLayout returns the defaults of k3s, containerd, CRI-O, podman and Nomad.
func UsualLayout() Layout {
	binDirs := []string{
		"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni", "/usr/local/lib/cni", "/usr/local/libexec/cni", "/home/kubernetes/bin",
	}
	return Layout{
		Runtimes: []Runtime{
			{"/var/lib/rancher/k3s/agent/etc/cni/net.d", []string{"/var/lib/rancher/k3s/data/cni", "/var/lib/rancher/k3s/data/current/bin"}},
			{"/etc/cni/net.d", binDirs},
			{"/opt/cni/config", binDirs},
		},
		Results: "/var/lib/cni/results",
	}
}

// conflists returns the files of the runtimes, and of one more folder, in the
// order in which they would be chosen.
func (l Layout) conflists(moreDirs ...string) (paths []string) {
	dirs := moreDirs
	for _, runtime := range l.Runtimes {
		dirs = append(dirs, runtime.ConfDir)
	}
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir) // most of them do not exist
		for _, entry := range entries {
			if !entry.IsDir() && slices.Contains(append(loneExtensions(), ".conflist"), filepath.Ext(entry.Name())) {
				paths = append(paths, filepath.Join(dir, entry.Name()))
			}
		}
	}
	return paths
}

// findConflist reads the named file, or else the first by name, as Kubernetes does.
func (l Layout) findConflist(named string) (conflistFile, error) {
	if named != "" {
		file, err := readConflist(named)
		if errors.Is(err, fs.ErrNotExist) && exists(named+keptSuffix) {
			return readConflist(listPath(named))
		}
		return file, err
	}
	for _, path := range l.conflists() {
		if file, err := readConflist(path); err != nil || file.mainPlugin().Exists() {
			return file, err
		}
	}
	var dirs []string
	for _, runtime := range l.Runtimes {
		dirs = append(dirs, runtime.ConfDir)
	}
	return conflistFile{}, fmt.Errorf("no conflist is in %s; name one with --conflist, or use --nomad for Nomad's bridge mode",
		strings.Join(dirs, ", "))
}

// findBinDirs returns the named folder, or else each usual one that holds the
// network's main plugin. The runtime's own setting is not known, and a plugin
// that it cannot find would stop every container from starting.
func (l Layout) findBinDirs(named string, file conflistFile) ([]string, error) {
	if named != "" {
		return []string{named}, nil
	}
	program := typeOf(file.mainPlugin())
	found := holding(l.binDirsFor(filepath.Dir(file.path)), program)
	if len(found) == 0 {
		return nil, fmt.Errorf("the plugin %q is in none of the usual folders; name the runtime's with --bin-dir", program)
	}
	return found, nil
}

func (l Layout) binDirsFor(confDir string) (dirs []string) {
	for _, runtime := range l.Runtimes {
		if runtime.ConfDir == confDir {
			return runtime.BinDirs
		}
		dirs = append(dirs, runtime.BinDirs...)
	}
	return dirs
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
