package guard

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nft"
)

// contents holds elements by the name of their set.
type contents map[string][]nft.Element

// severalAttachments is the comment of a container whose attachments share elements.
const severalAttachments = "several attachments"

// contents may name an element twice.
func (d Desired) contents() contents {
	containers := map[string][]Attachment{}
	for _, a := range d {
		containers[a.Container] = append(containers[a.Container], a)
	}
	c, snat := contents{}, map[netip.Addr]bool{}
	for _, a := range d {
		for _, addr := range a.SNAT {
			snat[addr] = true
		}
	}
	c.addSNAT(slices.Collect(maps.Keys(snat)))
	for _, attachments := range containers {
		c.addContainer(attachments...)
	}
	return c
}

// addContainer adds the elements that are one container's alone.
func (c contents) addContainer(attachments ...Attachment) {
	entry := attachments[0].entry()
	if len(attachments) > 1 {
		entry.Comment = severalAttachments
	}
	c[containerSet] = append(c[containerSet], entry)
	var addresses []netip.Addr
	for _, a := range attachments {
		addresses = append(addresses, a.Addresses...)
		if a.Guarded {
			c.addGuarded(a.Addresses)
		}
	}
	for _, a := range attachments {
		c.addVeth(a.Veth, addresses)
	}
}

func (c contents) addGuarded(addresses []netip.Addr) {
	for _, addr := range addresses {
		set := versionOf(addr).guardedSet
		c[set] = append(c[set], nft.Element{Key: string(addr.AsSlice())})
	}
}

// addSNAT uses sets of their own, so that such an address outlasts a container that has it too.
func (c contents) addSNAT(addresses []netip.Addr) {
	for _, addr := range addresses {
		set := versionOf(addr).snatSet
		c[set] = append(c[set], nft.Element{Key: string(addr.AsSlice())})
	}
}

func (c contents) addVeth(veth string, own []netip.Addr) {
	if veth == "" {
		return
	}
	c[vethSet] = append(c[vethSet], nft.Element{Key: nameKey(veth)})
	for _, addr := range own {
		set := versionOf(addr).ownSet
		c[set] = append(c[set], nft.Element{Key: nameKey(veth) + string(addr.AsSlice())})
	}
}

// entry is the attachment's element of containerSet. Its comment is the same for
// all attachments that need the same of the tables, besides their own elements.
func (a Attachment) entry() nft.Element {
	const digits = unix.IFNAMSIZ - 1
	shared := fmt.Append(nil, a.Guarded)
	for _, addr := range a.SNAT {
		shared = append(addr.AppendTo(shared), ' ')
	}
	return nft.Element{Key: nameKey(names.Hash([]byte(a.Container), digits)), Comment: names.Hash(shared, digits)}
}

func versionOf(addr netip.Addr) version {
	if addr.Is4() {
		return versions()[0]
	}
	return versions()[1]
}

func nameKey(name string) string {
	var key [unix.IFNAMSIZ]byte
	copy(key[:], name)
	return string(key[:])
}

// describe returns an element as nft lists it.
func describe(s nft.Set, e nft.Element) string {
	if s.KeyType == typeIPv4 || s.KeyType == typeIPv6 {
		return e.Addr().String()
	}
	name := strings.TrimRight(e.Key[:unix.IFNAMSIZ], "\x00")
	if addr, ok := netip.AddrFromSlice([]byte(e.Key[unix.IFNAMSIZ:])); ok {
		return name + " . " + addr.String()
	}
	return name
}

// without returns, once each, those of some elements that are not among others.
func without(some, others []nft.Element) (rest []nft.Element) {
	seen := make(map[nft.Element]bool, len(others))
	for _, e := range others {
		seen[e] = true
	}
	for _, e := range some {
		if !seen[e] {
			rest = append(rest, e)
			seen[e] = true
		}
	}
	return rest
}
