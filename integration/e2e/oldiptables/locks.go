package oldiptables

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	lockFile   = "/run/xtables.lock"
	lockSocket = "@xtables"
)

// Locks is a set of the two locks that iptables has used.
type Locks struct {
	Socket bool `json:"socket"` // the abstract socket of 1.4.21
	File   bool `json:"file"`   // the flock of later releases
}

// BothLocks is what a writer needs when restore takes none: distributions have
// backported the flock, so the version does not tell which is in use.
var BothLocks = Locks{Socket: true, File: true}

var errBusy = errors.New("the xtables lock is busy")

// held is the descriptors of locks. They stay open across exec.
type held []int

func (h held) release() {
	for _, fd := range h {
		_ = unix.Close(fd)
	}
}

// take waits for all the locks, but holds none while it waits.
func (l Locks) take(patience int) (held, error) {
	deadline := time.Now().Add(time.Duration(patience) * time.Second)
	for {
		locks, err := l.try()
		if err == nil {
			return locks, nil
		}
		locks.release()
		if !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, unix.EADDRINUSE) {
			return nil, err
		}
		if patience != forever && time.Now().After(deadline) {
			return nil, errBusy
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (l Locks) try() (locks held, err error) {
	if l.File {
		fd, err := unix.Open(lockFile, unix.O_CREAT, 0o600)
		if err != nil {
			return locks, err
		}
		locks = append(locks, fd)
		if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
			return locks, err
		}
	}
	if l.Socket {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		if err != nil {
			return locks, err
		}
		return append(locks, fd), unix.Bind(fd, &unix.SockaddrUnix{Name: lockSocket})
	}
	return locks, nil
}

// heldBy returns the locks among the descriptors of some processes. That a
// lock is busy would prove nothing: the rival may be the one who holds it.
func heldBy(pids ...int) Locks {
	var locks Locks
	sockets := lockSockets()
	for _, pid := range pids {
		links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, link := range links {
			target, _ := os.Readlink(link) // it may have been closed since
			locks.Socket = locks.Socket || slices.Contains(sockets, target)
			if target == lockFile {
				info, _ := os.ReadFile(strings.Replace(link, "/fd/", "/fdinfo/", 1))
				locks.File = locks.File || strings.Contains(string(info), "FLOCK  ADVISORY  WRITE")
			}
		}
	}
	return locks
}

// lockSockets returns how descriptors of the bound socket read in /proc.
func lockSockets() (links []string) {
	table, _ := os.ReadFile("/proc/self/net/unix")
	for line := range strings.Lines(string(table)) {
		if columns := strings.Fields(line); len(columns) == 8 && columns[7] == lockSocket {
			links = append(links, "socket:["+columns[6]+"]")
		}
	}
	return links
}
