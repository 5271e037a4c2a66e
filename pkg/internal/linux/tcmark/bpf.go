package tcmark

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A BPF library would add more to each start of the plugin than these few calls are worth.

// instruction is struct bpf_insn.
type instruction struct {
	code, registers uint8
	offset          int16
	constant        int32
}

// registers packs two bit fields, whose order is the machine's.
func registers(destination, source uint8) uint8 {
	if binary.NativeEndian.Uint16([]byte{1, 0}) == 1 {
		return source<<4 | destination
	}
	return destination<<4 | source
}

// instructions tries each match in turn. A load from the frame puts it into register 0, and needs the packet in 6.
func (f Filter) instructions() []instruction {
	const result, argument, packet = 0, 1, 6
	const etherTypeFrom, networkFrom, markField, goOn = 12, 14, 8, -1
	set := func(value int32) instruction {
		return instruction{code: unix.BPF_ALU | unix.BPF_MOV | unix.BPF_K, constant: value}
	}
	program := []instruction{{code: unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_X, registers: registers(packet, argument)}}
	for _, m := range f.matches() {
		var tests []instruction
		test := func(size uint8, offset int32, want uint32) {
			tests = append(tests,
				instruction{code: unix.BPF_LD | unix.BPF_ABS | size, constant: offset},
				instruction{code: unix.BPF_JMP32 | unix.BPF_JNE | unix.BPF_K, constant: int32(want)})
		}
		if m.ipv6 {
			test(unix.BPF_H, etherTypeFrom, unix.ETH_P_IPV6)
		} else {
			test(unix.BPF_H, etherTypeFrom, unix.ETH_P_IP)
		}
		for i, word := range m.words {
			test(unix.BPF_W, networkFrom+m.offset(i), word)
		}
		tests = append(tests, set(int32(f.Mark)), instruction{code: unix.BPF_STX | unix.BPF_MEM | unix.BPF_W, registers: registers(packet, result), offset: markField})
		for i := 1; i < len(tests)-2; i += 2 {
			tests[i].offset = int16(len(tests) - i - 1)
		}
		program = append(program, tests...)
	}
	return append(program, set(goOn), instruction{code: unix.BPF_JMP | unix.BPF_EXIT})
}

// call takes one of the members of union bpf_attr.
func call[T any](command uintptr, attributes *T) (int, error) {
	result, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attributes)), unsafe.Sizeof(*attributes))
	if errno != 0 {
		return 0, errno
	}
	return int(result), nil
}

// pointer returns an address for the kernel, which stays good until the pinner lets go.
func pointer[T any](pinner *runtime.Pinner, to *T) uint64 {
	pinner.Pin(to)
	return uint64(uintptr(unsafe.Pointer(to)))
}

func (f Filter) load() (fd int, err error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	program, licence := f.instructions(), []byte("Apache-2.0\x00")
	request := struct {
		kind, count           uint32
		instructions, licence uint64
		_                     [24]byte
		name                  [unix.BPF_OBJ_NAME_LEN]byte
	}{kind: unix.BPF_PROG_TYPE_SCHED_CLS, count: uint32(len(program)), instructions: pointer(&pinner, &program[0]), licence: pointer(&pinner, &licence[0])}
	copy(request.name[:], f.name())
	// The verifier gives up when a signal is pending, and Go's scheduler sends some.
	for fd, err = call(unix.BPF_PROG_LOAD, &request); errors.Is(err, unix.EAGAIN); {
		fd, err = call(unix.BPF_PROG_LOAD, &request)
	}
	return fd, err
}

type attachment struct{ link, program, kind, flags uint32 }

func (f Filter) attachByTCX() error {
	fd, err := f.load()
	if err == nil {
		// With no program named beside it, this flag puts ours first.
		_, err = call(unix.BPF_PROG_ATTACH, &attachment{uint32(f.Link), uint32(fd), unix.BPF_TCX_INGRESS, unix.BPF_F_BEFORE})
		err = errors.Join(err, unix.Close(fd))
	}
	if err != nil {
		return fmt.Errorf("by tcx: %w", err)
	}
	return nil
}

// program is one that tcx has on a link.
type program struct {
	id   uint32
	name string
}

func (p program) open() (fd int, err error) {
	return call(unix.BPF_PROG_GET_FD_BY_ID, &struct{ id uint32 }{p.id})
}

func (p program) detach(link int) error {
	fd, err := p.open()
	if err != nil {
		return err
	}
	_, err = call(unix.BPF_PROG_DETACH, &attachment{link: uint32(link), program: uint32(fd), kind: unix.BPF_TCX_INGRESS})
	return errors.Join(err, unix.Close(fd))
}

// attached lists ours. There are none to see without tcx, or without CAP_SYS_ADMIN.
func attached(link int) (ours []program) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	const most = 64 // BPF_MPROG_MAX
	ids := make([]uint32, most)
	query := struct {
		link, kind, _, _ uint32
		ids              uint64
		count            uint32
		// The kernel writes a revision at the end.
		_ [36]byte
	}{link: uint32(link), kind: unix.BPF_TCX_INGRESS, ids: pointer(&pinner, &ids[0]), count: most}
	if _, err := call(unix.BPF_PROG_QUERY, &query); err != nil {
		return nil
	}
	for _, id := range ids[:query.count] {
		if p := describe(id); strings.HasPrefix(p.name, namePrefix) {
			ours = append(ours, p)
		}
	}
	return ours
}

// describe leaves the name empty if it cannot be read.
func describe(id uint32) program {
	p := program{id: id}
	fd, err := p.open()
	if err != nil {
		return p
	}
	defer func() { _ = unix.Close(fd) }()
	var pinner runtime.Pinner
	defer pinner.Unpin()
	// The start of struct bpf_prog_info.
	info := new(struct {
		_    [64]byte
		name [unix.BPF_OBJ_NAME_LEN]byte
	})
	request := struct {
		fd, size uint32
		info     uint64
	}{uint32(fd), uint32(unsafe.Sizeof(*info)), pointer(&pinner, info)}
	if _, err := call(unix.BPF_OBJ_GET_INFO_BY_FD, &request); err == nil {
		p.name = unix.ByteSliceToString(info.name[:])
	}
	return p
}
