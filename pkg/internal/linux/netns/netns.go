// Package netns runs code in another network namespace. The usual libraries look
// for their thread in /proc by its number, which is wrong in the DaemonSet's pod:
// it has the node's /proc, and process numbers of its own.
package netns

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Do runs f in an open namespace. Goroutines that f starts are not in it.
func Do(namespace *os.File, f func() error) error {
	return onSpareThread(func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET) }, f)
}

// DoInScratch runs f in a new namespace, which ends with it.
func DoInScratch(f func() error) error {
	return onSpareThread(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, f)
}

// onSpareThread leaves the thread locked, so that it ends and needs no way back.
func onSpareThread(enter, f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		// The main thread cannot end, and /proc/self shows its namespace to all the others.
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			result <- onSpareThread(enter, f)
			return
		}
		if err := enter(); err != nil {
			result <- err
			return
		}
		result <- f()
	}()
	return <-result
}
