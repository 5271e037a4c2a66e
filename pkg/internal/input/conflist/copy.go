package conflist

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/base/names"
)

// A copy is a network's list with our entry, under a name that sorts directly
// before the original's. A runtime that takes the first file by name then calls
// us however often the original's owner writes it again.
const (
	copySuffix = "-ip-masq" + Extension
	// copyKey is a top-level key, which runtimes ignore and pass to no plugin.
	copyKey = "ip-masq.copy"
)

// provenance says what a copy was made from.
type provenance struct {
	Digest string `json:"digest"`
	// Plugins holds the original's types. Any other plugin was added to the copy.
	Plugins []string `json:"plugins"`
}

// CopyPath is where the copy of a file would be.
func CopyPath(original string) string {
	return strings.TrimSuffix(original, filepath.Ext(original)) + copySuffix
}

// IsCopy is false for a file that only has such a name, and for another program's copy of ours.
func (l List) IsCopy() bool {
	return l.Delegate == 0 && strings.HasSuffix(l.Path, copySuffix) && member(l.root, copyKey).IsObject()
}

// CopyOf returns the copy that stands before a file, which may itself be gone.
func CopyOf(original string) (File, bool) {
	file, err := Read(CopyPath(original))
	if err != nil || !file.IsCopy() {
		return File{}, false
	}
	path := file.OriginalPath()
	return file, path == "" || path == filepath.Clean(original)
}

// OriginalPath returns the file that the runtime would take without this copy, or "" if it is gone.
func (l List) OriginalPath() string {
	stem := strings.TrimSuffix(filepath.Clean(l.Path), copySuffix)
	for _, extension := range []string{".conf", Extension, ".json"} {
		if isFile(stem + extension) {
			return stem + extension
		}
	}
	return ""
}

// Original reads what a copy was made from.
func (l List) Original() (File, bool) {
	if !l.IsCopy() {
		return File{}, false
	}
	original, err := Read(l.OriginalPath())
	return original, err == nil
}

// IsCurrent reports whether a copy was made from just this text of its original.
func (l List) IsCurrent() bool {
	text, _, err := readText(l.OriginalPath())
	return err == nil && l.provenance().Digest == digestOf(text)
}

func digestOf(text string) string {
	const digits = 20
	return names.Hash([]byte(text), digits)
}

func (l List) provenance() (p provenance) {
	_ = json.Unmarshal([]byte(member(l.root, copyKey).Raw), &p) // a damaged one matches no original
	return p
}

// Added returns the plugins of a copy that were not its original's, and our entry in any case.
func (l List) Added() []Plugin {
	copied := l.provenance().Plugins
	return slices.DeleteFunc(slices.Clone(l.inline), func(p Plugin) bool { return !p.isOurs() && slices.Contains(copied, p.Type()) })
}

// Copy returns the list's copy, with those of the added plugins that the list lacks.
func (l List) Copy(added ...Plugin) (List, error) {
	source := provenance{Digest: digestOf(l.Text)}
	for _, plugin := range l.inline {
		source.Plugins = append(source.Plugins, plugin.Type())
	}
	value, err := json.Marshal(source)
	if err != nil {
		return List{}, err
	}
	list, err := l.With(added...)
	if err != nil {
		return List{}, err
	}
	var lastKey, lastValue gjson.Result
	for key, value := range list.root.ForEach {
		lastKey, lastValue = key, value
	}
	list.Path = CopyPath(l.Path)
	return list.splice(end(lastValue), end(lastValue), ","+list.spaceBefore(lastKey)+`"`+copyKey+`": `+string(value))
}

// MayBeCopied is false for a file that follows another, and for one that needs no copy or would lose it.
func (f File) MayBeCopied() bool {
	hasDropInEntry := slices.ContainsFunc(f.dropIns, Plugin.isOurs)
	return f.Delegate == 0 && !f.IsCopy() && !f.isMeta() && !hasDropInEntry && len(f.IstioSources()) == 0 && !f.isBesideExclusiveCilium()
}

// IstioSources returns the files from which Istio makes f, if f is its own conflist.
func (f File) IstioSources() []File {
	if !f.has("istio-cni") || f.Delegate != 0 || f.IsCopy() {
		return nil
	}
	return slices.DeleteFunc(networksIn(filepath.Dir(f.Path), f.Name()), func(other File) bool { return other.Path <= f.Path })
}

// CiliumBackup ends the name of each file that Cilium's cni-exclusive has put aside.
const CiliumBackup = ".cilium_bak"

// isBesideExclusiveCilium goes by what Cilium has done. Where it has had
// nothing to rename yet, our first copy shows it.
func (f File) isBesideExclusiveCilium() bool {
	// Any Cilium renames the file of its own older releases.
	isOthers := func(path string) bool { return filepath.Base(path) != "05-cilium.conf"+CiliumBackup }
	return f.has("cilium-cni") && slices.ContainsFunc(filesIn(filepath.Dir(f.Path), CiliumBackup), isOthers)
}

// Copies returns those in moreDirs and in the runtimes' folders.
func (l Layout) Copies(moreDirs ...string) []File { return copiesAmong(l.Paths(moreDirs...)) }

func copiesAmong(paths []string) (copies []File) {
	for _, path := range paths {
		if !strings.HasSuffix(path, copySuffix) {
			continue
		}
		if file, err := Read(path); err == nil && file.IsCopy() {
			copies = append(copies, file)
		}
	}
	return copies
}

// withoutOriginals leaves one path for each network that has a copy: the one that runtimes use.
func withoutOriginals(paths []string) []string {
	for _, file := range copiesAmong(paths) {
		original := file.OriginalPath()
		paths = slices.DeleteFunc(paths, func(path string) bool { return path == original })
	}
	return paths
}
