// Package flowlog keeps lines in files that stay within a size: PATH, then the
// older PATH.1 to PATH.7. What the lines say is not its concern.
package flowlog

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	parts = 8
	// MaxAppend is what one part holds of the smallest log, which has 1 MiB.
	MaxAppend = 1 << 20 / parts
)

// File is the writing end of a log. It is not for concurrent use.
type File struct {
	Path string

	out *os.File
	// torn is set while the file ends in the middle of a line.
	torn bool
	// trimmedTo is the limit that the older parts are known to fit.
	trimmedTo int64
}

// partNames returns the newest first. Behind a link, it is the target that rotates.
func partNames(path string) []string {
	target, _ := filepath.EvalSymlinks(path)
	if target == "" {
		// In the middle of a rotation the link leads nowhere.
		if target, _ = os.Readlink(path); target != "" && !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
	}
	names := []string{cmp.Or(target, path)}
	for age := 1; age < parts; age++ {
		names = append(names, names[0]+"."+strconv.Itoa(age))
	}
	return names
}

// Append writes whole lines, of at most MaxAppend bytes in all, and keeps the
// log within limit bytes. After an error a regular file has none of them. A
// pipe is not rotated, and blocks for as long as its reader does.
func (f *File) Append(lines []byte, limit int64) error {
	info, err := f.current()
	if err == nil && info.Mode().IsRegular() {
		info, err = f.makeRoom(info, int64(len(lines)+len("\n")), limit)
	}
	if err != nil || len(lines) == 0 {
		return err
	}
	if f.torn {
		lines = append([]byte{'\n'}, lines...)
	}
	written, err := f.out.Write(lines)
	if written > 0 && (err == nil || f.out.Truncate(info.Size()) != nil) {
		f.torn = lines[written-1] != '\n'
	}
	return err
}

// Close lets another process have the log.
func (f *File) Close() {
	if f.out != nil {
		_ = f.out.Close() // each write has had its error
		f.out = nil
	}
}

// current opens the file anew if someone has moved or removed it.
func (f *File) current() (fs.FileInfo, error) {
	if f.out != nil {
		held, err := f.out.Stat()
		if named, _ := os.Stat(f.Path); err == nil && os.SameFile(held, named) {
			return held, nil
		}
		f.Close()
	}
	if err := os.MkdirAll(filepath.Dir(f.Path), 0o700); err != nil {
		return nil, err
	}
	// Without O_NONBLOCK, opening a pipe would wait for a reader.
	out, err := os.OpenFile(f.Path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|unix.O_NONBLOCK, 0o600)
	if err != nil {
		return nil, err
	}
	f.out, f.torn = out, false
	info, err := out.Stat()
	if err == nil && info.Mode().IsRegular() {
		f.torn = endsMidLine(f.Path, info.Size())
		err = claim(out)
	}
	if err != nil {
		f.Close()
	}
	return info, err
}

// claim takes a kind of lock that a reader can ask about without taking it.
func claim(out *os.File) error {
	err := unix.FcntlFlock(out.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if errors.Is(err, unix.EAGAIN) {
		return fmt.Errorf("another process is writing %s", out.Name())
	}
	return err
}

func endsMidLine(path string, size int64) bool {
	in, err := os.Open(path)
	if err != nil {
		return size > 0
	}
	defer func() { _ = in.Close() }()
	last := []byte{'\n'}
	_, _ = in.ReadAt(last, size-1) // an empty file leaves it as it is
	return last[0] != '\n'
}

func (f *File) makeRoom(info fs.FileInfo, needed, limit int64) (fs.FileInfo, error) {
	full := info.Size() > 0 && info.Size()+needed > limit/parts
	if !full && f.trimmedTo == limit {
		return info, nil
	}
	names := partNames(f.Path)
	if full {
		for age := parts - 1; age > 0; age-- {
			if err := os.Rename(names[age-1], names[age]); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return nil, err
			}
		}
	}
	if err := trim(names[1:], limit-limit/parts); err != nil {
		return nil, err
	}
	f.trimmedTo = limit
	return f.current()
}

// trim removes the oldest parts that do not fit, as after the limit was lowered.
func trim(names []string, room int64) error {
	for _, name := range names {
		info, err := os.Stat(name)
		if err != nil {
			continue
		}
		if room -= info.Size(); room < 0 {
			if err := os.Remove(name); err != nil {
				return err
			}
		}
	}
	return nil
}
