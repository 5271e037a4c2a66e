package nfnetlink

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// Attrs is a run of netlink attributes, or the value of one. Reading never
// copies and never fails: what is absent or cut short reads as empty.
type Attrs []byte

const typeMask = ^uint16(unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)

func align(n int) int { return (n + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }

// Put appends an attribute.
func (a Attrs) Put(kind uint16, value []byte) Attrs {
	size := unix.SizeofNlAttr + len(value)
	if size > 0xffff {
		// The kernel would take the wrapped length and drop the rest in silence.
		panic("netlink attribute over 64 KiB")
	}
	a = binary.NativeEndian.AppendUint16(a, uint16(size))
	a = binary.NativeEndian.AppendUint16(a, kind)
	a = append(a, value...)
	return append(a, make([]byte, align(size)-size)...)
}

// PutText appends a string attribute.
func (a Attrs) PutText(kind uint16, s string) Attrs { return a.Put(kind, []byte(s+"\x00")) }

// PutUint32 appends a number in network byte order.
func (a Attrs) PutUint32(kind uint16, n uint32) Attrs {
	return a.Put(kind, binary.BigEndian.AppendUint32(nil, n))
}

// Nest appends an attribute that holds others.
func (a Attrs) Nest(kind uint16, inner Attrs) Attrs { return a.Put(kind|unix.NLA_F_NESTED, inner) }

// All yields each attribute's type and value.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= unix.SizeofNlAttr; {
			size := int(binary.NativeEndian.Uint16(rest))
			if size < unix.SizeofNlAttr || size > len(rest) {
				return
			}
			if !yield(binary.NativeEndian.Uint16(rest[2:])&typeMask, rest[unix.SizeofNlAttr:size:size]) {
				return
			}
			rest = rest[min(align(size), len(rest)):]
		}
	}
}

// Get returns the value of the first attribute of a type, or nil.
func (a Attrs) Get(kind uint16) Attrs {
	for k, value := range a.All() {
		if k == kind {
			return value
		}
	}
	return nil
}

// Text reads the value as a string.
func (a Attrs) Text() string { return string(bytes.TrimRight(a, "\x00")) }

// Uint reads the value as a number in network byte order.
func (a Attrs) Uint() uint64 {
	var n uint64
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}
