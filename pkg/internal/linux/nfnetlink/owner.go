package nfnetlink

import (
	"fmt"
	"math/rand/v2"

	"golang.org/x/sys/unix"
)

// OpenAsOwner opens the socket for tables that are to end with it, unless it is open.
// The kernel knows an owner by its port, and would give it that of a socket of ours
// that is still closing, which then takes the new tables with it.
func (c *Conn) OpenAsOwner() error {
	// The kernel gives out no port from here to twice this.
	const unused = 1 << 30
	return c.openAt(unused + rand.Uint32N(unused))
}

func (c *Conn) openAt(port uint32) error {
	if c.buffer != nil {
		return nil
	}
	if err := c.open(); err != nil {
		return err
	}
	if err := unix.Bind(c.fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Pid: port}); err != nil {
		return fmt.Errorf("binding a netfilter socket: %w", err)
	}
	return nil
}
