package revisions

import (
	"net/netip"
	"reflect"
	"strconv"
	"testing"

	. "github.com/onsi/gomega"
)

// filler gives each part of a value a content of its own.
type filler struct {
	*testing.T
	count byte
}

func (f *filler) fill(v reflect.Value, path string) {
	f.count = f.count%100 + 1
	addr := netip.AddrFrom4([4]byte{10, 0, 0, f.count})
	for _, known := range []any{addr, netip.PrefixFrom(addr, 32), netip.AddrPortFrom(addr, 9)} {
		if v.CanSet() && v.Type() == reflect.TypeOf(known) {
			v.Set(reflect.ValueOf(known))
			return
		}
	}
	switch {
	case !v.CanSet():
		f.Fatalf("%s is not exported, so the cache cannot hold it", path)
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.String:
		v.SetString(strconv.Itoa(int(f.count)))
	case v.CanInt():
		v.SetInt(-int64(f.count))
	case v.CanUint():
		v.SetUint(^uint64(f.count))
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		f.fill(v.Index(0), path)
		f.fill(v.Index(1), path)
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			f.fill(value, path+"."+field.Name)
		}
	default:
		f.Fatalf("%s is a %s; the cache holds flags, numbers, text, addresses, slices and structs", path, v.Kind())
	}
}

func TestTheCacheHoldsEveryFieldOfASource(t *testing.T) {
	want, f := &Revision{Entry: []byte("{}"), Wrapped: true, filesDigest: []byte("x"), storedSize: 9}, filler{T: t}
	f.fill(reflect.ValueOf(&want.entry).Elem(), "Source")
	f.fill(reflect.ValueOf(&want.files).Elem(), "Source")
	NewWithT(t).Expect(decodeCache(want.encodeCache())).To(Equal(want))
}

func TestACachesHeaderTellsLayoutsApart(t *testing.T) {
	seen := map[string]bool{}
	layouts := []any{struct{ A, B bool }{}, struct{ B, A bool }{}, struct{ A, B int }{}, struct{ A []struct{ B int } }{}, struct{ A []struct{ B, C int } }{}}
	for _, layout := range layouts {
		seen[string(appendShape(nil, reflect.TypeOf(layout)))] = true
	}
	NewWithT(t).Expect(seen).To(HaveLen(len(layouts)))
}

func FuzzCache(f *testing.F) {
	whole := &Revision{}
	(&filler{}).fill(reflect.ValueOf(&whole.files).Elem(), "Source")
	body, _ := unseal(whole.encodeCache(), cacheHeader())
	f.Add(body)
	f.Add(body[:len(body)/2])
	f.Fuzz(func(t *testing.T, body []byte) {
		if r := decodeCache(seal(append(cacheHeader(), body...))); r != nil {
			NewWithT(t).Expect(decodeCache(r.encodeCache())).To(Equal(r))
		}
	})
}
