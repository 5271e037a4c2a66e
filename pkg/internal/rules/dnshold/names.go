package dnshold

import (
	"slices"
	"strings"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/policy"
)

const (
	// Older kernels take no greater offset.
	lastOffset = 255
	// Each wildcard costs a rule for each offset.
	mostWildcards = 32
)

func exactRules(hosts policy.Hosts, offset int) (rules []nft.Exprs) {
	for _, host := range hosts {
		if !strings.HasPrefix(host, "*") {
			rules = append(rules, nameRule(host, offset))
		}
	}
	return rules
}

func wildcardRules(hosts policy.Hosts) (rules []nft.Exprs) {
	const shortestLabel = 2
	for _, suffix := range suffixesOf(hosts) {
		for offset := udpHeader + dnsHeader + shortestLabel; offset <= lastOffset; offset++ {
			rules = append(rules, nameRule(suffix, offset))
		}
	}
	return rules
}

// suffixesOf returns what follows each "*.". While those are too many, the longest give way to their parents.
func suffixesOf(hosts policy.Hosts) (suffixes []string) {
	for _, host := range hosts {
		if suffix, isWildcard := strings.CutPrefix(host, "*."); isWildcard {
			suffixes = append(suffixes, suffix)
		}
	}
	depth := func(name string) int { return strings.Count(name, ".") }
	for len(suffixes) > mostWildcards {
		deepest := depth(slices.MaxFunc(suffixes, func(a, b string) int { return depth(a) - depth(b) }))
		for i, suffix := range suffixes {
			if depth(suffix) == deepest {
				_, suffixes[i], _ = strings.Cut(suffix, ".")
			}
		}
		slices.Sort(suffixes)
		suffixes = slices.Compact(suffixes)
	}
	return suffixes
}

// nameRule holds a packet that has the name at an offset, in any letter case. "" is the root.
func nameRule(name string, offset int) (rule nft.Exprs) {
	const register, caseBit = 16, 0x20
	var wire []byte
	for label := range strings.FieldsFuncSeq(name, func(r rune) bool { return r == '.' }) {
		wire = append(append(wire, byte(len(label))), label...)
	}
	for part := range slices.Chunk(append(wire, 0), register) {
		if offset > lastOffset {
			break
		}
		mask := slices.Repeat([]byte{0xff}, len(part))
		for i, c := range part {
			if 'a' <= c && c <= 'z' {
				mask[i], part[i] = mask[i]&^caseBit, c&^caseBit
			}
		}
		rule = transport(rule, offset, len(part)).Mask(mask).Equals(part...)
		offset += len(part)
	}
	return goTo(rule, "hold")
}
