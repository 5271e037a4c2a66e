package plan

import (
	"fmt"
	"net/netip"

	"ip-masq/pkg/policy"
)

// maxSNATPairs bounds the one part of a program that grows as a product. A NAT
// rule names an address and a range of ports together, so each pair of them
// costs a rule for each of three protocols: about 100,000 at the limit.
const maxSNATPairs = 32_000

// CheckSize refuses a policy whose program would be too large to load. It is
// quick, so call it before Compile.
func CheckSize(p *policy.Policy) error {
	if len(p.SNAT)*len(p.ToPorts) <= maxSNATPairs {
		return nil
	}
	addresses := map[netip.Addr]bool{}
	for _, entry := range p.SNAT {
		addresses[entry.To] = true
	}
	if pairs := len(addresses) * len(p.ToPorts); pairs > maxSNATPairs {
		return fmt.Errorf("snat has %d addresses and toPorts has %d ranges, which makes %d pairs; the limit is %d",
			len(addresses), len(p.ToPorts), pairs, maxSNATPairs)
	}
	return nil
}
