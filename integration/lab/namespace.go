package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// The main thread cannot exit and stands for the process in /proc/self, so it
// must never be one of those that onOwnThread takes.
func init() { runtime.LockOSThread() }

// onOwnThread runs f on a thread that ends with it, so f may change the
// thread's namespaces and need not change them back.
func onOwnThread(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		done <- f()
	}()
	return <-done
}

// enterNewNetwork moves the calling thread into a new network namespace.
func enterNewNetwork() (netns.NsHandle, error) {
	handle, err := netns.New()
	if err != nil {
		return netns.None(), fmt.Errorf("making a network namespace (this needs root): %w", err)
	}
	if err := prepareNetwork(); err != nil {
		return netns.None(), errors.Join(err, handle.Close())
	}
	return handle, nil
}

// prepareNetwork turns off what would delay an IPv6 address or drop a reply
// that returns by the other uplink.
func prepareNetwork() error {
	for _, key := range []string{
		"ipv6/conf/all/accept_dad", "ipv6/conf/default/accept_dad",
		"ipv4/conf/all/rp_filter", "ipv4/conf/default/rp_filter",
	} {
		if err := sysctl(key, "0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	const loopbackIndex = 1
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}})
}

// sysctl sets a key under /proc/sys/net in the calling thread's namespace.
func sysctl(key, value string) error {
	return os.WriteFile("/proc/sys/net/"+key, []byte(value), 0)
}

func enterMounts(namespace *os.File) error {
	// setns refuses a thread that shares its root folder with others.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return fmt.Errorf("unshare: %w", err)
	}
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("entering the node's mount namespace: %w", err)
	}
	return nil
}
