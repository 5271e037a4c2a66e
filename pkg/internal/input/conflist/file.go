package conflist

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/config/document"
	"ip-masq/pkg/policy"
)

// Extension ends the name of a list's file.
const Extension = ".conflist"

// LoneExtensions returns how the name of a single plugin's file may end.
func LoneExtensions() []string { return []string{".conf", ".json"} }

// File is a list as it was read from disk, with its drop-ins.
type File struct {
	List
	Info fs.FileInfo
}

// Read returns an error that is fs.ErrNotExist if nothing is at path.
func Read(path string) (File, error) {
	text, info, err := readText(path)
	if err != nil {
		return File{}, err
	}
	list, err := Parse(path, text)
	if err != nil {
		return File{}, err
	}
	list.dropIns, err = list.readDropIns()
	return File{list, info}, err
}

// Networks returns the file's own list, and then its inline delegates.
func (f File) Networks() []File {
	networks := []File{f}
	for _, delegate := range f.Delegates() {
		networks = append(networks, File{delegate, f.Info})
	}
	return networks
}

// Reread returns the same list of the file as it is now.
func (f File) Reread() (File, error) {
	now, err := Read(f.Path)
	if err != nil {
		return File{}, err
	}
	now.List, err = now.delegate(f.Delegate)
	return now, err
}

// MentionsUs reports whether a file that cannot be read as a list may have our entry.
func MentionsUs(path string) bool {
	text, _, _ := readText(path)
	decoded, _ := document.Decode([]byte(text))
	return strings.Contains(string(decoded), `"`+EntryType+`"`)
}

func readText(path string) (string, fs.FileInfo, error) {
	info, err := os.Stat(path)
	switch at := (policy.Origin{File: path}); {
	case err != nil:
		return "", nil, err
	case !info.Mode().IsRegular():
		return "", nil, invalid(at, "not a file", "name one conflist")
	case info.Size() > config.MaxBytes:
		return "", nil, invalid(at, fmt.Sprintf("larger than %d MiB", config.MaxBytes>>20), "name a conflist")
	}
	data, err := os.ReadFile(path)
	return string(data), info, err
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// readDropIns returns the plugins that libcni appends from a folder named after the network.
func (l List) readDropIns() (plugins []Plugin, err error) {
	if l.Lone || strings.EqualFold(member(l.root, "loadOnlyInlinedPlugins").String(), "true") {
		return nil, nil
	}
	for _, path := range filesIn(filepath.Join(filepath.Dir(l.Path), l.Name()), ".conf") {
		text, _, err := readText(path)
		if err != nil {
			return nil, err
		}
		if err := checkSyntax(path, text); err != nil {
			return nil, err
		}
		plugin := Plugin{path, text, gjson.Parse(text)}
		if plugin.Type() == "" {
			return nil, invalid(plugin.Origin(), `the drop-in has no "type"`, "name its program")
		}
		plugins = append(plugins, plugin)
	}
	return plugins, nil
}

// filesIn lists a folder by name. Most of the folders that it is asked about do not exist.
func filesIn(dir string, extensions ...string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains(extensions, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}
