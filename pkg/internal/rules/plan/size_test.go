package plan

import (
	"fmt"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

// crowded has 64 ranges of toPorts, and snat entries that share some addresses.
func crowded(entries, addresses, interfaces int) *policy.Policy {
	p := policy.Default()
	for i := range entries {
		to := netip.AddrFrom4([4]byte{198, 18, byte(i % addresses >> 8), byte(i % addresses)})
		p.SNAT = append(p.SNAT, policy.SNAT{To: to, Protocol: policy.TCP, Ports: []policy.PortRange{{First: uint16(i + 1), Last: uint16(i + 1)}}})
	}
	for i := range uint16(64) {
		p.ToPorts = append(p.ToPorts, policy.PortRange{First: 2000 + 10*i, Last: 2005 + 10*i})
	}
	for i := range interfaces {
		p.Interfaces = append(p.Interfaces, fmt.Sprint("eth", i))
	}
	return &p
}

func TestInterfacesAddToTheKernelsWalk(t *testing.T) {
	var walked func(*Chain) int
	walked = func(c *Chain) int {
		if c == nil {
			return 0
		}
		rules := len(c.Rules)
		for _, r := range c.Rules {
			rules += walked(r.Chain)
		}
		return rules
	}
	withInterfaces := func(n int) int {
		return walked(Compile(crowded(20, 20, n), pod, Target{Family: IPv4}, &Sets{})[Early])
	}
	NewWithT(t).Expect(withInterfaces(100) - withInterfaces(1)).To(Equal(99))
}
