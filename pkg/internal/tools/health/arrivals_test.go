package health

import (
	"encoding/hex"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

const (
	// TCP from 10.1.1.2 to 198.51.100.7:22, with one word of IP options.
	withOptions = "4600002c000040004006" + "0000" + "0a010102c6336407" + "01010100" + "c0000016"
	// UDP from 2001:db8::1 to [2001:db8::2]:53.
	overIPv6 = "6000000000081140" + "20010db8000000000000000000000001" + "20010db8000000000000000000000002" + "c0000035"
)

func packetOf(text string) []byte {
	packet, _ := hex.DecodeString(text)
	return packet
}

func TestFlowOf(t *testing.T) {
	g, addr := NewWithT(t), netip.MustParseAddr
	for text, want := range map[string]policy.Flow{
		withOptions: {Source: addr("10.1.1.2"), Destination: addr("198.51.100.7"), Protocol: policy.TCP, Port: 22},
		overIPv6:    {Source: addr("2001:db8::1"), Destination: addr("2001:db8::2"), Protocol: policy.UDP, Port: 53},

		withOptions[:12] + "00b9" + withOptions[16:]: {}, // a later fragment
		withOptions[:16] + "02" + withOptions[18:]:   {}, // a trace
		withOptions[:len(withOptions)-2]:             {},
	} {
		flow, valid := flowOf(packetOf(text))
		g.Expect(flow).To(Equal(want), text)
		g.Expect(valid).To(Equal(want != policy.Flow{}), text)
	}
}

func FuzzFlowOf(f *testing.F) {
	f.Add(packetOf(withOptions))
	f.Add(packetOf(overIPv6))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if flow, valid := flowOf(packet); valid && flow.Source.BitLen() != flow.Destination.BitLen() {
			t.Fatalf("%x gives %v", packet, flow)
		}
	})
}
