package backend

import (
	"net/netip"

	"ip-masq/pkg/internal/rules/plan"
)

// Survey is what the back ends can do, and who else does source NAT.
type Survey struct {
	// NFTablesFault is empty if nftables can be used.
	NFTablesFault string
	// IPTables is the node's own iptables and ip6tables, as far as it has them.
	IPTables []OwnIPTables
	Rivals   []Rival
	// Unread holds an error for each table of others' that could not be read.
	Unread []error
}

// OwnIPTables is a program, whose Missing is nil if it could not be probed.
type OwnIPTables struct {
	Program
	NoNAT bool
}

// Rival is another program's rule that settles a flow's source NAT in its table.
type Rival struct {
	Where string
	// RuleSet is zero for a native nftables table.
	RuleSet RuleSet
	// Family is 0 for both.
	Family   plan.Family
	Priority int32
	// AheadOfUs is set if it comes before our first jump in the same table.
	AheadOfUs bool
	// Trail holds the names and comments on the way to it, which give its author away.
	Trail string

	Source, Destination netip.Prefix
	// NotSource holds the sources that it spares.
	NotSource      []netip.Prefix
	Accepts, IPsec bool
	// Remove is the shell command that deletes it.
	Remove string
}

// SourceNATPriority is the priority of iptables' POSTROUTING chain.
const SourceNATPriority = 100
