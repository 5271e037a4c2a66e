package config

import (
	"cmp"
	"errors"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"ip-masq/pkg/policy"
)

// The parsers in this file read one value. The text of their errors is the
// remedy; the caller adds the key, the value and the place.

// parseRange returns the masked ranges that one list item stands for, and
// whether masking changed it.
func parseRange(text string) (prefixes []netip.Prefix, hadHostBits bool, err error) {
	if named := namedRanges(text); named != nil {
		return named, false, nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		addr, addrErr := netip.ParseAddr(text)
		switch {
		case strings.Contains(text, "${") || strings.Contains(text, "{{"):
			return nil, false, errors.New("nothing is expanded here: fill in the template, with a range such as 10.0.0.0/8")
		case addrErr != nil && isHostName(text):
			return nil, false, errors.New("use a range such as 10.0.0.0/8; a host name goes in an snat entry's hosts")
		case addrErr != nil:
			return nil, false, errors.New("use a range such as 10.0.0.0/8, an address, rfc1918, reserved, " + podsName + " or " + nodesName)
		case addr.Zone() != "":
			return nil, false, errors.New("leave out the zone, from the % on")
		}
		prefix = netip.PrefixFrom(addr, addr.BitLen())
	}
	if prefix.Addr().Is4In6() {
		return nil, false, errors.New("write IPv4 without ::ffff: before it")
	}
	return []netip.Prefix{prefix.Masked()}, prefix != prefix.Masked(), nil
}

