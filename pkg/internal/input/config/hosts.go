package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/policy"
)

const (
	keyHosts     = "hosts"
	keyResolvers = "resolvers"

	maxHosts     = 1_000
	maxResolvers = 64
)

func tooManyHosts(at policy.Origin) *Error {
	return invalid(at, fmt.Sprintf("more than %d names in hosts", maxHosts), `join names under a wildcard, such as "*.partner.example"`)
}

func (r *reader) readHosts(f field) (hosts policy.Hosts, err error) {
	err = r.eachItem(f, func(item field) error {
		err := r.eachWord(item, func(_ field, word string) error {
			host, err := parseHost(word)
			hosts = append(hosts, host)
			r.source.Hosts++
			return err
		})
		if err == nil && r.source.Hosts > maxHosts {
			return tooManyHosts(r.At(item.node))
		}
		return err
	})
	slices.Sort(hosts)
	return slices.Compact(hosts), err
}

// checkHosts is for an entry that has the key.
func checkHosts(at policy.Origin, key string, entry policy.SNAT) error {
	switch {
	case entry.Everywhere():
		return invalid(at, key+".hosts is empty", "list the names, or leave the key out to match every destination")
	case entry.Gateway != "" && len(entry.Hosts) > 0 && len(entry.Ports) == 0:
		return invalid(at, key+" has a gateway and hosts, but no ports", "add protocol and ports: a gateway never sees the names, so it admits any destination on those")
	}
	return nil
}

func parseHost(text string) (string, error) {
	rest, isWildcard := strings.CutPrefix(text, "*.")
	if strings.Contains(rest, "*") || rest == "" {
		return "", errors.New(`put * only at the start and before a dot, as in "*.partner.example"`)
	}
	if _, _, err := parseRange(rest); err == nil {
		return "", errors.New("put addresses and ranges in destinations")
	}
	name, err := ParseName(rest)
	if isWildcard {
		name = "*." + name
	}
	return name, err
}

// ParseName reads a host name, and returns it in lower case with no final dot.
func ParseName(text string) (string, error) {
	const longest, longestLabel = 253, 63
	name := strings.TrimSuffix(text, ".")
	switch {
	case strings.ContainsAny(name, "/:@"):
		return "", errors.New("use the name alone, such as sftp.partner.example, with no scheme, port or path; a port goes in ports")
	case strings.ContainsFunc(name, func(r rune) bool { return r > '~' }):
		return "", errors.New("use the name's ASCII form, in which such a label starts with xn--")
	}
	name = strings.ToLower(name)
	labels := strings.Split(name, ".")
	isBad := func(label string) bool {
		return label == "" || len(label) > longestLabel || strings.Trim(label, "-") != label || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789_-") != ""
	}
	// What ends in a number is a mistyped address.
	if len(name) > longest || slices.ContainsFunc(labels, isBad) || strings.Trim(labels[len(labels)-1], "0123456789") == "" {
		return "", errors.New("use a name such as sftp.partner.example: at most 253 characters, in labels of at most 63 letters, digits, _ and inner hyphens")
	}
	return name, nil
}

// isHostName tells a name from a mistyped range or word.
func isHostName(text string) bool {
	_, err := ParseName(strings.TrimPrefix(text, "*."))
	return err == nil && strings.Contains(text, ".")
}

func (r *reader) readResolvers(f field) error {
	return r.eachWord(f, func(item field, word string) error {
		addr, err := parseSourceAddress(word)
		r.source.Resolvers = append(r.source.Resolvers, addr)
		r.noteWritten(f.key, r.At(item.node))
		switch {
		case err != nil:
			return errors.New("use a resolver's address with no port, such as 10.50.0.53; the node's own addresses are trusted already")
		case len(r.source.Resolvers) > maxResolvers:
			return fmt.Errorf("list at most %d resolvers", maxResolvers)
		}
		return nil
	})
}

func showAddresses(addrs []netip.Addr) (items []string) {
	for _, addr := range addrs {
		items = append(items, addr.String())
	}
	return items
}

// showHosts quotes a wildcard, which YAML would take for an alias.
func showHosts(hosts policy.Hosts) string {
	items := slices.Clone(hosts)
	for i, host := range items {
		if strings.HasPrefix(host, "*") {
			items[i] = `"` + host + `"`
		}
	}
	return showList(items)
}

// Hosts returns every name that an snat entry lists.
func (s *Settings) Hosts() policy.Hosts { return policy.JoinHosts(slices.Collect(s.SNATEntries())) }

// withEveryHost makes each destination count as one that was learnt for all the policy's names.
func withEveryHost(p policy.Policy) policy.Policy {
	if all := policy.JoinHosts(p.SNAT); len(all) > 0 {
		p.NamesOf = func(netip.Addr) []string { return all }
	}
	return p
}
