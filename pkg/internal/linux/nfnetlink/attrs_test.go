package nfnetlink

import (
	"bytes"
	"testing"
)

func FuzzAttrs(f *testing.F) {
	f.Add([]byte("odd"))
	f.Add([]byte{0xff, 0xff, 1, 0, 0})
	f.Add([]byte{0, 0, 1, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, value := range Attrs(data).All() {
			if len(value) >= len(data) {
				t.Errorf("a value of %d bytes in %d", len(value), len(data))
			}
		}
		data = data[:min(len(data), 60000)]
		a := Attrs{}.Nest(1, Attrs{}.Put(2, data).PutUint32(3, 7))
		if inner := a.Get(1); !bytes.Equal(inner.Get(2), data) || inner.Get(3).Uint() != 7 || inner.Get(4) != nil {
			t.Errorf("%x came back as %x", data, inner)
		}
	})
}
