package lab

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/vishvananda/netns"
)

// Host is one network namespace that can open and answer connections: the
// node, the outside or a container.
type Host struct {
	// Name is how this host signs its answers.
	Name string

	// outside is told to listen on each port that this host dials.
	outside *Host

	// namespaceMutex keeps close from freeing a descriptor that Do is using.
	namespaceMutex sync.RWMutex
	namespace      netns.NsHandle

	socketsMutex sync.Mutex
	ports        map[uint16]bool
	sockets      []io.Closer
}

// newHost makes a network namespace, and runs setUp on the thread that made it.
func newHost(name string, setUp func() error) (*Host, error) {
	h := &Host{Name: name, namespace: netns.None(), ports: map[uint16]bool{}}
	err := onOwnThread(func() (err error) {
		if h.namespace, err = enterNewNetwork(); err != nil || setUp == nil {
			return err
		}
		return setUp()
	})
	if err != nil {
		return nil, errors.Join(err, h.close())
	}
	return h, nil
}

// Do runs f in the host's network namespace. Sockets that f opens stay there.
func (h *Host) Do(f func() error) error {
	return onOwnThread(func() error {
		h.namespaceMutex.RLock()
		err := netns.Set(h.namespace)
		h.namespaceMutex.RUnlock()
		if err != nil {
			return fmt.Errorf("entering the network namespace of %s: %w", h.Name, err)
		}
		return f()
	})
}

// Sysctl sets a key under /proc/sys/net, such as "ipv4/ip_forward".
func (h *Host) Sysctl(key, value string) error {
	return h.Do(func() error { return sysctl(key, value) })
}

func (h *Host) close() error {
	var errs []error
	h.socketsMutex.Lock()
	for _, socket := range h.sockets {
		errs = append(errs, socket.Close())
	}
	h.sockets = nil
	h.socketsMutex.Unlock()

	h.namespaceMutex.Lock()
	defer h.namespaceMutex.Unlock()
	if h.namespace.IsOpen() {
		errs = append(errs, h.namespace.Close())
	}
	return errors.Join(errs...)
}
