// Package oldkernel makes netlink look as it does before Linux 4.20, where no
// program can list the addresses of another network namespace.
package oldkernel

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// RefuseStrictChecking makes setsockopt(SOL_NETLINK, NETLINK_GET_STRICT_CHK)
// fail with ENOPROTOOPT, for good, on the calling thread and in every process
// that it starts. It needs root. The goroutine must be locked to its thread.
func RefuseStrictChecking() error {
	// Offsets in struct seccomp_data, on a little-endian machine.
	const syscallNumber, secondArgument, thirdArgument = 0, 24, 32
	const (
		load  = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		equal = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		end   = unix.BPF_RET | unix.BPF_K
	)
	filter := []unix.SockFilter{
		{Code: load, K: syscallNumber},
		{Code: equal, K: unix.SYS_SETSOCKOPT, Jf: 5},
		{Code: load, K: secondArgument},
		{Code: equal, K: unix.SOL_NETLINK, Jf: 3},
		{Code: load, K: thirdArgument},
		{Code: equal, K: unix.NETLINK_GET_STRICT_CHK, Jf: 1},
		{Code: end, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOPROTOOPT)},
		{Code: end, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return fmt.Errorf("installing a seccomp filter: %w", errno)
	}
	return confirmRefusal()
}

// confirmRefusal keeps a filter that matches nothing from passing for an old kernel.
func confirmRefusal() error {
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("opening a netlink socket: %w", err)
	}
	defer func() { _ = unix.Close(socket) }()
	if unix.SetsockoptInt(socket, unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1) == nil {
		return errors.New("the seccomp filter does not fit this architecture: strict checking still works")
	}
	return nil
}
