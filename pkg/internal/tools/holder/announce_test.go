package holder

import (
	"testing"
	"time"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/linux/arp"
)

func TestOfTwoHoldersJustOneLetsGo(t *testing.T) {
	g := NewWithT(t)
	heard := func(mac byte, confirmed time.Time) claim {
		p := post{confirmed: confirmed, announcer: &arp.Conn{MAC: [6]byte{mac}}}
		// Ethernet pads a frame further.
		return claimIn(&arp.Packet{MAC: p.announcer.MAC, Padding: append(p.claim().padding(), 0, 0)})
	}
	foreign := claimIn(&arp.Packet{MAC: [6]byte{9}})
	bestFirst := []claim{foreign, heard(4, time.Now().Add(-time.Second)), heard(3, time.Now().Add(-time.Hour)), heard(1, time.Time{}), heard(2, time.Time{})}
	for i, a := range bestFirst {
		for j, b := range bestFirst {
			g.Expect(a.beats(b)).To(Equal(i < j), "%v against %v", a, b)
		}
	}
}
