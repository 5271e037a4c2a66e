package nfnetlink

import (
	"encoding/binary"
	"math/rand/v2"

	"golang.org/x/sys/unix"
)

// An event names the port of the socket that caused it. The kernel gives out none of these.
const quietPorts, quietMask = 1 << 29, 0xffff0000

// OpenQuietly opens a socket whose commits do not wake those who SkipQuiet.
func (c *Conn) OpenQuietly() error { return c.openAt(quietPorts | rand.Uint32()&^quietMask) }

// SkipQuiet has the kernel keep those events from a listening socket.
func SkipQuiet(fd int) error {
	const portOffset = 12
	// A filter loads in network byte order, and the header is in the machine's.
	loaded := func(n uint32) uint32 { return binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, n)) }
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: portOffset},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: loaded(quietMask)},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: loaded(quietPorts), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K},
		{Code: unix.BPF_RET | unix.BPF_K, K: ^uint32(0)},
	}
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
}
