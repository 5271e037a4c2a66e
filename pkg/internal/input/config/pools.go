package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/policy"
)

const (
	keySticky = "sticky"

	maxPoolAddresses = 64
	// Each of a container's pools is a map of policy.PoolBuckets elements.
	maxPools = 64
)

// sources is the to and the sticky of an snat entry or a gateway's node.
type sources struct {
	// addresses is in order, so IPv4 comes first.
	addresses []netip.Addr
	sticky    Option[bool]
}

// readSources reads a to. Each word's addresses go to add, which is s.add or wraps that.
func (r *reader) readSources(f field, add func([]netip.Addr) error) error {
	return r.eachWord(f, func(_ field, word string) error {
		addrs, err := parseSources(word)
		if err != nil {
			return err
		}
		r.source.Ranges += len(addrs) - 1
		return add(addrs)
	})
}

// parseSources reads an address, or a prefix of which every address counts.
func parseSources(text string) ([]netip.Addr, error) {
	unusable := errors.New("use a unicast address such as 192.0.2.9, a list of them, or a prefix such as 192.0.2.8/30")
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		addr, err := parseSourceAddress(text)
		if err != nil {
			return nil, unusable
		}
		return []netip.Addr{addr}, nil
	}
	if prefix != prefix.Masked() {
		return nil, fmt.Errorf("it has host bits set; write %s for that one address, or a pool from its first address, as in 192.0.2.8/30", prefix.Addr())
	}
	var addrs []netip.Addr
	for addr := prefix.Addr(); prefix.Contains(addr); addr = addr.Next() {
		if len(addrs) == maxPoolAddresses {
			return nil, poolTooLarge()
		}
		if _, err := parseSourceAddress(addr.String()); err != nil {
			return nil, unusable
		}
		addrs = append(addrs, addr)
	}
	return addrs, nil
}

func poolTooLarge() error {
	return fmt.Errorf("a pool has at most %d addresses in each family, as a /26 or a /122 has; use fewer", maxPoolAddresses)
}

func givenTwice(addr netip.Addr) error {
	return fmt.Errorf("%s is given twice; give each address once", addr)
}

func (s *sources) add(addrs []netip.Addr) error {
	for _, addr := range addrs {
		at, isThere := slices.BinarySearchFunc(s.addresses, addr, netip.Addr.Compare)
		if isThere {
			return givenTwice(addr)
		}
		s.addresses = slices.Insert(s.addresses, at, addr)
	}
	if s.largestPool() > maxPoolAddresses {
		return poolTooLarge()
	}
	return nil
}

func (s *sources) byFamily() (ipv4, ipv6 []netip.Addr) {
	first6, _ := slices.BinarySearchFunc(s.addresses, netip.IPv6Unspecified(), netip.Addr.Compare)
	return s.addresses[:first6:first6], s.addresses[first6:]
}

// largestPool counts the addresses of the family that has more.
func (s *sources) largestPool() int {
	ipv4, ipv6 := s.byFamily()
	return max(len(ipv4), len(ipv6))
}

func (s *sources) isPool() bool { return s.largestPool() > 1 }

// rotates also warns of a sticky that has no pool to work on.
func (r *reader) rotates(item field, s *sources) bool {
	if s.sticky.Set && !s.isPool() {
		r.warn(r.At(item.node), item.key+".sticky has no effect: put it beside a \"to\" that has several addresses of one family")
	}
	return s.isPool() && !s.sticky.Or(true)
}

// readEntrySources reads an snat entry's to.
func (r *reader) readEntrySources(f field, s *sources) error {
	if f.null() {
		r.warn(r.At(f.node), f.key+" has no value, and is ignored")
		return nil
	}
	// One address is no range, and stored policies may be at the limit without it.
	r.source.Ranges--
	if err := r.readSources(f, s.add); err != nil || len(s.addresses) > 0 {
		return err
	}
	return invalid(r.At(f.node), f.key+" is empty", "give the source address, as in to: 192.0.2.9, or a pool of them")
}

