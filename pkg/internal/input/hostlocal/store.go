package hostlocal

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Store is the folder of one network's leases, or "" for none.
type Store string

// Lease is an address that host-local has given to a container.
type Lease struct {
	// IfName is empty in the leases of old releases, and both are while a lease is being written.
	ContainerID, IfName string
	Written             time.Time
}

// Leases returns nil if the folder is absent, and an empty map if it holds no lease.
func (s Store) Leases() (map[netip.Addr]Lease, error) {
	files, err := os.ReadDir(string(s))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("reading host-local's leases: %w", err)
	}
	leases := make(map[netip.Addr]Lease, len(files))
	for _, file := range files {
		addr, err := netip.ParseAddr(file.Name())
		if err != nil {
			continue
		}
		lease, err := s.Lease(addr)
		if errors.Is(err, fs.ErrNotExist) {
			continue // just released
		}
		if err != nil {
			return nil, fmt.Errorf("reading host-local's leases: %w", err)
		}
		leases[addr] = lease
	}
	return leases, nil
}

// Lease returns an error that is fs.ErrNotExist if the address is free.
func (s Store) Lease(addr netip.Addr) (Lease, error) {
	if s == "" {
		return Lease{}, fs.ErrNotExist
	}
	data, err := os.ReadFile(s.file(addr.String()))
	if err != nil {
		return Lease{}, err
	}
	info, err := os.Stat(s.file(addr.String()))
	if err != nil {
		return Lease{}, err
	}
	id, ifName, _ := strings.Cut(string(data), "\n")
	return Lease{strings.TrimSpace(id), strings.TrimSpace(ifName), info.ModTime()}, nil
}

// Release frees an address, if it is leased. The caller holds the lock.
func (s Store) Release(addr netip.Addr) error {
	if s == "" {
		return nil
	}
	err := os.Remove(s.file(addr.String()))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Lock takes host-local's own lock. Until unlock, no container can get an
// address. A store that host-local has never used has nothing to lock.
func (s Store) Lock() (unlock func(), err error) {
	const wait, pause = 3 * time.Second, 2 * time.Millisecond
	if s == "" {
		return func() {}, nil
	}
	file, err := os.Open(s.file("lock"))
	if errors.Is(err, fs.ErrNotExist) {
		return func() {}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("opening host-local's lock: %w", err)
	}
	unlock = func() { _ = file.Close() }
	deadline := time.Now().Add(wait)
	for unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		if time.Now().After(deadline) {
			unlock()
			return nil, fmt.Errorf("%s stayed locked for %s; try again later", file.Name(), wait)
		}
		time.Sleep(pause)
	}
	return unlock, nil
}

func (s Store) file(name string) string { return filepath.Join(string(s), name) }

// ReleaseUnchanged frees an address under the lock, if its lease is still as it was read.
func (s Store) ReleaseUnchanged(addr netip.Addr, read Lease) (released bool, err error) {
	unlock, err := s.Lock()
	if err != nil {
		return false, err
	}
	defer unlock()
	if now, err := s.Lease(addr); err != nil || now.ContainerID != read.ContainerID || !now.Written.Equal(read.Written) {
		return false, nil
	}
	err = s.Release(addr)
	return err == nil, err
}

// Leasing returns the first store that leases one of the addresses to a container, or "".
func Leasing(stores []Store, containerID string, addrs []netip.Addr) Store {
	for _, store := range stores {
		for _, addr := range addrs {
			if lease, err := store.Lease(addr); err == nil && lease.ContainerID == containerID {
				return store
			}
		}
	}
	return ""
}
