package config

import (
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
	maxToPorts    = 64
	maxFlowLogMiB = 1 << 20
)

// The limits that keep hostile input cheap. They leave room for any policy
// within the limits above.
const (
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
