package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/tools/install"
)

// copyPrefix tells the agent's files in the node's policy folder from the administrator's.
const copyPrefix = "configmap-"

// firstPolicy returns the files of the first folder that has any, and that folder's name.
func firstPolicy(folders []*os.Root) (files []config.File, from string, err error) {
	for _, folder := range folders {
		if files, err := readFolder(folder); err != nil || len(files) > 0 {
			return files, folder.Name(), err
		}
	}
	return nil, "", nil
}

var errUpdating = errors.New("kubelet is updating the ConfigMap")

// readFolder reads one version of a mounted ConfigMap, or a plain folder.
func readFolder(folder *os.Root) ([]config.File, error) {
	version := func() string {
		if dir, err := folder.Readlink("..data"); err == nil {
			return dir
		}
		return "."
	}
	dir := version()
	files, err := readFiles(folder, dir)
	if version() != dir {
		return nil, errUpdating
	}
	return files, err
}

func readFiles(folder *os.Root, dir string) ([]config.File, error) {
	entries, err := fs.ReadDir(folder.FS(), dir)
	if err != nil {
		return nil, err
	}
	var files []config.File
	for _, entry := range entries {
		if entry.IsDir() || config.IsSkipped(entry.Name()) {
			continue
		}
		data, err := folder.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return nil, err
		}
		files = append(files, config.File{Name: entry.Name(), Data: data})
	}
	return files, nil
}

// mirror makes the agent's files in dir equal to files, and reports whether
// that took a change. Old files go last, so that the node is never without a policy.
func mirror(files []config.File, dir string) (changed bool, err error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return false, err
	}
	if err := install.RemovePending(dir, copyPrefix); err != nil {
		return false, err
	}
	for _, file := range files {
		path := filepath.Join(dir, copyPrefix+file.Name)
		if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, file.Data) {
			continue
		}
		if err := renameio.WriteFile(path, file.Data, 0o644, renameio.WithTempDir(dir)); err != nil {
			return changed, err
		}
		changed = true
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		key, ours := strings.CutPrefix(entry.Name(), copyPrefix)
		if ours && !slices.ContainsFunc(files, func(file config.File) bool { return file.Name == key }) {
			changed, err = true, errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return changed, err
}