// readNodeSources reads the to of a gateway's node. Release 0.2.0 took an empty one, and
// one address twice, and its stored policies must open.
func (r *reader) readNodeSources(f field, s *sources) error {
	var repeated netip.Addr
	err := r.readSources(f, func(addrs []netip.Addr) error {
		if len(addrs) == 1 && slices.Contains(s.addresses, addrs[0]) {
			repeated = addrs[0]
			return nil
		}
		return s.add(addrs)
	})
	switch at := r.At(f.keyNode); {
	case err != nil:
		return err
	case len(s.addresses) == 0:
		const problem, remedy = " is empty, so that node masquerades", "give its fixed address, or leave the key out"
		r.warn(at, f.key+problem+"; "+remedy)
		if !f.null() {
			r.flaw(invalid(at, f.key+problem, remedy))
		}
	case repeated.IsValid() && s.isPool():
		return badValue(at, f.key, repeated.String(), givenTwice(repeated).Error())
	case repeated.IsValid():
		r.flaw(badValue(at, f.key, repeated.String(), givenTwice(repeated).Error()))
	}
	return nil
}

func (r *reader) flaw(e *Error) {
	if len(r.source.Flaws) < maxWarnings {
		r.source.Flaws = append(r.source.Flaws, *e)
	}
}

// addEntry adds an entry once for each family of its to, with the destinations that it can match there.
func (r *reader) addEntry(entries *[]policy.SNAT, item field, entry policy.SNAT, s *sources) error {
	rotates := r.rotates(item, s)
	if len(s.addresses) == 0 {
		*entries = append(*entries, entry)
	}
	ipv4, ipv6 := s.byFamily()
	hasBoth := len(ipv4) > 0 && len(ipv6) > 0
	for _, addrs := range [...][]netip.Addr{ipv4, ipv6} {
		if len(addrs) == 0 {
			continue
		}
		own := entry
		if own.To = addrs[0]; len(addrs) > 1 {
			own.Pool = policy.Pool{Addresses: addrs, Rotates: rotates}
		}
		isForeign := func(p netip.Prefix) bool { return !isStandIn(p) && p.Addr().Is4() != own.To.Is4() }
		own.Destinations = slices.DeleteFunc(slices.Clone(entry.Destinations), isForeign)
		switch at := r.At(item.node); {
		case len(own.Destinations) == len(entry.Destinations):
		case own.Everywhere() && !hasBoth:
			return invalid(at, fmt.Sprintf("%s has no destination in the address family of %s", item.key, own.To),
				"write one entry for each family: IPv4 is never translated to IPv6, nor the reverse")
		case own.Everywhere():
			r.warn(at, fmt.Sprintf("%s has no destination in the address family of %s, so that is not used", item.key, own.To))
			continue
		case !hasBoth:
			r.warn(at, fmt.Sprintf("%s: destinations outside the address family of %s are ignored", item.key, own.To))
		}
		*entries = append(*entries, own)
	}
	// An entry takes more memory than its few words.
	return r.charge(item.node, 2*nodeCost)
}

// checkPools covers the network's policy and each workload's.
func checkPools(snat []policy.SNAT, workloads []Workload) error {
	shared, err := countPools(snat, nil)
	for i := 0; err == nil && i < len(workloads); i++ {
		_, err = countPools(workloads[i].SNAT, shared)
	}
	return err
}

// countPools adds the entries' pools to those that are known. Its error is at the first one too many.
func countPools(snat []policy.SNAT, known [][]netip.Addr) ([][]netip.Addr, error) {
	for _, entry := range snat {
		isSame := func(addrs []netip.Addr) bool { return slices.Equal(addrs, entry.Pool.Addresses) }
		if !entry.Pool.IsPlural() || slices.ContainsFunc(known, isSame) {
			continue
		}
		if len(known) == maxPools {
			return nil, invalid(entry.Origin, fmt.Sprintf("snat gives a container more than %d different pools", maxPools), "use fewer; entries may share one")
		}
		known = append(slices.Clip(known), entry.Pool.Addresses)
	}
	return known, nil
}

// showSources gives the value of a to, and a sticky that is not the default.
func showSources(addrs []netip.Addr, rotates bool) string {
	words := showAddresses(addrs)
	if rotates {
		return showList(words) + ", sticky: false"
	}
	return showList(words)
}
