// Package logging writes the structured log.
package logging

import (
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
)

// ToFile returns a logger that appends JSON lines to path. With no path it
// writes to stderr, where podman's users would see it, and so only warnings,
// unless level asks for debugging.
func ToFile(path string, level slog.Level) *slog.Logger {
	if path == "" && level == slog.LevelInfo {
		level = slog.LevelWarn
	}
	return slog.New(slog.NewJSONHandler(file(path), &slog.HandlerOptions{Level: level}))
}

// file is opened for each line, so that rotation needs no signal and a call
// that changes nothing creates nothing.
type file string

func (f file) Write(line []byte) (int, error) {
	if f == "" || f.append(line) != nil {
		// A broken log must not fail a container, nor hide the line.
		return os.Stderr.Write(line)
	}
	return len(line), nil
}

func (f file) append(line []byte) error {
	// Without O_NONBLOCK, a pipe with no reader would hang us under the lock.
	const flags = os.O_WRONLY | os.O_APPEND | os.O_CREATE | syscall.O_NONBLOCK
	out, err := os.OpenFile(string(f), flags, 0o600)
	if os.IsNotExist(err) && os.MkdirAll(filepath.Dir(string(f)), 0o750) == nil {
		out, err = os.OpenFile(string(f), flags, 0o600)
	}
	if err != nil {
		return err
	}
	defer func() { _ = out.Close() }()
	_, err = out.Write(line)
	return err
}
