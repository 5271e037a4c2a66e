package revisions

import (
	"encoding/binary"
	"net/netip"

	"ip-masq/pkg/policy"
)

// codec writes or reads values in the encoding of format 1, which the cache shares.
// One walk serves both ways, so they cannot drift apart.
type codec struct {
	data    []byte
	reading bool
	// short is set when reading runs out of data, and the rest then reads as zeros; or by a type that has no encoding.
	short bool
	// lastFile spares each origin a copy of its file's name.
	lastFile string
}

func number[T ~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64](c *codec, value *T) {
	if !c.reading {
		c.data = binary.AppendVarint(c.data, int64(*value))
		return
	}
	read, size := binary.Varint(c.data)
	c.short = c.short || size <= 0
	c.data = c.data[max(size, 0):]
	*value = T(read)
}

// length codes a count of things that each take a byte or more.
func (c *codec) length(count int) int {
	if number(c, &count); c.reading && (count < 0 || count > len(c.data)) {
		c.short, c.data = true, nil
		return 0
	}
	return count
}

// bytes returns what was written or read; the latter is part of c.data.
func (c *codec) bytes(value []byte) []byte {
	count := c.length(len(value))
	if c.reading {
		value, c.data = c.data[:count:count], c.data[count:]
	} else {
		c.data = append(c.data, value...)
	}
	return value
}

func text[T ~string](c *codec, value *T) { set(c, value, T(c.bytes([]byte(*value)))) }

// set leaves the value alone when writing, as others may be reading it.
func set[T any](c *codec, target *T, value T) {
	if c.reading {
		*target = value
	}
}

func flag(c *codec, value *bool) {
	bit := 0
	if *value {
		bit = 1
	}
	number(c, &bit)
	set(c, value, bit == 1)
}

func list[T any](c *codec, items *[]T, each func(*codec, *T)) {
	if count := c.length(len(*items)); c.reading && count > 0 {
		*items = make([]T, count)
	}
	for i := range *items {
		each(c, &(*items)[i])
	}
}

func address(c *codec, addr *netip.Addr) {
	if c.reading {
		*addr, _ = netip.AddrFromSlice(c.bytes(nil))
	} else {
		c.bytes(addr.AsSlice())
	}
}

func prefix(c *codec, p *netip.Prefix) {
	addr, bits := p.Addr(), p.Bits()
	address(c, &addr)
	number(c, &bits)
	set(c, p, netip.PrefixFrom(addr, bits))
}

func origin(c *codec, o *policy.Origin) {
	same := o.File == c.lastFile
	if flag(c, &same); !same {
		text(c, &o.File)
		c.lastFile = o.File
	}
	set(c, &o.File, c.lastFile)
	number(c, &o.Line)
}

func lists(c *codec, l *policy.Lists) {
	each := func(c *codec, r *policy.Range) {
		prefix(c, &r.Prefix)
		origin(c, &r.Origin)
	}
	list(c, &l.Keep, each)
	list(c, &l.Masquerade, each)
}
