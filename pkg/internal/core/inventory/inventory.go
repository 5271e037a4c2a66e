// Package inventory is what is known of a node at one moment: its records, who
// is alive, who owns each address, and each network's policy. It takes no lock.
package inventory

import (
	"slices"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Inventory lasts for one hold of the node lock. It reads the records when they are
// first asked for, which the usual ADD and DEL never do, and then follows the holder's changes.
type Inventory struct {
	Host
	State    *records.State
	Liveness *records.Liveness
}

// Take reads the boot's state, and nothing else yet.
func (h Host) Take() (*Inventory, error) {
	bootID, err := records.BootID()
	if err != nil {
		return nil, err
	}
	h.Records = h.Records.Cached()
	state := h.Records.State(bootID)
	return &Inventory{Host: h, State: state, Liveness: records.NewLiveness(state, h.Stack)}, nil
}

// All is for a caller that judges the records, and so must be in their namespace.
func (inv *Inventory) All() ([]*records.Record, []records.Unreadable, error) {
	all, unreadable, err := inv.Records.All()
	if err == nil {
		err = inv.Liveness.AtHome(all)
	}
	return all, unreadable, err
}

// Live returns the records of the containers that run in this namespace, oldest first.
func (inv *Inventory) Live() ([]*records.Record, error) {
	all, _, err := inv.Records.All()
	return inv.Liveness.Live(all), err
}

// Networks returns, in order, the networks that use ip-masq.
func (inv *Inventory) Networks() ([]string, error) {
	all, _, err := inv.Records.All()
	if err != nil {
		return nil, err
	}
	return inv.networks(all, inv.State.Paths)
}

// FirstName returns the live record that r's interface has under another
// network's name, or nil.
func (inv *Inventory) FirstName(r *records.Record) *records.Record {
	if len(r.Addresses) == 0 {
		return nil
	}
	first, _ := inv.Records.Owner(r.Addresses[0].Addr())
	if first == nil || !first.IsAliasOf(r) || !inv.Liveness.IsLive(first) {
		return nil
	}
	return first
}

// Member is a record with the configuration that it follows.
type Member struct {
	Record   *records.Record
	Revision *revisions.Revision
	// Policy is for making rules. Its lists may have names, which stand for Ranges.
	Policy policy.Policy
	Ranges *config.ClusterRanges
	// Lost says why there is neither a revision nor a policy.
	Lost error
}

// Members looks up the configuration of some records.
func (inv *Inventory) Members(some ...*records.Record) []Member {
	members := slices.Grow([]Member(nil), len(some))
	for _, r := range some {
		m := Member{Record: r, Ranges: inv.Revisions.WithRanges(r.Container).Ranges}
		m.Policy, m.Lost = inv.Revisions.NamedPolicyOf(r)
		if m.Lost == nil {
			m.Revision, m.Lost = inv.Revisions.Of(r)
		}
		members = append(members, m)
	}
	return members
}
