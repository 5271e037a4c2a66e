package tracer

import (
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/policy"
)

// Public returns an address that every masquerader takes for a public one. It
// is in a range of AS112, whose purpose is to sink stray packets (RFC 7535).
func Public(from netip.Addr) netip.Addr {
	if from.Is4() {
		return netip.MustParseAddr("192.31.196.1")
	}
	return netip.MustParseAddr("2001:4:112::1")
}

// OthersTranslate reports whether another program gives a container's range a new
// source on its way to Public. For as long as NAT looks at the packet, its source
// is a decoy: an address of that range that no container has. So the packet passes
// our own rules, and any others that are for single addresses.
func OthersTranslate(origin Origin, from, decoy netip.Addr, patience time.Duration) (bool, error) {
	const https = 443
	p := newPacket(policy.Flow{Source: from, Destination: Public(from), Protocol: policy.TCP, Port: https}, patience)
	p.decoy = decoy
	j, err := p.trace(origin)
	if err == nil && j.Reached != Left {
		err = fmt.Errorf("a packet from %s to %s did not get past the node's routing and filters", from, p.to.Addr())
	}
	return err == nil && j.Source.Addr() != decoy, err
}

const disguisePrefix = "disguise_"

// addDisguise leaves the checksums alone, as nothing checks them after conntrack.
func (p packet) addDisguise(b *nft.Batch) {
	const steering = -90
	family, offset := byte(unix.NFPROTO_IPV4), uint32(12)
	if p.decoy.Is6() {
		family, offset = unix.NFPROTO_IPV6, 8
	}
	as := func(source netip.Addr) nft.Exprs {
		return p.match().Meta(unix.NFT_META_NFPROTO).Equals(family).Address(source).
			StorePayload(unix.NFT_PAYLOAD_NETWORK_HEADER, offset, uint32(source.BitLen()/8))
	}
	addChain(b, disguisePrefix+"steering", unix.NF_INET_PRE_ROUTING, steering-1, as(p.decoy))
	addChain(b, disguisePrefix+"routing", unix.NF_INET_PRE_ROUTING, steering+1, as(p.from.Addr()))
	addChain(b, disguisePrefix+"nat", unix.NF_INET_POST_ROUTING, beforeSourceNAT-1, as(p.decoy))
}

func limitHops(fd, domain int) error {
	if domain == unix.AF_INET {
		return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TTL, LastHops)
	}
	return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, LastHops)
}
