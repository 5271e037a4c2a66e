package conflist

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// DefaultNetwork returns where a meta-plugin such as Multus has the network
// that it gives to every container: a file that it names, or a delegate and
// then the files that it was copied from. It is empty for another plugin, and
// where that network is an object in the cluster.
func (f File) DefaultNetwork() []File {
	if f.Delegate != 0 {
		return nil
	}
	dir, main := filepath.Dir(f.Path), f.Main()
	switch named := main.setting("clusterNetwork").Str; {
	case strings.Contains(named, "/"):
		return atPodPath(named)
	case named != "":
		return networksIn(cmp.Or(main.setting("confDir").Str, "/etc/cni/multus/net.d"), named)
	}
	networks := f.Networks()
	if len(networks) == 1 || networks[1].Delegate != 1 {
		return nil
	}
	return append(networks[1:2], networksIn(dir, networks[1].Name())...)
}

// atPodPath reads a file, or the first in a folder, by its path in Multus's pod.
func atPodPath(path string) []File {
	for _, mount := range []string{"", "/hostroot", "/host"} {
		onNode := strings.TrimPrefix(path, mount)
		if inFolder := networksIn(onNode, ""); len(inFolder) > 0 {
			return inFolder[:1]
		}
		if file, err := Read(onNode); err == nil && !file.isMeta() {
			return []File{file}
		}
	}
	return nil
}

// networksIn returns a folder's networks of one name, or of any, but for meta-plugins.
func networksIn(dir, name string) (files []File) {
	for _, path := range filesIn(dir, append(LoneExtensions(), Extension)...) {
		file, err := Read(path)
		if err == nil && !file.isMeta() && (name == "" || file.Name() == name) {
			files = append(files, file)
		}
	}
	return files
}

func (l List) isMeta() bool {
	return l.Main().setting("delegates").Exists() || l.Main().setting("clusterNetwork").Exists()
}

// DelegatesCache returns the folder in which Multus has libcni note its delegates' ADDs, or "".
func (l List) DelegatesCache() string {
	if !l.isMeta() {
		return ""
	}
	return filepath.Join(cmp.Or(l.Main().setting("cniDir").Str, "/var/lib/cni/multus"), "results")
}

// Is reports whether both are one list of one file, by whatever path.
func (f File) Is(other File) bool {
	return f.Delegate == other.Delegate && (f.Path == other.Path || os.SameFile(f.Info, other.Info))
}

// WrapperOf returns the meta-plugin whose default network is f, if one comes
// before f among the layout's files.
func (l Layout) WrapperOf(f File) (File, bool) {
	for _, other := range l.Files(filepath.Dir(f.Path)) {
		comesLater := filepath.Dir(other.Path) == filepath.Dir(f.Path) && other.Path > f.Path
		if !comesLater && slices.ContainsFunc(other.DefaultNetwork(), f.Is) {
			return other, true
		}
	}
	return File{}, false
}
