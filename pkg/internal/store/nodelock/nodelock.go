// Package nodelock is the one lock under which a node's rules and records change.
//
// It blocks in flock, where gofrs/flock would poll: in a burst of starts each
// waiter then wakes the moment that the lock is free.
package nodelock

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A queue that moves is waited out for longer than one holder that hangs.
	holderWait = 20 * time.Second
	totalWait  = 90 * time.Second
	noteLen    = 256
)

// ErrBusy means that the wait ran out.
var ErrBusy = errors.New("the node lock is busy")

// SharedPath is locked after a dataDir's own file. Networks may have different
// dataDirs, but their rules are in the same tables.
const SharedPath = "/run/ip-masq.lock"

// Lock is held until Release, and for as long as a child has Files open.
type Lock struct {
	File, shared *os.File
}

// Files returns what a child must inherit.
func (l *Lock) Files() []*os.File {
	return slices.DeleteFunc([]*os.File{l.File, l.shared}, func(f *os.File) bool { return f == nil })
}

// Widen also locks the file that all dataDirs share, and releases all if it
// fails. Who cannot open that file, as under rootless podman, has a network
// namespace of their own.
func (l *Lock) Widen(path string, exclusive bool) error {
	flags, how := os.O_RDONLY, unix.LOCK_SH
	if exclusive {
		flags, how = os.O_RDWR|os.O_CREATE, unix.LOCK_EX
	}
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil
	}
	shared, err := acquire(file, how)
	if err != nil {
		l.Release()
		return err
	}
	l.shared = shared.File
	return nil
}

// Take locks dataDir, creating it, and leaves purpose for those who wait.
func Take(dataDir, purpose string) (*Lock, error) {
	path := filepath.Join(dataDir, "lock")
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if errors.Is(err, os.ErrNotExist) {
		if err = os.MkdirAll(dataDir, 0o700); err == nil {
			file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		}
	}
	if errors.Is(err, unix.EROFS) {
		// DEL can still take rules away.
		if readOnly, openErr := os.Open(path); openErr == nil {
			file, err = readOnly, nil
		}
	}
	if err != nil {
		return nil, fmt.Errorf("opening the node lock: %w", err)
	}
	lock, err := acquire(file, unix.LOCK_EX)
	if err == nil {
		lock.Note(purpose)
	}
	return lock, err
}

// Note tells those who wait what the holder is doing. A note that differs from
// the last restarts their wait for one holder, so a long job renews it.
func (l *Lock) Note(purpose string) {
	// Best effort: a read-only disk must not stop the holder.
	for _, file := range l.Files() {
		_, _ = file.WriteAt(fmt.Appendf(nil, "%-*.*s", noteLen, noteLen, strconv.Itoa(os.Getpid())+" "+purpose), 0)
	}
}

// Share keeps changes away while the caller reads. It writes nothing, so on a
// node that has no lock yet it returns a Lock that holds none.
func Share(dataDir string) (*Lock, error) {
	file, err := os.Open(filepath.Join(dataDir, "lock"))
	if errors.Is(err, os.ErrNotExist) {
		return &Lock{}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("opening the node lock: %w", err)
	}
	return acquire(file, unix.LOCK_SH)
}

// Release closes the file rather than unlocking it, which would also take the
// lock from a child that is still running.
func (l *Lock) Release() {
	for _, file := range slices.Backward(l.Files()) {
		_ = file.Close()
	}
}

func acquire(file *os.File, how int) (*Lock, error) {
	err := unix.Flock(int(file.Fd()), how|unix.LOCK_NB)
	if err == nil {
		return &Lock{File: file}, nil
	}

	granted, givenUp := make(chan error), make(chan struct{})
	go await(file, how, granted, givenUp)
	start, holder := time.Now(), readNote(file)
	for since := start; time.Since(since) < holderWait && time.Since(start) < totalWait; {
		select {
		case err := <-granted:
			if err != nil {
				_ = file.Close()
				return nil, fmt.Errorf("locking %s: %w", file.Name(), err)
			}
			return &Lock{File: file}, nil
		case <-time.After(time.Second):
			if now := readNote(file); now != holder {
				holder, since = now, time.Now()
			}
		}
	}
	err = fmt.Errorf("%w: %s is held by %s after %s; try again, or end that process if it hangs",
		ErrBusy, file.Name(), describeHolder(file, holder), time.Since(start).Round(time.Second))
	close(givenUp)
	return nil, err
}

// blocked is set while a thread waits in flock, from which it cannot be called
// back. Further waits poll, or a watcher would lose a thread to each time-out.
var blocked atomic.Bool

func await(file *os.File, how int, granted chan<- error, givenUp <-chan struct{}) {
	const pause = 10 * time.Millisecond
	if blocked.CompareAndSwap(false, true) {
		defer blocked.Store(false)
	} else {
		how |= unix.LOCK_NB
	}
	for {
		var done chan<- error
		var again <-chan time.Time
		err := unix.Flock(int(file.Fd()), how)
		if errors.Is(err, unix.EINTR) || errors.Is(err, unix.EWOULDBLOCK) {
			again = time.After(pause)
		} else {
			done = granted
		}
		select {
		case done <- err:
			return
		case <-givenUp:
			_ = file.Close()
			return
		case <-again:
		}
	}
}

func readNote(file *os.File) string {
	note := make([]byte, noteLen)
	n, _ := file.ReadAt(note, 0)
	return strings.TrimSpace(string(note[:n]))
}
