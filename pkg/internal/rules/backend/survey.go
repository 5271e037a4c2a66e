package backend

import (
	"net/netip"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// Survey is what the back ends can do, and what other programs' rules say.
type Survey struct {
	// NFTablesFault is empty if nftables can be used.
	NFTablesFault string
	// IPTables is the node's own iptables and ip6tables, as far as it has them.
	IPTables []OwnIPTables
	// Chains holds the base chains that can untrack or translate a forwarded packet, and the Closed ones.
	Chains []BaseChain
	// KubeProxy is set if its rules are here.
	KubeProxy bool
	// DNATTargets holds where DNAT rules lead, but for portmap's.
	DNATTargets []netip.Addr
	// Unread holds an error for each table of others' that could not be read.
	Unread []error
}

// OwnIPTables is a program, whose Missing is nil if it could not be probed.
type OwnIPTables struct {
	Program
	NoNAT bool
}

// Stage is what a base chain is for.
type Stage uint8

// The stages.
const (
	BeforeConntrack Stage = iota
	SourceNAT
	// Closed is iptables' FORWARD, if its policy is to drop.
	Closed
)

// SourceNATPriority is the priority of iptables' POSTROUTING chain.
const SourceNATPriority = 100

// BaseChain is a hooked chain of another program's, and all that it leads to.
type BaseChain struct {
	Name  string
	Stage Stage
	// Table is as iptables' -t or nft names it. Where is for messages.
	Table, Where string
	// RuleSet and Command, which is iptables' name, are zero for a native table.
	RuleSet RuleSet
	Command string
	// Family is 0 for both.
	Family   plan.Family
	Priority int32
	// Rules holds the rules by chain, without ours.
	Rules map[string][]OtherRule
}

// OtherRule is another program's rule.
type OtherRule struct {
	nft.Summary
	Comment string
	// AheadOfUs is set if it comes before our first jump in the same chain.
	AheadOfUs bool
	// Number is its place in an iptables chain, from 1, or its handle.
	Number uint64
	// Remove is the shell command that deletes it.
	Remove string
}

// These describe a rule, whichever back end it is in.
type (
	Effect = nft.Effect
	Bits   = nft.Bits
)

// The effects that matter to a container's way out.
const (
	Accepts     = nft.Accepts
	Jumps       = nft.Jumps
	Masquerades = nft.Masquerades
	SNATs       = nft.SNATs
	NetMaps     = nft.NetMaps
	Untracks    = nft.Untracks
	Delegates   = nft.Delegates
)
