package learnt

import (
	"net/netip"
	"os"
	"testing"

	. "github.com/onsi/gomega"
)

func known(last byte, names ...string) Address {
	return Address{Addr: netip.AddrFrom4([4]byte{192, 0, 2, last}), Names: names, Seen: int64(last)}
}

func TestAReaderFollowsAppendsAndReplacements(t *testing.T) {
	g, s := NewWithT(t), Store{Dir: t.TempDir()}
	r := &Reader{Store: s}
	g.Expect(r.All(Shared)).To(BeEmpty())
	g.Expect(s.Replace(Shared, []Address{known(2, "a"), known(1, "b")})).To(Succeed())
	g.Expect(r.All(Shared)).To(Equal([]Address{known(1, "b"), known(2, "a")}))
	g.Expect(s.Append(Shared, []Address{known(1), known(2, "a", "c")})).To(Succeed())
	g.Expect(r.All(Shared)).To(Equal([]Address{known(2, "a", "c")}))
	for range 2 {
		g.Expect(s.Replace(Shared, []Address{known(3, "a"), known(4, "a"), known(5, "a"), known(6, "a"), known(7, "a")})).To(Succeed())
	}
	g.Expect(r.All(Shared)).To(HaveLen(5))
	g.Expect(s.Forget(Shared)).To(Succeed())
	g.Expect(r.All(Shared)).To(BeEmpty())
}

func TestDamageCostsOnlyItsOwnLine(t *testing.T) {
	g, s := NewWithT(t), Store{Dir: t.TempDir()}
	g.Expect(s.Replace(Shared, nil)).To(Succeed())
	const good = `{"address":"192.0.2.1","names":["a"],"later":true}`
	for text, count := range map[string]int{
		"\x00\x00{\n" + good + "\r\n" + `{"address":"192.0.2.2","names":["a"]`:                              1,
		`{"address":"fe80::1%x","names":["a"]}` + "\n" + `{"names":["a"]}` + "\n[]\nnull\n\n" + good + "\n": 1,
		`{"version":2}` + "\n" + good + "\n":                                                                0,
		"":                                                                                                  0,
	} {
		g.Expect(os.WriteFile(s.path(Shared), []byte(text), 0o600)).To(Succeed())
		g.Expect(s.Count(Shared)).To(Equal(count), text)
	}
}

func TestPausesOverlap(t *testing.T) {
	g, s := NewWithT(t), Store{Dir: t.TempDir()}
	first, second := s.Pause(), s.Pause()
	first()
	g.Expect(s.IsPaused()).To(BeTrue())
	second()
	g.Expect(s.IsPaused()).To(BeFalse())
}
