// Package node carries out each operation on a node: it takes the lock, keeps
// the records, and brings the kernel into line with them.
package node

import (
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Node is the node whose records are in one dataDir. It is not for concurrent use.
type Node struct {
	store     records.Store
	revisions revisions.Store
	log       *slog.Logger
	// loaded caches revisions by ID. An ID is a digest, so none goes stale.
	loaded map[string]*revisions.Revision
}

// Open returns the node. It touches nothing. log gets what no logFile does.
func Open(dataDir string, log *slog.Logger) *Node {
	return &Node{
		store:     records.Store{Dir: dataDir},
		revisions: revisions.Store{Dir: filepath.Join(dataDir, "policies")},
		log:       log,
		loaded:    map[string]*revisions.Revision{},
	}
}

// Store returns the node's records, for reading.
func (n *Node) Store() records.Store { return n.store }

// Revisions returns the node's stored configurations, for reading.
func (n *Node) Revisions() revisions.Store { return n.revisions }

// Records returns every readable record, dead ones too, oldest first.
func (n *Node) Records() ([]*records.Record, error) {
	all, unreadable, err := n.store.All()
	for _, u := range unreadable {
		n.log.Warn("skipping a record", "error", u.Err)
	}
	return all, err
}

// Live returns the records that show no sign of their container's death.
func (n *Node) Live() ([]*records.Record, error) {
	bootID, err := records.BootID()
	if err != nil {
		return nil, err
	}
	all, err := n.Records()
	return liveAmong(all, bootID), err
}

func liveAmong(all []*records.Record, bootID string) []*records.Record {
	var live []*records.Record
	for _, r := range all {
		if r.Death(bootID) == "" {
			live = append(live, r)
		}
	}
	return live
}

// Revision returns the configuration that a record was made with. If that is
// lost, today's for the same conflist entry is the nearest thing to it.
func (n *Node) Revision(r *records.Record) (*revisions.Revision, error) {
	if rev := n.loaded[r.Revision]; rev != nil {
		return rev, nil
	}
	rev, err := n.revisions.Load(r.Revision)
	if err != nil {
		var spareErr error
		if r.Entry != nil {
			rev, spareErr = n.revisions.Resolve(r.Network, r.Entry, r.Wrapped)
		} else {
			rev, spareErr = n.revisions.LastGood(r.Network)
		}
		if spareErr != nil {
			return nil, fmt.Errorf("the policy of %s is lost: %w", r.Attachment, errors.Join(err, spareErr))
		}
	}
	n.loaded[r.Revision] = rev
	return rev, nil
}

// Policy returns the policy that a record's rules follow.
func (n *Node) Policy(r *records.Record) (policy.Policy, error) {
	rev, err := n.Revision(r)
	if err != nil {
		return policy.Policy{}, err
	}
	p, err := rev.Settings.Policy(r.Container)
	if err != nil {
		// allowRequests was narrowed after the ADD, which withdraws the request.
		return rev.Settings.Policy(config.Container{Args: r.Container.Args})
	}
	return p, nil
}

func (n *Node) logTo(file string, level slog.Level) *slog.Logger {
	if file == "" {
		return n.log
	}
	return logging.ToFile(file, level)
}

// logFor returns the log for what happens to an attachment. r may be nil.
func (n *Node) logFor(a names.Attachment, r *records.Record) *slog.Logger {
	log := n.log
	if r != nil {
		log = n.logTo(r.LogFile, r.LogLevel)
	}
	return log.With("network", a.Network, "containerID", a.ContainerID, "ifName", a.IfName)
}
