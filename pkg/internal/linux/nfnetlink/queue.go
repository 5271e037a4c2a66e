package nfnetlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_queue.h. go-nfqueue misreads the packets of the bridge family.
const (
	queuePacket, queueVerdict, queueConfig = unix.NFNL_SUBSYS_QUEUE << 8, unix.NFNL_SUBSYS_QUEUE<<8 | 1, unix.NFNL_SUBSYS_QUEUE<<8 | 2

	configCommand, configParams, configLength, configMask, configFlags = 1, 2, 3, 4, 5
	commandBind, commandNothing, copyPacket, keepWhole                 = 1, 3, 2, 1 << 2

	packetHeader, verdictHeader, packetIn, packetPortIn, packetPayload = 1, 2, 5, 7, 10
)

// Queue is one of netfilter's queues. What it holds when it is closed is dropped.
type Queue struct {
	conn     Conn
	number   uint16
	verdicts []byte
}

// Queued is a packet that waits for a verdict.
type Queued struct {
	ID uint32
	// In is the index of the link or the bridge's port that it came by, or 0.
	In uint32
	// Data starts with the IP header, and is valid only during the call that it is passed to.
	Data []byte
}

// CanQueue returns an error if the kernel has no nfnetlink_queue.
func (c *Conn) CanQueue() error {
	return c.Do(Message{Type: queueConfig, Attrs: Attrs{}.Put(configCommand, []byte{commandNothing, 0, 0, 0})}, nil)
}

// HasReader reports whether any process has a queue open.
func HasReader(number uint16) bool {
	table, _ := os.ReadFile("/proc/net/netfilter/nfnetlink_queue") // without the module, none has
	for line := range strings.Lines(string(table)) {
		if strings.HasPrefix(strings.TrimSpace(line), strconv.Itoa(int(number))+" ") {
			return true
		}
	}
	return false
}

// OpenQueue fails with EPERM if another process has it.
func OpenQueue(number uint16) (*Queue, error) {
	const longestPacket, mostPackets, room = 0xffff, 4096, 8 << 20
	q := &Queue{number: number}
	if err := q.conn.open(); err != nil {
		return nil, err
	}
	q.conn.buffer = make([]byte, longestPacket+bufferLen)
	q.conn.growBuffer(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, room)
	config := Attrs{}.Put(configCommand, []byte{commandBind, 0, 0, 0}).Put(configParams, append(binary.BigEndian.AppendUint32(nil, longestPacket), copyPacket)).
		PutUint32(configLength, mostPackets).PutUint32(configMask, keepWhole).PutUint32(configFlags, keepWhole)
	err := q.conn.send(q.conn.encode(nil, Message{Type: queueConfig, Attrs: config}, number))
	if err == nil {
		// A refusal is there by now. A packet may be too, and must stay.
		_, err = q.conn.receive(unix.MSG_DONTWAIT|unix.MSG_PEEK, func(Message) {})
	}
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		q.Close()
		return nil, fmt.Errorf("opening netfilter's queue %d: %w", number, err)
	}
	return q, nil
}

// Receive waits for a packet, and passes on that one and a few that have come with it.
func (q *Queue) Receive(patience time.Duration, visit func(Queued)) error {
	const most = 64
	if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(q.conn.fd), Events: unix.POLLIN}}, int(patience.Milliseconds())); n <= 0 {
		return nil
	}
	for range most {
		_, err := q.conn.receive(unix.MSG_DONTWAIT, func(m Message) {
			if header := m.Attrs.Get(packetHeader); m.Type == queuePacket && len(header) >= 4 {
				in := m.Attrs.Get(packetPortIn)
				if in == nil {
					in = m.Attrs.Get(packetIn)
				}
				visit(Queued{ID: binary.BigEndian.Uint32(header), In: uint32(in.Uint()), Data: m.Attrs.Get(packetPayload)})
			}
		})
		switch {
		case errors.Is(err, unix.EAGAIN):
			return nil
		// The kernel has dropped packets: for want of room, or with their hook and ahead of our verdict.
		case err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, unix.ENOENT):
			return fmt.Errorf("reading netfilter's queue %d: %w", q.number, err)
		}
	}
	return nil
}

// Decide lets a packet go on or drops it, at the next Flush.
func (q *Queue) Decide(id uint32, accept bool) {
	header := make([]byte, 4, 8)
	if accept {
		header[3] = 1
	}
	q.verdicts = q.conn.encode(q.verdicts, Message{Type: queueVerdict, Attrs: Attrs{}.Put(verdictHeader, binary.BigEndian.AppendUint32(header, id))}, q.number)
}

// Flush sends the verdicts.
func (q *Queue) Flush() error {
	if len(q.verdicts) == 0 {
		return nil
	}
	err := q.conn.send(q.verdicts)
	q.verdicts = q.verdicts[:0]
	return err
}

// Close gives the queue up.
func (q *Queue) Close() { q.conn.Close() }
