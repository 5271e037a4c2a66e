package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const bootIDFile = "/proc/sys/kernel/random/boot_id"

// enterNewMounts gives the calling thread the node's view of the files: an
// empty /run, a new boot ID, and CNI's folders kept under disk.
func enterNewMounts(disk string) (*os.File, error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, fmt.Errorf("making a mount namespace: %w", err)
	}
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE); err != nil {
		return nil, err
	}
	if err := mount("tmpfs", "/run", "tmpfs", 0); err != nil {
		return nil, err
	}
	// Only a new sysfs lists the node's links. A user namespace may refuse it.
	if err := mount("sysfs", "/sys", "sysfs", 0); err != nil && !errors.Is(err, unix.EPERM) {
		return nil, err
	}
	for _, dir := range []string{"/etc/cni", "/var/lib/cni"} {
		if err := replaceFolder(dir, filepath.Join(disk, dir)); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(os.Mkdir(netnsDir, 0o755), replaceBootID(), hideSavedRules()); err != nil {
		return nil, err
	}
	return os.Open("/proc/thread-self/ns/mnt")
}

func replaceBootID() error {
	id, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	if err != nil {
		return err
	}
	const file = "/run/boot_id"
	if err := os.WriteFile(file, id, 0o444); err != nil {
		return err
	}
	return mount(file, bootIDFile, "", unix.MS_BIND)
}

// hideSavedRules covers the machine's own firewall files, which a remedy that a spec pastes could edit.
func hideSavedRules() (err error) {
	for _, path := range []string{"/etc/nftables.conf", "/etc/nftables.nft", "/etc/nftables", "/etc/nftables.d", "/etc/iptables", "/etc/sysconfig", "/var/lib/nftables"} {
		switch info, missing := os.Stat(path); {
		case missing != nil:
		case info.IsDir():
			err = errors.Join(err, mount("tmpfs", path, "tmpfs", 0))
		default:
			err = errors.Join(err, mount(os.DevNull, path, "", unix.MS_BIND))
		}
	}
	return err
}

func replaceFolder(dir, with string) error {
	if err := os.MkdirAll(with, 0o755); err != nil {
		return err
	}
	if _, err := os.Stat(dir); err != nil {
		if err := shadow(filepath.Dir(dir)); err != nil {
			return err
		}
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	return mount(with, dir, "", unix.MS_BIND)
}

// shadow covers dir with a folder of links to its entries, in which a mount
// point can be made without writing to the machine's disk. An overlay would be
// shorter, but a user namespace refuses one over a folder that holds mounts.
func shadow(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	original := filepath.Join("/run/machine", dir)
	if err := os.MkdirAll(original, 0o755); err != nil {
		return err
	}
	if err := mount(dir, original, "", unix.MS_BIND|unix.MS_REC); err != nil {
		return err
	}
	if err := mount("tmpfs", dir, "tmpfs", 0); err != nil {
		return err
	}
	for _, entry := range entries {
		target := filepath.Join(original, entry.Name())
		if link, err := os.Readlink(target); err == nil {
			target = link
		}
		if err := os.Symlink(target, filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

func mount(source, target, kind string, flags uintptr) error {
	if err := unix.Mount(source, target, kind, flags, ""); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	return nil
}
