package revisions

import (
	"fmt"
	"net/netip"
	"reflect"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/policy"
)

// The cache is a revision's parsed form, since parsing 5,000 ranges takes as
// long as all the rest of an ADD. It follows config.Source by reflection, and so
// knows no key. gob would do the same, but its start-up slows every call by 2%.

func (r *Revision) encodeCache() []byte {
	c := codec{data: cacheHeader()}
	r.walk(&c)
	if c.short {
		return nil
	}
	return seal(c.data)
}

// decodeCache returns nil for a cache that is torn or another release's.
func decodeCache(data []byte) *Revision {
	body, ok := unseal(data, cacheHeader())
	if !ok {
		return nil
	}
	r := &Revision{}
	c := codec{data: body, reading: true}
	r.walk(&c)
	if c.short || len(c.data) > 0 {
		return nil
	}
	return r
}

// cacheHeader changes by itself when a source gains a field.
func cacheHeader() []byte {
	return appendShape(fmt.Appendf(nil, "ip-masq cache %d\n", config.ParserRevision), reflect.TypeFor[config.Source]())
}

func appendShape(shape []byte, t reflect.Type) []byte {
	shape = append(shape, byte(t.Kind()))
	switch t.Kind() {
	case reflect.Slice:
		shape = appendShape(shape, t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			shape = appendShape(append(shape, field.Name...), field.Type)
		}
	}
	return append(shape, 0)
}

func (r *Revision) walk(c *codec) {
	number(c, &r.storedSize)
	set(c, &r.Entry, c.bytes(r.Entry))
	flag(c, &r.Wrapped)
	set(c, &r.filesDigest, c.bytes(r.filesDigest))
	c.value(reflect.ValueOf(&r.entry).Elem())
	c.value(reflect.ValueOf(&r.files).Elem())
}

func (c *codec) value(v reflect.Value) {
	switch {
	case !v.CanSet():
		c.short = true
	case v.Kind() == reflect.Bool:
		scalar(c, v.Bool(), flag, v.SetBool)
	case v.Kind() == reflect.String:
		scalar(c, v.String(), text, v.SetString)
	case v.CanInt():
		scalar(c, v.Int(), number, v.SetInt)
	case v.CanUint():
		scalar(c, v.Uint(), number, v.SetUint)
	case v.Kind() == reflect.Slice:
		c.slice(v)
	case v.Kind() == reflect.Struct:
		c.structure(v)
	default:
		c.short = true
	}
}

func scalar[T any](c *codec, value T, code func(*codec, *T), store func(T)) {
	code(c, &value)
	if c.reading {
		store(value)
	}
}

func (c *codec) slice(v reflect.Value) {
	count := c.length(v.Len())
	if c.reading {
		v.Grow(count)
		v.SetLen(count)
	}
	for i := range count {
		c.value(v.Index(i))
	}
}

func (c *codec) structure(v reflect.Value) {
	switch known := v.Addr().Interface().(type) {
	case *policy.Lists: // the long ones
		lists(c, known)
	case *policy.Origin:
		origin(c, known)
	case *netip.Addr:
		address(c, known)
	case *netip.Prefix:
		prefix(c, known)
	case *netip.AddrPort:
		addr, port := known.Addr(), known.Port()
		address(c, &addr)
		number(c, &port)
		set(c, known, netip.AddrPortFrom(addr, port))
	default:
		for i := range v.NumField() {
			c.value(v.Field(i))
		}
	}
}
