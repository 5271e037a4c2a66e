// Package nfnetlink is the transport to nf_tables and conntrack.
//
// google/nftables' own connection cannot look up one element, decodes verdict
// maps wrongly, and asks for a reply to each message of a batch, which
// overflows the socket. The conntrack libraries hold a whole dump in memory.
package nfnetlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Message is one netfilter request or reply.
type Message struct {
	// Type is the subsystem in the high byte and the operation in the low one.
	Type   uint16
	Flags  uint16
	Family uint8
	Attrs  Attrs
}

// Conn is a netfilter socket, opened on first use. It is not for concurrent use.
type Conn struct {
	fd     int
	buffer []byte
	seq    uint32
	// jobs have yet to be run by Together, and waiting holds the commits of those before them.
	jobs    []func()
	waiting []*transaction
}

const (
	headerLen = unix.SizeofNlMsghdr + 4 // with the nfgenmsg
	// The kernel fills at most this much of a dump at a time.
	bufferLen = 32 << 10
	// A dump that commits keep cutting into is given up when both have run out.
	dumpAttempts = 20
	dumpPatience = 5 * time.Second
)

var errChangedDuringDump = errors.New("the rules changed while they were being read; try again")

func (c *Conn) open() error {
	if c.buffer != nil {
		return nil
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return fmt.Errorf("opening a netfilter socket: %w", err)
	}
	// Best effort: without it an error only carries the whole request back.
	_ = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)
	c.fd, c.buffer = fd, make([]byte, bufferLen)
	return nil
}

// Close may wait in the kernel, about 10 ms for each transaction that deleted. Hold no lock.
func (c *Conn) Close() {
	if c.buffer != nil {
		_ = unix.Close(c.fd)
		c.buffer = nil
	}
}

// Do sends a request and passes each reply to visit, which may be nil. A
// reply's Attrs are valid only during the call.
func (c *Conn) Do(request Message, visit func(Message)) error {
	if request.Flags&unix.NLM_F_DUMP != unix.NLM_F_DUMP {
		request.Flags |= unix.NLM_F_ACK
	}
	if err := c.send(c.encode(nil, request, 0)); err != nil {
		return err
	}
	changed := false
	for {
		done, err := c.receive(0, func(m Message) {
			changed = changed || m.Flags&unix.NLM_F_DUMP_INTR != 0
			if visit != nil {
				visit(m)
			}
		})
		switch {
		case err != nil:
			return err
		case done && changed:
			return errChangedDuringDump
		case done:
			return nil
		}
	}
}

// Dump returns a consistent listing, reading again if a commit cut into it.
func (c *Conn) Dump(request Message) (replies []Message, err error) {
	request.Flags |= unix.NLM_F_DUMP
	start := time.Now()
	for attempt := 0; attempt < dumpAttempts || time.Since(start) < dumpPatience; attempt++ {
		replies = replies[:0]
		err = c.Do(request, func(m Message) {
			m.Attrs = slices.Clone(m.Attrs)
			replies = append(replies, m)
		})
		if !errors.Is(err, errChangedDuringDump) {
			break
		}
	}
	return replies, err
}

func (c *Conn) transact(messages []Message) error {
	if err := c.send(c.encodeBatch(messages)); err != nil {
		return err
	}
	// The kernel ran the batch inside send, and has queued only its errors.
	var first error
	for {
		done, err := c.receive(unix.MSG_DONTWAIT, func(Message) {})
		if !done && errors.Is(err, unix.EAGAIN) {
			return first
		}
		if first == nil || errors.Is(first, unix.ENOBUFS) {
			first = err
		}
		if !done && err != nil && !errors.Is(err, unix.ENOBUFS) {
			return first
		}
	}
}

// Subscribe joins multicast groups, with room for size bytes of events.
func (c *Conn) Subscribe(groups uint32, size int) error {
	if err := c.open(); err != nil {
		return err
	}
	c.growBuffer(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, size)
	return unix.Bind(c.fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups})
}

