// Package logging owns the log: where each line goes, and how it is written.
package logging

import (
	"log/slog"
	"os"
	"path/filepath"
	"syscall"

	"ip-masq/pkg/internal/base/names"
)

// Destination is the settings logFile and logLevel.
type Destination struct {
	File  string
	Level slog.Level
}

// logger appends JSON lines to the file. With none it writes to stderr, where
// podman's users would see it, and so only warnings, unless asked to debug.
func (d Destination) logger() *slog.Logger {
	if d == (Destination{}) {
		d.Level = slog.LevelWarn
	}
	return slog.New(slog.NewJSONHandler(file(d.File), &slog.HandlerOptions{Level: d.Level}))
}

// Logs chooses the log for each line of one process.
type Logs struct {
	// Own takes the lines for which no settings are known.
	Own *slog.Logger
	// isCommand is set where stderr is the operator's, and no setting's.
	isCommand bool
}

// ForPlugin returns the logs of a runtime's call, whose conflist entry says d.
func ForPlugin(d Destination) Logs { return Logs{Own: d.logger()} }

// ForCommand returns the logs of a command, which shows in own what no file takes.
func ForCommand(own *slog.Logger) Logs { return Logs{Own: own, isCommand: true} }

// To returns the log that some settings ask for.
func (l Logs) To(d Destination) *slog.Logger {
	if d == (Destination{}) || d.File == "" && l.isCommand {
		return l.Own
	}
	return d.logger()
}

// Under returns the logs once a call's whole settings are known, policy files included.
func (l Logs) Under(d Destination) Logs {
	l.Own = l.To(d)
	return l
}

// About returns the log for what happens to an attachment.
func (l Logs) About(a names.Attachment, d Destination) *slog.Logger {
	return l.To(d).With("network", a.Network, "containerID", a.ContainerID, "ifName", a.IfName)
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
