package podman

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/pelletier/go-toml/v2"

	"ip-masq/pkg/internal/tools/install"
)

// prefix is the root of podman's settings: "/", or the folder of a build that reads its own.
type prefix string

// prefixOf takes the path of the podman program.
func prefixOf(program string) prefix {
	resolved, _ := filepath.EvalSymlinks(program)
	root := filepath.Dir(filepath.Dir(resolved))
	if !filepath.IsAbs(root) || root == "/usr" || !install.Exists(filepath.Join(root, "etc/containers")) {
		return "/"
	}
	return prefix(root)
}

// dropIn is ours. The last by name wins.
func (p prefix) dropIn() string {
	return filepath.Join(string(p), "etc/containers/containers.conf.d/zz-ip-masq.conf")
}

// files returns the system's settings, in the order in which podman reads them.
func (p prefix) files() []string {
	shipped := filepath.Join(string(p), "share/containers/containers.conf")
	if p == "/" {
		shipped = "/usr/share/containers/containers.conf"
	}
	files := []string{shipped, filepath.Join(string(p), "etc/containers/containers.conf")}
	dir := filepath.Dir(p.dropIn())
	entries, _ := os.ReadDir(dir) // most nodes have none
	for _, entry := range entries {
		if !entry.IsDir() && filepath.Ext(entry.Name()) == ".conf" {
			files = append(files, filepath.Join(dir, entry.Name()))
		}
	}
	return files
}

// searchPath is helper_binaries_dir.
type searchPath struct {
	dirs []string
	// replaced is set once no folder that is built into podman counts any more.
	replaced bool
	// appends is set by the item {append = true}, which holds for later files too.
	appends bool
}

func readSearchPath(files []string) (searchPath, error) {
	s := searchPath{dirs: usualHelperDirs()}
	for _, file := range files {
		var settings struct {
			Engine struct {
				Items *[]any `toml:"helper_binaries_dir"`
			}
		}
		text, err := os.ReadFile(file)
		if err == nil {
			err = toml.Unmarshal(bytes.TrimPrefix(text, []byte("\uFEFF")), &settings)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return s, fmt.Errorf("reading %s: %w", file, err)
		}
		if settings.Engine.Items == nil {
			continue
		}
		var dirs []string
		for _, item := range *settings.Engine.Items {
			switch item := item.(type) {
			case string:
				dirs = append(dirs, item)
			case map[string]any:
				s.appends = item["append"] == true
			}
		}
		if s.appends {
			s.dirs = append(s.dirs, dirs...)
		} else {
			s = searchPath{dirs: dirs, replaced: true}
		}
	}
	return s, nil
}

// leadsTo reports whether podman would take link for netavark, rather than the real one.
func (s searchPath) leadsTo(link, real string) bool {
	if !s.replaced && !slices.ContainsFunc(s.dirs, func(dir string) bool { return filepath.Join(dir, Name) == real }) {
		return false // a build with a folder of its own looks there first
	}
	for _, dir := range s.dirs {
		path := filepath.Join(dir, Name)
		if path == link || install.Exists(path) {
			return path == link
		}
	}
	return false
}

// dropInText puts the link's folder first. The key replaces the whole list, so the rest is written out.
func (s searchPath) dropInText(link string, helpers ...string) ([]byte, error) {
	items := []any{filepath.Dir(link)}
	add := func(dir string) {
		if dir != "." && !slices.Contains(items, any(dir)) {
			items = append(items, dir)
		}
	}
	if !s.replaced {
		// A build's own folders show only in where it has found its helpers.
		for _, helper := range helpers {
			add(filepath.Dir(helper))
		}
		add("$BINDIR/../libexec/podman")
	}
	for _, dir := range s.dirs {
		add(dir)
	}
	if s.appends {
		items = append(items, map[string]bool{"append": false})
	}
	text, err := toml.Marshal(map[string]map[string][]any{"engine": {"helper_binaries_dir": items}})
	return append([]byte("# Written by ip-masq install --podman. Run that again after changing this key elsewhere.\n"), text...), err
}
