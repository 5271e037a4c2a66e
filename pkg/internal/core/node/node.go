// Package node is the verbs and sync. Each takes the node lock, edits the records,
// and has converge make the kernel follow them.
package node

import (
	"errors"
	"log/slog"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/records"
)

// Node is the node whose records are in one dataDir. It is not for concurrent use.
type Node struct {
	host   inventory.Host
	waiter pods.Waiter
	// Doubts is set by a watcher, which keeps it from one sync to the next.
	Doubts    served.Doubts
	sightings ruleset.Sightings
}

// Open returns the node for a command. It touches nothing. log gets what no logFile does.
func Open(dataDir string, log *slog.Logger) *Node {
	return On(inventory.NewHost(dataDir, logging.ForCommand(log)))
}

// On returns the node of any host.
func On(host inventory.Host) *Node { return &Node{host: host, sightings: ruleset.Sightings{}} }

// Host returns the node's files and kernel.
func (n *Node) Host() inventory.Host { return n.host }

// Inventory returns what the node holds now.
func (n *Node) Inventory() (*inventory.Snapshot, error) { return inventory.On(n.host) }

// Drift names each way in which the kernel now differs from a live record.
func (n *Node) Drift(r *records.Record) (faults []string, err error) {
	err = n.Read(func(v *View) error {
		faults, err = v.Faults(r)
		return err
	})
	return faults, err
}

// LooksFlushed reports, cheaply enough to poll, whether the kernel has lost our rules. It takes
// the lock only to confirm that: a call under way looks the same, and a needless sync would hold up the next.
func (n *Node) LooksFlushed() (flushed bool) {
	look := func(v *View) error {
		flushed = v.Paths.LookLost() || v.Rules.LookFlushed(n.sightings) || v.Guard.LooksFlushed() || v.Hosts.LooksFlushed()
		return nil
	}
	// The next sync tells of an error.
	if n.Peek(look) == nil && flushed {
		_ = n.Read(look)
	}
	return flushed
}

// AnyBehind reports whether the cluster has news for a live container. It takes the
// lock, and so sees an ADD that read the labels just before they changed.
func (n *Node) AnyBehind() (bool, error) {
	var live []*records.Record
	err := n.Read(func(v *View) error {
		all, _, err := v.All()
		live = v.Liveness.Live(all)
		return err
	})
	return pods.AnyBehind(n.host.Revisions, live), err
}

// Busy reports whether err is a wait for a lock that ran out.
func Busy(err error) bool { return errors.Is(err, nodelock.ErrBusy) || errors.Is(err, backend.ErrBusy) }
