package sweep

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Lease is an address that host-local has given to a container.
type Lease struct {
	ContainerID string
	Written     time.Time
	// IfName is empty in the leases of old releases.
	IfName string
}

// Leases is the content of a host-local store. It is nil if none is located.
type Leases map[netip.Addr]Lease

// ReadLeases reads a store. With no store, or none any more, the result is nil.
func ReadLeases(dir string) (Leases, error) {
	files, err := os.ReadDir(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("reading host-local's leases: %w", err)
	}
	leases := make(Leases, len(files))
	for _, file := range files {
		addr, err := netip.ParseAddr(file.Name())
		if err != nil {
			continue
		}
		lease, err := readLease(dir, addr)
		if err == nil {
			leases[addr] = lease
		} else if !errors.Is(err, os.ErrNotExist) {
			return nil, fmt.Errorf("reading host-local's leases: %w", err)
		}
	}
	return leases, nil
}

func readLease(dir string, addr netip.Addr) (Lease, error) {
	path := filepath.Join(dir, addr.String())
	data, err := os.ReadFile(path)
	if err != nil {
		return Lease{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Lease{}, err
	}
	id, ifName, _ := strings.Cut(string(data), "\n")
	return Lease{strings.TrimSpace(id), info.ModTime(), strings.TrimSpace(ifName)}, nil
}

// FreezeLeases takes host-local's own lock. Until release, no container can get
// an address, so none can come back under an ID whose rules are being removed.
func FreezeLeases(dir string) (release func(), err error) {
	const wait, pause = 3 * time.Second, 2 * time.Millisecond
	if dir == "" {
		return func() {}, nil
	}
	file, err := os.Open(filepath.Join(dir, "lock"))
	if errors.Is(err, os.ErrNotExist) {
		return func() {}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("opening host-local's lock: %w", err)
	}
	release = func() { _ = file.Close() }
	for start := time.Now(); unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil; time.Sleep(pause) {
		if time.Since(start) > wait {
			release()
			return nil, fmt.Errorf("%s stayed locked for %s; the next sweep will try again", file.Name(), wait)
		}
	}
	return release, nil
}
