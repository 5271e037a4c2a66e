package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/tools/install"
)

// copyPrefix tells the agent's files in the node's policy folder from the administrator's.
const copyPrefix = "configmap-"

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
		if ours && !hasFile(files, key) {
			changed, err = true, errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return changed, err
}

// readCopies returns the agent's files in dir, by their keys.
func readCopies(dir string) (files []config.File, err error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if key, ours := strings.CutPrefix(entry.Name(), copyPrefix); ours {
			data, readErr := os.ReadFile(filepath.Join(dir, entry.Name()))
			files, err = append(files, config.File{Name: key, Data: data}), errors.Join(err, readErr)
		}
	}
	return files, err
}
