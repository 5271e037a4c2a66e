package learnt

import (
	"os"

	"golang.org/x/sys/unix"
)

// Whoever fills the kernel's sets from the files must not miss an address that is learnt meanwhile.
// So they pause the learning before they read, until they have committed. The watcher writes an
// address down, then waits for any pause to end, and only then gives it to the kernel. It only
// looks at the lock, so a watcher that hangs holds up no container's start.

// Pause lasts until resume is called, or the process ends. Pauses may overlap.
func (s Store) Pause() (resume func()) {
	folder, err := os.Open(s.Dir)
	if err != nil {
		return func() {} // then nothing can be written down either
	}
	_ = unix.FcntlFlock(folder.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}) // nobody can hold a folder for writing
	return func() { _ = folder.Close() }
}

// IsPaused reports whether anyone has called Pause and not yet resumed.
func (s Store) IsPaused() bool {
	fd, err := unix.Open(s.Dir, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}
