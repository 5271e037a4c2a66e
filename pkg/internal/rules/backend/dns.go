package backend

import (
	"net/netip"
	"time"

	"ip-masq/pkg/policy"
)

// DNS is the tables that hold resolvers' replies for the watcher, which learns the addresses of hosts from them.
type DNS interface {
	// Queueing finds out how the kernel can hold a packet. It leaves no trace.
	Queueing() (Queueing, error)
	Present() (bool, error)
	// LooksWhole is cheap enough to poll, and misses some damage.
	LooksWhole(DNSStamp) bool
	// Add gives whole tables some more askers, and lists nothing that grows with the node.
	Add(askers []Asker) error
	// Diff names each way in which the kernel differs from a stamp, or lacks one of the askers.
	Diff(s DNSStamp, askers []Asker) ([]string, error)
	// Apply makes the kernel agree. A goal with no askers removes the tables.
	Apply(DNSGoal) (DNSStamp, error)
	// Watcher says what the reader of the queue is doing.
	Watcher() WatcherState
}

// Queueing is a way to hold packets. It is "" for a kernel that has none.
type Queueing string

// The ways. iptables' target cannot hold what only crosses a bridge.
const (
	NativeQueue Queueing = "nft_queue"
	TargetQueue Queueing = "xt_NFQUEUE"
)

// WatcherState is that of the process which reads the queue.
type WatcherState uint8

// The states. A watcher is Silent if it hangs, and while there are no tables for it to show itself in.
const (
	NoWatcher WatcherState = iota
	Silent
	Alive
)

// DNSGoal is what the tables should hold.
type DNSGoal struct {
	Hosts    policy.Hosts
	Askers   []Asker
	Queueing Queueing
}

// Asker is an address of a container whose policy has hosts.
type Asker struct {
	Addr netip.Addr
	// Bridged is set if its neighbours' replies reach it without meeting the node's IP rules.
	Bridged bool
}

// DNSStamp describes the tables as they were written. It is zero while there are none.
type DNSStamp struct {
	// Content is a hash of their rules, and Rules the number of those in the inet table.
	Content string `json:"content,omitempty"`
	Rules   int    `json:"rules,omitempty"`
	// BridgeRules is 0 if there is no bridge table.
	BridgeRules int `json:"bridgeRules,omitempty"`
	// Lists holds a hash of each container's hosts that the rules are known to cover.
	Lists []string `json:"lists,omitempty"`
}

// Learnt is an address that belongs in a learnt set.
type Learnt struct {
	Addr  netip.Addr
	Since time.Time
}
