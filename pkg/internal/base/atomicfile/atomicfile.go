// Package atomicfile replaces a file in one step, so that its readers need no lock.
//
// A file must have one writer at a time. Its temporary name is fixed, so that what
// a kill leaves can be found, and never piles up.
package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// TempSuffix ends the name of a file while it is written.
const TempSuffix = ".tmp"

// Write makes the file's folder if that is missing. It does not wait for the
// disk, so a power cut may leave the file short or full of zeros.
func Write(path string, data []byte) error { return writeMakingFolder(path, data, 0) }

// WriteSynced is Write for a file that must be whole after a power cut.
func WriteSynced(path string, data []byte) error { return writeMakingFolder(path, data, unix.O_SYNC) }

// WriteIn is Write for an open folder, which may lie outside the process's root.
func WriteIn(folder *os.File, name string, data []byte) error {
	return write(int(folder.Fd()), name, data, 0)
}

func writeMakingFolder(path string, data []byte, flags int) error {
	err := write(unix.AT_FDCWD, path, data, flags)
	if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return write(unix.AT_FDCWD, path, data, flags)
}

func write(folder int, path string, data []byte, flags int) error {
	temp := path + TempSuffix
	fd, err := unix.Openat(folder, temp, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC|unix.O_CLOEXEC|flags, 0o600)
	if err != nil {
		return &os.PathError{Op: "open", Path: temp, Err: err}
	}
	// That is the old file after an exchange, and on a full disk it gives the space back.
	defer func() { _ = unix.Unlinkat(folder, temp, 0) }()
	file := os.NewFile(uintptr(fd), temp)
	_, err = file.Write(data)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	// ext4 writes a file out when it is renamed over another, but not on an exchange.
	if unix.Renameat2(folder, temp, folder, path, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	if err := unix.Renameat(folder, temp, folder, path); err != nil {
		return &os.PathError{Op: "rename", Path: temp, Err: err}
	}
	return nil
}

// Tidy removes what killed writers have left in a folder. None may be at work there.
func Tidy(folder string) error {
	files, _ := os.ReadDir(folder) // it may be yet to come
	var failures []error
	for _, file := range files {
		if strings.HasSuffix(file.Name(), TempSuffix) {
			failures = append(failures, os.Remove(filepath.Join(folder, file.Name())))
		}
	}
	return errors.Join(failures...)
}