// Events waits up to timeoutMS and passes on what came. ENOBUFS means that
// the kernel dropped some events.
func (c *Conn) Events(timeoutMS int, visit func(Message)) error {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(c.fd), Events: unix.POLLIN}}, timeoutMS)
	if n == 0 || errors.Is(err, unix.EINTR) {
		return nil
	}
	_, err = c.receive(0, visit)
	return err
}

func (c *Conn) encodeBatch(messages []Message) []byte {
	batch := c.encode(nil, Message{Type: unix.NFNL_MSG_BATCH_BEGIN}, unix.NFNL_SUBSYS_NFTABLES)
	for _, m := range messages {
		batch = c.encode(batch, m, 0)
	}
	return c.encode(batch, Message{Type: unix.NFNL_MSG_BATCH_END}, unix.NFNL_SUBSYS_NFTABLES)
}

func (c *Conn) encode(b []byte, m Message, resource uint16) []byte {
	c.seq++
	b = binary.NativeEndian.AppendUint32(b, uint32(headerLen+len(m.Attrs)))
	b = binary.NativeEndian.AppendUint16(b, m.Type)
	b = binary.NativeEndian.AppendUint16(b, m.Flags|unix.NLM_F_REQUEST)
	b = binary.NativeEndian.AppendUint32(b, c.seq)
	b = append(b, 0, 0, 0, 0, m.Family, unix.NFNETLINK_V0)
	b = binary.BigEndian.AppendUint16(b, resource)
	return append(b, m.Attrs...)
}

func (c *Conn) send(data []byte) error {
	if err := c.open(); err != nil {
		return err
	}
	if len(data) > bufferLen {
		c.growBuffer(unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, len(data))
	}
	err := unix.Sendto(c.fd, data, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	if errors.Is(err, unix.EMSGSIZE) {
		return fmt.Errorf("%d bytes of rules do not fit a socket in a user namespace; raise net.core.wmem_max or list fewer ranges: %w", len(data), err)
	}
	return err
}

// growBuffer does what it may: only real root can pass the sysctl's limit.
func (c *Conn) growBuffer(forced, limited, size int) {
	if unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, limited, size)
	}
}

// receive reads one datagram. done is set when it ends the kernel's answer.
func (c *Conn) receive(flags int, visit func(Message)) (done bool, err error) {
	n, _, err := unix.Recvfrom(c.fd, c.buffer, flags)
	for errors.Is(err, unix.EINTR) {
		n, _, err = unix.Recvfrom(c.fd, c.buffer, flags)
	}
	if err != nil {
		return false, err
	}
	return decode(c.buffer[:n], visit)
}

// decode passes on the messages of one datagram.
func decode(datagram []byte, visit func(Message)) (done bool, err error) {
	for rest := datagram; len(rest) >= headerLen; {
		size := int(binary.NativeEndian.Uint32(rest))
		if size < headerLen || size > len(rest) {
			return false, fmt.Errorf("netlink message of %d bytes in a datagram of %d", size, len(datagram))
		}
		kind, flags := binary.NativeEndian.Uint16(rest[4:]), binary.NativeEndian.Uint16(rest[6:])
		if kind == unix.NLMSG_ERROR || kind == unix.NLMSG_DONE {
			if code := int32(binary.NativeEndian.Uint32(rest[unix.SizeofNlMsghdr:])); code < 0 {
				return true, unix.Errno(-code)
			}
			if flags&unix.NLM_F_DUMP_INTR != 0 {
				// A commit after the last full page shows here alone.
				return true, errChangedDuringDump
			}
			return true, nil
		}
		visit(Message{Type: kind, Flags: flags, Family: rest[unix.SizeofNlMsghdr], Attrs: rest[headerLen:size]})
		rest = rest[min(align(size), len(rest)):]
	}
	return false, nil
}

// Unsupported reports whether err means that the kernel lacks a subsystem.
func Unsupported(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EAFNOSUPPORT) ||
		errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL)
}
