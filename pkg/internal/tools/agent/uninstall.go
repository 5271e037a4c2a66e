package agent

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"ip-masq/pkg/internal/input/config"
)

// uninstallIfChanged puts the node back as it was. It goes on doing so, because
// the binary has to stay until the last container that started with it has stopped.
func (a *Agent) uninstallIfChanged() error {
	layout := a.installer.Layout
	state := stateOf(append(layout.Paths(), layout.Results)) + stateOf(a.installer.Conflists)
	if state == a.settled {
		return nil
	}
	if err := a.installer.Undo(); err != nil {
		return err
	}
	if err := removeCopies(config.DefaultConfigPath); err != nil {
		return err
	}
	a.settled = state
	return nil
}

// removeCopies leaves the administrator's files, and their folder.
func removeCopies(dir string) error {
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if _, err := mirror(nil, dir); err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(dir, legacyName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	err := os.Remove(filepath.Clean(dir))
	if errors.Is(err, syscall.ENOTEMPTY) || errors.Is(err, syscall.EBUSY) {
		return nil
	}
	return err
}
