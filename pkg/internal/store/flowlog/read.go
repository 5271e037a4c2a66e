package flowlog

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Reader holds a log's parts open, so that a rotation takes none from it.
type Reader struct {
	// parts has the oldest first.
	parts []part
}

type part struct {
	file *os.File
	info fs.FileInfo
}

// Open finds no parts, and no error, where nothing has been written.
func Open(path string) (*Reader, error) {
	r := &Reader{}
	// In this order a rotation can show a part twice, but cannot hide one.
	for _, name := range partNames(path) {
		if err := r.add(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			r.Close()
			return nil, err
		}
	}
	slices.Reverse(r.parts)
	return r, nil
}

func (r *Reader) add(name string) error {
	// Reading a pipe would take lines from its own reader.
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", name)
	}
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	info, err := file.Stat()
	if err != nil || slices.ContainsFunc(r.parts, func(p part) bool { return os.SameFile(p.info, info) }) {
		return errors.Join(err, file.Close())
	}
	r.parts = append(r.parts, part{file, info})
	return nil
}

// Close closes the parts.
func (r *Reader) Close() {
	for _, p := range r.parts {
		_ = p.file.Close()
	}
}

// HasWriter reports whether a process has the log open to write it.
func (r *Reader) HasWriter() bool {
	return slices.ContainsFunc(r.parts, func(p part) bool {
		lock := unix.Flock_t{Type: unix.F_RDLCK}
		return unix.FcntlFlock(p.file.Fd(), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
	})
}

// Lines passes on the lines, oldest first, of the parts that were written to
// since a time, until visit returns false. A line is valid only during the call.
// One that is overlong comes in pieces, and one still being written not at all.
func (r *Reader) Lines(since time.Time, visit func(line []byte) bool) error {
	for _, p := range r.parts {
		if p.info.ModTime().Before(since) {
			continue
		}
		lines := bufio.NewReaderSize(io.NewSectionReader(p.file, 0, p.info.Size()), MaxAppend)
		for {
			line, err := lines.ReadSlice('\n')
			if errors.Is(err, io.EOF) {
				break
			}
			if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
				return err
			}
			if !visit(line) {
				return nil
			}
		}
	}
	return nil
}

// LastLine returns the newest whole line. found is false if the log is empty.
func (r *Reader) LastLine() (line []byte, found bool) {
	for _, p := range slices.Backward(r.parts) {
		tail := make([]byte, min(p.info.Size(), MaxAppend))
		if _, err := p.file.ReadAt(tail, p.info.Size()-int64(len(tail))); err != nil || len(tail) == 0 {
			continue
		}
		whole := tail[:max(bytes.LastIndexByte(tail, '\n'), 0)]
		return whole[bytes.LastIndexByte(whole, '\n')+1:], true
	}
	return nil, false
}
