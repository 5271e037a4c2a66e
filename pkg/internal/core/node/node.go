// Package node is the verbs and sync, each a short script under the node lock.
package node

import (
	"errors"
	"log/slog"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/nodelock"
)

// Node is the node whose records are in one dataDir. It is not for concurrent use.
type Node struct {
	host   session.Host
	waiter pods.Waiter
	// Doubts is set by a watcher, which keeps it from one sync to the next.
	Doubts    served.Doubts
	sightings ruleset.Sightings
}

// Open returns the node for a command. It touches nothing. log gets what no logFile does.
func Open(dataDir string, log *slog.Logger) *Node {
	return On(session.NewHost(dataDir, logging.ForCommand(log)))
}

// On returns the node of any host.
func On(host session.Host) *Node { return &Node{host: host, sightings: ruleset.Sightings{}} }

// Host returns the node's files and kernel.
func (n *Node) Host() session.Host { return n.host }

// Inventory returns what the node holds now.
func (n *Node) Inventory() (*inventory.Snapshot, error) { return inventory.On(n.host) }

// Busy reports whether err is a wait for a lock that ran out.
func Busy(err error) bool { return errors.Is(err, nodelock.ErrBusy) || errors.Is(err, backend.ErrBusy) }
