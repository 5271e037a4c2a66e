package links

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Receive hands an IP packet to the kernel as if a link had received it. No socket
// can do that, so a BPF program does, which is run once and attached to nothing.
func Receive(index int, packet []byte) error {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return fmt.Errorf("looking up link %d: %w", index, err)
	}
	var pins runtime.Pinner
	defer pins.Unpin()
	address := func(data []byte) uint64 {
		pins.Pin(&data[0])
		return uint64(uintptr(unsafe.Pointer(&data[0])))
	}

	code := copyToIngress(index)
	load := bpfLoad{kind: unix.BPF_PROG_TYPE_SCHED_CLS, count: uint32(len(code) / 8), code: address(code), licence: address([]byte("Apache-2.0\x00"))}
	program, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_LOAD, uintptr(unsafe.Pointer(&load)), unsafe.Sizeof(load))
	if errno != 0 {
		return fmt.Errorf("loading a BPF program, which takes CAP_SYS_ADMIN or CAP_BPF outside any user namespace: %w", errno)
	}
	defer func() { _ = unix.Close(int(program)) }()

	frame := frameFor(link, packet)
	run := bpfRun{program: uint32(program), size: uint32(len(frame)), frame: address(frame)}
	_, _, errno = unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_TEST_RUN, uintptr(unsafe.Pointer(&run)), unsafe.Sizeof(run))
	if errno != 0 {
		return fmt.Errorf("running a BPF program: %w", errno)
	}
	if run.result != 0 {
		return errors.New(link.Attrs().Name + " takes no packet; it may be down")
	}
	return nil
}

// The starts of two members of union bpf_attr.
type (
	bpfLoad struct {
		kind, count   uint32
		code, licence uint64
	}
	bpfRun struct {
		program, result, size, _ uint32
		frame, _                 uint64
		_, _                     uint32 // the kernel writes the duration here
	}
)

// copyToIngress is: return bpf_clone_redirect(skb, index, BPF_F_INGRESS).
func copyToIngress(index int) []byte {
	const set, call, exit, cloneRedirect = 0xb7, 0x85, 0x95, 13
	// The destination register is in the low half of its byte, or on a big-endian machine in the high one.
	place := byte(binary.NativeEndian.Uint16([]byte{1, 16}))
	step := func(operation, register byte, value uint32) []byte {
		return binary.NativeEndian.AppendUint32([]byte{operation, register * place, 0, 0}, value)
	}
	return slices.Concat(step(set, 2, uint32(index)), step(set, 3, unix.BPF_F_INGRESS), step(call, 0, cloneRedirect), step(exit, 0, 0))
}

// frameFor adds an Ethernet header, which the kernel takes off again for a link that has none.
func frameFor(link netlink.Link, packet []byte) []byte {
	var own [6]byte
	copy(own[:], link.Attrs().HardwareAddr)
	etherType := uint16(unix.ETH_P_IP)
	if packet[0]>>4 == 6 {
		etherType = unix.ETH_P_IPV6
	}
	anyPeer := []byte{2, 0, 0, 0, 0xff, 0xff}
	return slices.Concat(own[:], anyPeer, binary.BigEndian.AppendUint16(nil, etherType), packet)
}
