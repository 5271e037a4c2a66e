package install

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/input/conflist"
)

// keptSuffix marks a lone plugin's file that a list has replaced. Runtimes
// skip it, since they go by the extension.
const keptSuffix = ".before-ip-masq"

func isLoneFile(file conflist.File) bool { return file.Lone && file.Delegate == 0 }

// hasLoadableName reports whether a runtime would load the file under its name.
func hasLoadableName(file conflist.File) bool {
	extension := filepath.Ext(file.Path)
	mayBeLone := file.Lone || file.Delegate != 0
	return extension == conflist.Extension || mayBeLone && slices.Contains(conflist.LoneExtensions(), extension)
}

// current rereads a delegate, whose file this run may have edited for another one.
func current(file conflist.File) (conflist.File, error) {
	if file.Delegate == 0 {
		return file, nil
	}
	return file.Reread()
}

// listPath is where the file stands once it is a list.
func listPath(path string) string {
	return strings.TrimSuffix(path, filepath.Ext(path)) + conflist.Extension
}

// writeAs gives path the text, and f's mode and owner. It refuses if someone
// else has written f since it was read.
func writeAs(f conflist.File, path, text string) error {
	pending, err := newPendingFile(resolved(path), f.Info.Mode().Perm())
	if err != nil {
		return err
	}
	defer pending.Cleanup() //nolint:errcheck // a stray dot file harms nothing
	if _, err := io.WriteString(pending, text); err != nil {
		return err
	}
	if owner, ok := f.Info.Sys().(*syscall.Stat_t); ok {
		// Without CAP_CHOWN the file becomes root's, which any runtime can read.
		_ = pending.Chown(int(owner.Uid), int(owner.Gid))
	}
	if now, err := os.ReadFile(f.Path); err != nil || string(now) != f.Text {
		return errors.Join(fmt.Errorf("%s has just been changed by someone else; try again", f.Path), err)
	}
	return pending.CloseAtomicallyReplace()
}

// newPendingFile starts a file that will replace path. It is made beside path,
// because containerd rereads its folder after a rename within it, but not
// after a rename into it.
func newPendingFile(path string, mode fs.FileMode) (*renameio.PendingFile, error) {
	return renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
}

// Exists is true of a link that leads nowhere too.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// resolved follows links, if there is a file at their end.
func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// RemovePending deletes what killed processes left in dir of files that were
// to replace those whose names start with prefix.
func RemovePending(dir, prefix string) error {
	// renameio puts a dot before the name, and a long random number after it.
	const digits = 10
	entries, _ := os.ReadDir(dir) // the folder may be yet to come
	var failures []error
	for _, entry := range entries {
		rest, ok := strings.CutPrefix(entry.Name(), "."+prefix)
		if ok && len(rest)-len(strings.TrimRight(rest, "0123456789")) >= digits {
			failures = append(failures, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(failures...)
}
