package podman

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/tools/install"
)

// The copy belongs to no package, so that podman works on when ours is removed.
const (
	home     = install.NetavarkDir
	copyPath = home + "/" + programName
	realLink = home + "/" + realName
	notePath = home + "/installed.json"
)

// Engine is podman, to install and doctor.
type Engine struct{}

// Name implements install.Engine.
func (Engine) Name() names.Engine { return names.Podman }

// Found implements install.Engine.
func (Engine) Found() bool {
	_, err := exec.LookPath("podman")
	return err == nil
}

// installation is what Hook notes before it changes anything else.
type installation struct {
	Link   string `json:"link"`
	Prefix prefix `json:"prefix"`
	// Made lists the folders that were not there before, parents first.
	Made []string `json:"made"`
}

// readInstallation guesses where the note is lost.
func readInstallation() (i installation, noted bool) {
	if data, err := os.ReadFile(notePath); err == nil && json.Unmarshal(data, &i) == nil {
		return i, true
	}
	program, _ := exec.LookPath("podman")
	i = installation{Link: filepath.Join(usualHelperDirs()[0], Name), Prefix: prefixOf(program)}
	if install.Exists(i.Link) && !isOurs(i.Link) {
		// A netavark that was built from source is there.
		i.Link = filepath.Join(home, Name)
	}
	return i, false
}

func isOurs(link string) bool {
	target, _ := os.Readlink(link)
	return target == copyPath || target == realLink
}

// Hook implements install.Engine.
func (e Engine) Hook(in install.Installer) error {
	before, err := askInfo()
	if err != nil {
		return err
	}
	i, _ := readInstallation()
	if install.Exists(i.Link) && !isOurs(i.Link) {
		return fmt.Errorf("%s has been replaced by another netavark; run ip-masq uninstall --podman, and install again", i.Link)
	}
	real := before.Host.NetworkBackendInfo.Path
	if real == i.Link || !isReal(real) {
		real, err = realBeside(home)
	}
	if err != nil {
		return err
	}
	dropIn, err := i.dropInText(real, before.Host.NetworkBackendInfo.DNS.Path)
	if err != nil {
		return err
	}
	err = i.place(in, real, dropIn)
	if err == nil && !in.DryRun {
		err = i.confirm()
	}
	wasHooked := before.Host.NetworkBackendInfo.Path == i.Link
	switch {
	case wasHooked:
	case err != nil:
		err = errors.Join(err, e.Unhook(in))
	default:
		warnOfServices(in)
	}
	return err
}

// dropInText is nil if podman finds the link without one.
func (i installation) dropInText(real, aardvark string) ([]byte, error) {
	others := slices.DeleteFunc(i.Prefix.files(), func(file string) bool { return file == i.Prefix.dropIn() })
	search, err := readSearchPath(others)
	if err != nil || search.leadsTo(i.Link, real) {
		return nil, err
	}
	return search.dropInText(i.Link, real, aardvark)
}

// place makes each thing before the one that leads to it.
func (i installation) place(in install.Installer, real string, dropIn []byte) error {
	dirs := []string{home, filepath.Dir(i.Link)}
	if dropIn != nil {
		dirs = append(dirs, filepath.Dir(i.Prefix.dropIn()))
	}
	if !in.DryRun {
		if err := i.makeDirs(dirs); err != nil {
			return err
		}
	}
	if err := in.PlaceBinary(home); err != nil {
		return err
	}
	if err := placeLink(in, realLink, real); err != nil {
		return err
	}
	if err := placeLink(in, i.Link, copyPath); err != nil {
		return err
	}
	path := i.Prefix.dropIn()
	if dropIn == nil {
		return remove(in, path)
	}
	if old, _ := os.ReadFile(path); bytes.Equal(old, dropIn) {
		return nil
	}
	return in.Change("Writing "+path+", which puts that link first in helper_binaries_dir", func() error { return write(path, dropIn) })
}

// makeDirs also writes the note. Rootless podman must be able to read all, whatever the umask.
func (i installation) makeDirs(dirs []string) error {
	for _, dir := range dirs {
		var missing []string
		for ; !install.Exists(dir); dir = filepath.Dir(dir) {
			missing = append(missing, dir)
		}
		for _, dir := range slices.Backward(missing) {
			if err := errors.Join(os.Mkdir(dir, 0o755), os.Chmod(dir, 0o755)); err != nil {
				return err
			}
			i.Made = append(i.Made, dir)
		}
	}
	data, err := json.Marshal(i)
	if err != nil {
		return err
	}
	return write(notePath, data)
}

func (i installation) confirm() error {
	after, err := askInfo()
	if path := after.Host.NetworkBackendInfo.Path; err == nil && path != i.Link {
		return fmt.Errorf("podman still runs %s; put %s first in helper_binaries_dir, in the containers.conf that it reads last", path, filepath.Dir(i.Link))
	}
	return err
}

// Unhook implements install.Engine. It needs no podman.
func (Engine) Unhook(in install.Installer) error {
	i, _ := readInstallation()
	if err := remove(in, i.Prefix.dropIn()); err != nil {
		return err
	}
	if isOurs(i.Link) {
		kept, err := i.removeLink(in)
		if err != nil {
			return err
		}
		if kept {
			return remove(in, copyPath)
		}
	}
	for _, path := range []string{copyPath, realLink} {
		if err := remove(in, path); err != nil {
			return err
		}
	}
	if in.DryRun {
		return nil
	}
	if err := os.Remove(notePath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, dir := range slices.Backward(append(i.Made, home)) {
		_ = os.Remove(dir) // it stays if others have put something there
	}
	return os.RemoveAll(passedDir)
}

// removeLink keeps it, but leading to the real netavark, for a podman that is running and has looked it up already.
func (i installation) removeLink(in install.Installer) (kept bool, err error) {
	real, lost := realBeside(home)
	if lost == nil && !in.DryRun {
		if err := errors.Join(renameio.Symlink(real, realLink), renameio.Symlink(realLink, i.Link)); err != nil {
			return false, err
		}
	}
	if callers := lastingCallers(); lost == nil && len(callers) > 0 {
		in.Report.Note(fmt.Sprintf("Keeping %s as a link to the real netavark: podman's process %d may still call it. Run uninstall --podman again once that has ended.", i.Link, callers[0].pid))
		return true, nil
	}
	return false, remove(in, i.Link)
}

func placeLink(in install.Installer, link, target string) error {
	if old, _ := os.Readlink(link); old == target {
		return nil
	}
	return in.Change("Linking "+link+" to "+target, func() error { return renameio.Symlink(target, link) })
}

func write(path string, data []byte) error {
	return renameio.WriteFile(path, data, 0o644, renameio.WithTempDir(filepath.Dir(path)), renameio.IgnoreUmask())
}

func remove(in install.Installer, path string) error {
	if !install.Exists(path) {
		return nil
	}
	return in.Change("Removing "+path, func() error { return os.Remove(path) })
}
