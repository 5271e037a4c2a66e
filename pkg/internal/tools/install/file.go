package install

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/input/config"
)

// keptSuffix marks a lone plugin's file that a list has replaced. Runtimes
// skip it, since they go by the extension.
const keptSuffix = ".before-ip-masq"

// conflistFile is a conflist as it was read from disk.
type conflistFile struct {
	conflist
	path string
	info fs.FileInfo
}

func readConflist(path string) (conflistFile, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return conflistFile{}, err
	case !info.Mode().IsRegular():
		return conflistFile{}, fmt.Errorf("%s: not a file; name one conflist", path)
	case info.Size() > config.MaxBytes:
		return conflistFile{}, fmt.Errorf("%s: larger than %d MiB, so hardly a conflist", path, config.MaxBytes>>20)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return conflistFile{}, err
	}
	parsed, err := parseConflist(string(text))
	if err != nil {
		return conflistFile{}, fmt.Errorf("%s: %w", path, err)
	}
	return conflistFile{parsed, path, info}, nil
}

// loneExtensions returns how the name of a single plugin's file may end.
func loneExtensions() []string { return []string{".conf", ".json"} }

// listPath is where the file stands once it is a list.
func listPath(path string) string {
	return strings.TrimSuffix(path, filepath.Ext(path)) + ".conflist"
}

// writeAs gives path the text, and f's mode and owner. It refuses if someone
// else has written f since it was read.
func (f conflistFile) writeAs(path, text string) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	pending, err := newPendingFile(path, f.info.Mode().Perm())
	if err != nil {
		return err
	}
	defer pending.Cleanup() //nolint:errcheck // a stray dot file harms nothing
	if _, err := io.WriteString(pending, text); err != nil {
		return err
	}
	if owner, ok := f.info.Sys().(*syscall.Stat_t); ok {
		// Without CAP_CHOWN the file becomes root's, which any runtime can read.
		_ = pending.Chown(int(owner.Uid), int(owner.Gid))
	}
	if now, err := os.ReadFile(f.path); err != nil || string(now) != f.text {
		return errors.Join(fmt.Errorf("%s has just been changed by someone else; try again", f.path), err)
	}
	return pending.CloseAtomicallyReplace()
}

// newPendingFile starts a file that will replace path. It is made beside path,
// because containerd rereads its folder after a rename within it, but not
// after a rename into it.
func newPendingFile(path string, mode fs.FileMode) (*renameio.PendingFile, error) {
	return renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
