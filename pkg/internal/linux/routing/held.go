package routing

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// heldMetric tells a floating address that we have put on a link from all of the node's own.
// It has no route, so the metric does nothing else.
const heldMetric = FirstTable

// LinkAddress is one of the node's addresses.
type LinkAddress struct {
	Prefix netip.Prefix
	Link   int
	// Held is set for one that Hold has added.
	Held bool
}

// LinkAddresses is all of the node's, of both families.
type LinkAddresses []LinkAddress

// ListAddresses asks the kernel.
func ListAddresses() (all LinkAddresses, err error) {
	s, err := open()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	replies, err := s.ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, nl.NewIfAddrmsg(unix.AF_UNSPEC).Serialize(), nil)
	if err != nil {
		return nil, fmt.Errorf("listing the node's addresses: %w", err)
	}
	for _, m := range replies {
		header, rest := nl.DeserializeIfAddrmsg(m), attrs(m[unix.SizeofIfAddrmsg:])
		addr := address(rest.Get(unix.IFA_LOCAL))
		if !addr.IsValid() {
			addr = address(rest.Get(unix.IFA_ADDRESS))
		}
		prefix := netip.PrefixFrom(addr, int(header.Prefixlen))
		all = append(all, LinkAddress{prefix, int(header.Index), prefix.IsSingleIP() && number(rest.Get(unix.IFA_RT_PRIORITY)) == heldMetric})
	}
	return all, nil
}

// Held returns an address that Hold has added.
func (all LinkAddresses) Held(addr netip.Addr) (held LinkAddress, found bool) {
	if i := slices.IndexFunc(all, func(a LinkAddress) bool { return a.Held && a.Prefix.Addr() == addr }); i >= 0 {
		return all[i], true
	}
	return held, false
}

// IsOwn reports whether the node has an address from anything but Hold.
func (all LinkAddresses) IsOwn(addr netip.Addr) bool {
	return slices.ContainsFunc(all, func(a LinkAddress) bool { return !a.Held && a.Prefix.Addr() == addr })
}

// LinkFor returns the link with the narrowest subnet that contains an address, or why the node cannot hold it.
func (all LinkAddresses) LinkFor(addr netip.Addr) (link int, err error) {
	if all.IsOwn(addr) {
		return 0, fmt.Errorf("%s is this node's own address", addr)
	}
	bits := -1
	for _, a := range all {
		if !a.Held && a.Prefix.Contains(addr) && a.Prefix.Bits() > bits {
			link, bits = a.Link, a.Prefix.Bits()
		}
	}
	if link == 0 {
		return 0, fmt.Errorf("no link of this node has a subnet that contains %s", addr)
	}
	return link, nil
}

func (a LinkAddress) message() (header []byte, rest attrs) {
	m := nl.NewIfAddrmsg(int(familyOf(a.Prefix.Addr())))
	m.Index, m.Prefixlen = uint32(a.Link), uint8(a.Prefix.Bits())
	return m.Serialize(), attrs{}.Put(unix.IFA_LOCAL, a.Prefix.Addr().AsSlice()).Put(unix.IFA_ADDRESS, a.Prefix.Addr().AsSlice())
}

// Hold puts an address on a link in such a way that the node never chooses it as a source:
// with no subnet, and in IPv6 as deprecated.
func Hold(addr netip.Addr, link int) error {
	s, err := open()
	if err != nil {
		return err
	}
	defer s.Close()
	header, rest := LinkAddress{Prefix: netip.PrefixFrom(addr, addr.BitLen()), Link: link}.message()
	rest = putNumber(rest, unix.IFA_RT_PRIORITY, heldMetric)
	if addr.Is6() {
		lifetimes := nl.IfaCacheInfo{IfaCacheinfo: unix.IfaCacheinfo{Valid: math.MaxUint32}}
		rest = putNumber(rest, unix.IFA_FLAGS, unix.IFA_F_NODAD|unix.IFA_F_NOPREFIXROUTE).Put(unix.IFA_CACHEINFO, lifetimes.Serialize())
	}
	if _, err := s.ask(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK, header, rest); err != nil {
		return fmt.Errorf("adding the floating address %s: %w", addr, err)
	}
	return nil
}

// Release removes some of the addresses that Hold has added, and never another.
func Release(which func(netip.Addr) bool) error {
	all, err := ListAddresses()
	if err != nil {
		return err
	}
	s, err := open()
	if err != nil {
		return err
	}
	defer s.Close()
	for _, a := range all {
		if !a.Held || !which(a.Prefix.Addr()) {
			continue
		}
		header, rest := a.message()
		if failure := s.change(unix.RTM_DELADDR, header, rest); failure != nil && !errors.Is(failure, unix.EADDRNOTAVAIL) {
			err = errors.Join(err, fmt.Errorf("removing the floating address %s: %w", a.Prefix.Addr(), failure))
		}
	}
	return err
}
