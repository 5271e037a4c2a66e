package learner

import (
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"ip-masq/pkg/internal/input/dns"
	"ip-masq/pkg/internal/linux/links"
)

// trust is the resolvers that teach every container.
type trust struct {
	pod []netip.Addr
	// known is as it was at read.
	known map[netip.Addr]bool
	read  time.Time
}

// has looks again soon for a stranger: the node may just have been given another resolver.
func (t *trust) has(addr netip.Addr, now time.Time) bool {
	const forKnown, forStranger = 10 * time.Second, 100 * time.Millisecond
	if age := now.Sub(t.read); age > forKnown || !t.known[addr] && age > forStranger {
		t.known = map[netip.Addr]bool{}
		for _, trusted := range slices.Concat(nodeResolvers(), t.pod, ownAddresses()) {
			t.known[trusted.WithZone("")] = true
		}
		t.read = time.Now()
	}
	return t.known[addr]
}

func nodeResolvers() []netip.Addr { return dns.Nameservers(dns.ResolvConf, dns.UpstreamResolvConf) }

// ownAddresses leaves out those of Services, which IPVS makes local although any tenant can have one.
func ownAddresses() (own []netip.Addr) {
	services := links.Find("kube-ipvs0")
	all, _ := netlink.AddrList(nil, netlink.FAMILY_ALL) // one that was interrupted has most of them
	for _, a := range all {
		if addr, ok := netipx.FromStdIP(a.IP); ok && uint32(a.LinkIndex) != services.Index {
			own = append(own, addr)
		}
	}
	return own
}
