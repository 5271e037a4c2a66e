package arp

import (
	"encoding/hex"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"
)

func announcement() Packet {
	addr := netip.MustParseAddr("192.0.2.100")
	return Packet{[macBytes]byte{2, 0, 0, 0, 0, 9}, addr, addr, []byte{7}}
}

func TestAnAnnouncementIsAGratuitousRequest(t *testing.T) {
	NewWithT(t).Expect(hex.EncodeToString(announcement().request())).To(Equal("0001080006040001" + "020000000009c0000264" + "000000000000c0000264" + "07"))
}

func FuzzParse(f *testing.F) {
	f.Add(announcement().request())
	f.Add(announcement().request()[:27])
	f.Fuzz(func(t *testing.T, data []byte) {
		if p, valid := parse(data); valid {
			again, _ := parse(p.request())
			NewWithT(t).Expect(again).To(Equal(p))
		}
	})
}
