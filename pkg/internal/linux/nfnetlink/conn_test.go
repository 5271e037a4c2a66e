package nfnetlink

import (
	"encoding/binary"
	"encoding/hex"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"
)

func TestABatchOnTheWire(t *testing.T) {
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		t.Skip("the golden bytes are little-endian")
	}
	attrs := Attrs{}.PutText(1, "nat").Nest(4, Attrs{}.PutUint32(2, 80).Put(3, []byte{9}))
	batch := (&Conn{}).encodeBatch([]Message{{Type: 0x0a03, Flags: unix.NLM_F_CREATE, Family: unix.NFPROTO_IPV4, Attrs: attrs}})
	// A message is its length, type, flags, sequence number, port, and then its
	// family, version and resource. An attribute is its length, type and value.
	const golden = `
		14000000 1000 0100 01000000 00000000 00 00 000a
		30000000 030a 0104 02000000 00000000 02 00 0000
			0800 0100 6e617400
			1400 0480
				0800 0200 00000050
				0500 0300 09000000
		14000000 1100 0100 03000000 00000000 00 00 000a`
	NewWithT(t).Expect(hex.EncodeToString(batch)).To(Equal(strings.Join(strings.Fields(golden), "")))
}

func TestN16AnInterruptionThatOnlyTheEndOfADumpShows(t *testing.T) {
	var c Conn
	page := c.encode(nil, Message{Type: 0x0a03, Flags: unix.NLM_F_MULTI}, 0)
	done, err := decode(c.encode(page, Message{Type: unix.NLMSG_DONE, Flags: unix.NLM_F_DUMP_INTR}, 0), func(Message) {})
	g := NewWithT(t)
	g.Expect(done).To(BeTrue())
	g.Expect(err).To(MatchError(errChangedDuringDump))
}

func FuzzDecode(f *testing.F) {
	var c Conn
	reply := c.encode(nil, Message{Type: 0x0a03, Attrs: Attrs{}.PutText(1, "nat")}, 0)
	f.Add(reply)
	f.Add(reply[:len(reply)-1])
	f.Add(c.encode(reply, Message{Type: unix.NLMSG_DONE}, 0))
	f.Add(c.encode(nil, Message{Type: unix.NLMSG_ERROR, Family: 0xff}, 0xffff))
	f.Fuzz(func(t *testing.T, datagram []byte) {
		used := 0
		_, _ = decode(datagram, func(m Message) { used += headerLen + len(m.Attrs) })
		if used > len(datagram) {
			t.Errorf("%d bytes of messages in a datagram of %d", used, len(datagram))
		}

		var got []Message
		want := Message{Type: 0x0a06, Flags: unix.NLM_F_REQUEST, Family: unix.NFPROTO_INET, Attrs: append(Attrs{}, datagram...)}
		done, err := decode(c.encode(nil, want, 0), func(m Message) { got = append(got, m) })
		g := NewWithT(t)
		g.Expect(done, err).To(BeFalse())
		g.Expect(got).To(Equal([]Message{want}))
	})
}