func namedRanges(word string) []netip.Prefix {
	var ranges string
	switch strings.ToLower(word) {
	case podsName:
		return []netip.Prefix{podsStandIn}
	case nodesName:
		return []netip.Prefix{nodesStandIn}
	case "rfc1918":
		ranges = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16"
	case "reserved":
		ranges = "100.64.0.0/10 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4"
	}
	var prefixes []netip.Prefix
	for text := range strings.FieldsSeq(ranges) {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	return prefixes
}

func parseSourceAddress(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if prefix, prefixErr := netip.ParsePrefix(text); prefixErr == nil && prefix.IsSingleIP() {
		addr, err = prefix.Addr(), nil
	}
	if err != nil || addr.Is4In6() || addr.Zone() != "" || !addr.IsGlobalUnicast() && !addr.IsLinkLocalUnicast() {
		return netip.Addr{}, errors.New("use one unicast address, such as 192.0.2.9")
	}
	return addr, nil
}

// wholeNumber drops the ".0" of tools that know only floating point.
func wholeNumber(text string) string { return strings.TrimSuffix(strings.TrimSpace(text), ".0") }

func parsePortRange(text string) (policy.PortRange, error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(wholeNumber(from), 10, 16)
	last, lastErr := strconv.ParseUint(wholeNumber(to), 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || first > last {
		return policy.PortRange{}, errors.New("use a port from 1 to 65535, or a rising range such as 8000-8100")
	}
	return policy.PortRange{First: uint16(first), Last: uint16(last)}, nil
}

// joinPortRanges sorts ranges and joins those that overlap or touch.
func joinPortRanges(ranges []policy.PortRange) []policy.PortRange {
	slices.SortFunc(ranges, func(a, b policy.PortRange) int { return cmp.Compare(a.First, b.First) })
	var joined []policy.PortRange
	for _, r := range ranges {
		if end := len(joined) - 1; end >= 0 && r.First-1 <= joined[end].Last {
			joined[end].Last = max(joined[end].Last, r.Last)
		} else {
			joined = append(joined, r)
		}
	}
	return joined
}

// ParseProtocol reads the name of a protocol that has ports.
func ParseProtocol(text string) (policy.Protocol, error) {
	switch strings.ToLower(text) {
	case "tcp":
		return policy.TCP, nil
	case "udp":
		return policy.UDP, nil
	case "sctp":
		return policy.SCTP, nil
	}
	return 0, errors.New("use tcp, udp or sctp")
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "y", "on", "1":
		return true, nil
	case "false", "no", "n", "off", "0":
		return false, nil
	}
	return false, errors.New("use true or false")
}

// parseInterface is strict because names end up in iptables-restore's input.
func parseInterface(text string) (string, error) {
	const longest = 15 // IFNAMSIZ less the NUL; iptables counts the wildcard too
	name, wildcard := text, ""
	if strings.HasSuffix(text, "*") || strings.HasSuffix(text, "+") {
		name, wildcard = text[:len(text)-1], "*"
	}
	foreign := func(r rune) bool {
		return r > unicode.MaxASCII || !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_.-", r)
	}
	if text == "" || len(text) > longest || text[0] == '-' || text == "." || text == ".." || strings.ContainsFunc(name, foreign) {
		return "", errors.New("use a name such as eth0 or ens*: at most 15 letters, digits and _.- with * only at the end")
	}
	return name + wildcard, nil
}

// ParseMark reads a packet mark or a mask for one.
func ParseMark(text string) (uint32, error) {
	digits, base := wholeNumber(text), 10
	if hex, isHex := strings.CutPrefix(strings.ToLower(text), "0x"); isHex {
		digits, base = hex, 16
	}
	mark, err := strconv.ParseUint(digits, base, 32)
	mayBeOctal := base == 10 && mark != 0 && text[0] == '0'
	if err != nil || mayBeOctal {
		return 0, errors.New(`use a 32-bit mask such as "0x6000", or a decimal number with no leading zero`)
	}
	return uint32(mark), nil
}

func parseInterval(text string) (time.Duration, error) {
	interval, err := time.ParseDuration(strings.ToLower(text))
	if err != nil || interval <= 0 {
		return 0, errors.New("use a time with its unit, such as 60s or 5m")
	}
	return interval, nil
}

func parsePath(text string) (string, error) {
	if !filepath.IsAbs(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return "", errors.New("use an absolute path: a plugin's working folder is the runtime's")
	}
	return filepath.Clean(text), nil
}

func parseMiB(text string) (int, error) {
	size, err := strconv.Atoi(wholeNumber(text))
	if err != nil || size < 1 || size > maxFlowLogMiB {
		return 0, errors.New("use a whole number of MiB from 1 to " + strconv.Itoa(maxFlowLogMiB) + ", with no unit")
	}
	return size, nil
}

func parseLogLevel(text string) (slog.Level, error) {
	switch strings.ToLower(text) {
	case "debug":
		return slog.LevelDebug, nil
	case "info":
		return slog.LevelInfo, nil
	case "warn", "warning":
		return slog.LevelWarn, nil
	case "error":
		return slog.LevelError, nil
	}
	return slog.LevelInfo, errors.New("use debug, info, warn or error")
}

func parseBackend(text string) (string, error) {
	switch word := strings.ToLower(text); word {
	case auto, "nftables", "iptables", "iptables-legacy", "iptables-nft":
		return word, nil
	}
	return "", errors.New("use auto, nftables, iptables, iptables-legacy or iptables-nft")
}

// parseComments takes booleans too: YAML tools turn on and off into them.
func parseComments(text string) (string, error) {
	on, err := parseBool(text)
	switch {
	case strings.EqualFold(text, auto):
		return auto, nil
	case err != nil:
		return "", errors.New("use auto, on or off")
	case on:
		return "on", nil
	}
	return "off", nil
}

// parseAutoOrBool returns "auto", "true" or "false".
func parseAutoOrBool(text string) (string, error) {
	if strings.EqualFold(text, auto) {
		return auto, nil
	}
	on, err := parseBool(text)
	if err != nil {
		return "", errors.New("use true, false or auto")
	}
	return strconv.FormatBool(on), nil
}

func parseGuard(text string) (Guard, error) {
	word, err := parseAutoOrBool(text)
	return Guard(word), err
}
