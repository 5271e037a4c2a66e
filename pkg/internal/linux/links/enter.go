package links

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/vishvananda/netlink"
)

// Open finds a namespace among those that runtimes mount and that processes
// are in, after the likely paths: the kernel has no call that opens one by the node's number for it.
func (n Namespace) Open(likely ...string) (*os.File, error) {
	failure := errors.New("no mount or process that is visible from here belongs to it; run this on the node itself")
	for _, pattern := range append(likely, "/run/netns/*", "/var/run/netns/*", "/run/docker/netns/*", "/proc/[0-9]*/ns/net") {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			candidate, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
			if errors.Is(err, fs.ErrPermission) {
				failure = err
			}
			if err != nil {
				continue
			}
			if id, err := netlink.GetNetNsIdByFd(int(candidate.Fd())); err == nil && id >= 0 && Namespace(id) == n {
				return candidate, nil
			}
			_ = candidate.Close()
		}
	}
	return nil, failure
}
