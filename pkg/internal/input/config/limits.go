package config

import (
	"bytes"
	"fmt"

	"ip-masq/pkg/policy"
)

// The limits that users are told of.
const (
	// MaxBytes bounds a network's conflist entry and policy files together.
	MaxBytes         = 8 << 20
	maxRanges        = 100_000
	maxRequestRanges = 1_000
	maxFiles         = 1_000
	// Each of toPorts' ranges costs a rule for every protocol and snat entry.
	maxToPorts = 64
)

// The limits that keep hostile input cheap. They leave room for any policy
// within the limits above.
const (
	maxElements = 300_000
	maxDepth    = 32
	maxWarnings = 100
	// Reading a value costs its length plus nodeCost, each time that an alias
	// leads to it. Starting a parser, or looking for a misspelling, costs slowCost.
	nodeCost = 32
	slowCost = 2048
	maxCost  = 3 * MaxBytes
)

func tooLarge(at policy.Origin) *Error {
	return invalid(at, fmt.Sprintf("the configuration is larger than %d MiB", MaxBytes>>20), "shorten it, or remove files that are not policy")
}

func tooManyRanges(at policy.Origin) *Error {
	return invalid(at, fmt.Sprintf("more than %d ranges", maxRanges), "join neighbouring ranges into wider ones")
}

func tooDeep(at policy.Origin) *Error {
	return invalid(at, fmt.Sprintf("nested more than %d levels deep", maxDepth), "remove the nesting, or the alias that refers to itself")
}

// countElements estimates from above how many entries a parser would make of
// text. The YAML library has no limit of its own, and spends about 200 bytes
// on an entry that takes two to write.
func countElements(text []byte) int {
	count, inComment := bytes.Count(text, []byte("! ")), 0
	blank := func(i int) bool { return i < 0 || i >= len(text) || text[i] <= ' ' || text[i] > '~' }
	commented := false
	for i, c := range text {
		switch c {
		case '\n', '\r':
			commented, inComment = false, 0
		case '"', '\'', 0x85, 0xa8, 0xa9:
			// What looked like a comment may have been inside a string, or may
			// end here in one of YAML's Unicode line breaks.
			count += inComment
			commented, inComment = false, 0
		case '#':
			commented = commented || i == 0 || text[i-1] == ' ' || text[i-1] == '\n'
		case ':', '-', ',', '[', '{', '?':
			joined := c == '-' || c == ':' && i > 0 && bytes.IndexByte([]byte(`"']},[ `), text[i-1]) < 0
			switch {
			case joined && !blank(i+1):
			case commented:
				inComment++
			default:
				count++
			}
		}
	}
	return count
}
