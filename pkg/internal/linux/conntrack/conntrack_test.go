package conntrack

import (
	"bytes"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

type attrs = nfnetlink.Attrs

// The numbers are those of nfnetlink_conntrack.h, spelt out so that a slip in
// the package's constants shows.
var (
	original = attrs{}.Nest(1, attrs{}.Put(1, []byte{10, 0, 0, 2}).Put(2, []byte{10, 96, 0, 1})).
			Nest(2, attrs{}.Put(1, []byte{17}).Put(2, []byte{1, 0}).Put(3, []byte{0, 53}))
	reply = attrs{}.Nest(1, attrs{}.Put(1, []byte{203, 0, 113, 9}).Put(2, []byte{192, 0, 2, 1})).
		Nest(2, attrs{}.Put(1, []byte{17}).Put(2, []byte{0, 54}).Put(3, []byte{2, 0}))
	entry = attrs{}.Nest(1, original).Nest(2, reply).PutUint32(3, 0x20).PutUint32(7, 30).PutUint32(12, 4711).Put(18, []byte{0, 5})
)

func TestAnEntryAndItsDeletion(t *testing.T) {
	g, end := NewWithT(t), netip.MustParseAddrPort
	g.Expect(decode(entry)).To(Equal(Flow{
		Protocol: policy.UDP, DNATed: true,
		Original: Tuple{end("10.0.0.2:256"), end("10.96.0.1:53")},
		Reply:    Tuple{end("203.0.113.9:54"), end("192.0.2.1:512")},
	}))
	request, ok := deletionOf(nfnetlink.Message{Family: unix.AF_INET, Attrs: entry})
	g.Expect(ok).To(BeTrue())
	g.Expect(request).To(Equal(nfnetlink.Message{
		Type: 0x0102, Family: unix.AF_INET, Attrs: attrs{}.Nest(1, original).PutUint32(12, 4711).Put(18, []byte{0, 5}),
	}))
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(entry))
	f.Add([]byte(attrs{}.Nest(2, reply)))
	f.Add([]byte(attrs{}.Nest(1, nil)))
	f.Fuzz(func(t *testing.T, listed []byte) {
		flow := decode(listed)
		request, ok := deletionOf(nfnetlink.Message{Attrs: listed})
		if !ok {
			return
		}
		named := request.Attrs.Get(attrOriginal)
		if len(named) == 0 || !bytes.Contains(listed, named) || decode(request.Attrs).Original != flow.Original {
			t.Errorf("the deletion of %x names %x", listed, named)
		}
	})
}
