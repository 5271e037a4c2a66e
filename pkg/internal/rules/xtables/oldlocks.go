package xtables

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// oldLocks are the locks that restore did not take before 1.6.2: the file of
// 1.6 and the abstract socket of 1.4.21. Distributions mixed them, so we hold both.
type oldLocks struct {
	file, socket *os.File
}

func takeOldLocks() (*oldLocks, error) {
	const path, pause = "/run/xtables.lock", 5 * time.Millisecond
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("opening the xtables lock: %w", err)
	}
	locks := &oldLocks{file: file}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		locks.release()
		return nil, fmt.Errorf("opening the xtables lock socket: %w", err)
	}
	locks.socket = os.NewFile(uintptr(fd), "@xtables")

	deadline := time.Now().Add(lockWait)
	for _, take := range []func() error{
		func() error { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) },
		func() error { return unix.Bind(fd, &unix.SockaddrUnix{Name: "@xtables"}) },
	} {
		for err := take(); err != nil; err = take() {
			if !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, unix.EADDRINUSE) {
				locks.release()
				return nil, fmt.Errorf("taking the xtables lock: %w", err)
			}
			if time.Now().After(deadline) {
				locks.release()
				return nil, busy()
			}
			time.Sleep(pause)
		}
	}
	return locks, nil
}

func (l *oldLocks) release() {
	_ = l.socket.Close()
	_ = l.file.Close()
}
