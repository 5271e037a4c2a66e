package conflist

import (
	"os"
	"path/filepath"
	"slices"
)

// Layout says where a node's runtimes keep things.
type Layout struct {
	// Runtimes is searched in order for a conflist.
	Runtimes []Runtime
	// Results is libcni's cache.
	Results string
	Podman  Podman
}

// Runtime pairs a folder of conflists with the folders that may hold their plugins.
type Runtime struct {
	ConfDir string
	BinDirs []string
}

// UsualLayout returns the defaults of k3s, containerd, nerdctl, CRI-O, podman and Nomad.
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
		Podman: Podman{
			Chosen:   "/var/lib/containers/storage/defaultNetworkBackend",
			Leases:   "/run/containers/networks/ipam.db",
			Settings: []string{"/usr/share/containers/containers.conf", "/etc/containers/containers.conf", "/etc/containers/containers.conf.d/*.conf"},
		},
	}
}

// ConfDirs returns the runtimes' folders of conflists.
func (l Layout) ConfDirs() (dirs []string) {
	for _, runtime := range l.Runtimes {
		dirs = append(dirs, runtime.ConfDir)
	}
	return dirs
}

// Paths returns the files in moreDirs and in the runtimes' folders, in the
// order in which they would be chosen. Those that nerdctl keeps in a subfolder
// for each namespace come last. A copy stands for its original.
func (l Layout) Paths(moreDirs ...string) []string {
	var top, nested []string
	dirs := slices.Concat(moreDirs, l.ConfDirs())
	for i, dir := range dirs {
		if slices.Contains(dirs[:i], dir) {
			continue
		}
		top = append(top, filesIn(dir, append(LoneExtensions(), Extension)...)...)
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if sub := filepath.Join(dir, entry.Name()); !entry.Type().IsRegular() && !slices.Contains(dirs, sub) {
				nested = append(nested, filesIn(sub, Extension)...) // a .conf there is a drop-in
			}
		}
	}
	return withoutOriginals(append(top, nested...))
}

// Files returns each network of Paths that can be read, inline delegates too.
func (l Layout) Files(moreDirs ...string) (files []File) {
	for _, path := range l.Paths(moreDirs...) {
		if file, err := Read(path); err == nil {
			files = append(files, file.Networks()...)
		}
	}
	return files
}

// BinDirsFor returns the folders that may hold the plugins of a folder's
// conflists: its runtime's or, for an unknown one, those of all.
func (l Layout) BinDirsFor(confDir string) (dirs []string) {
	for _, runtime := range l.Runtimes {
		if runtime.ConfDir == confDir || runtime.ConfDir == filepath.Dir(confDir) {
			return runtime.BinDirs
		}
		dirs = append(dirs, runtime.BinDirs...)
	}
	return dirs
}
