// Package paths keeps the node's ways out, by gateways and by uplinks, in line
// with its records and its networks' current policies.
package paths

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// Place names the paths where a repair is reported.
const Place = "gateway paths"

// Keeper lasts for one hold of the node lock. It does not write the state.
type Keeper struct {
	Kernel backend.Kernel
	Node   *inventory.Inventory

	// Reviews is set where the node may give up an address that has been away for a while.
	// A passing ADD or DEL never does.
	Reviews bool

	host  egress.Host
	began time.Time
	sets  plan.Sets
	// vetted remembers the answers of Check.
	vetted map[need]error
	faults *[]string
}

// owner stands for the dataDir, since a node has one set of paths.
func (k *Keeper) owner() string {
	const digits = 12
	return names.Hash([]byte(filepath.Clean(k.Node.Records.Dir)), digits)
}

// Uses reports whether a policy has an entry with a gateway or an interface.
func Uses(p *policy.Policy) bool { return slices.ContainsFunc(p.SNAT, policy.SNAT.Diverts) }

// Ready reports whether a record that is being added finds all that it needs, and
// the rest is still in the kernel too. It lists nothing that grows with the node.
func (k *Keeper) Ready(m inventory.Member) bool {
	r, rev, p := m.Record, m.Revision, &m.Policy
	l, settings := k.Node.State.Paths, &rev.Settings.Egress
	makesRole := l != nil && l.Network == r.Network && len(l.Served()) > 0
	if (makesRole || len(settings.Gateways) > 0 && k.hasNFTables()) && (l == nil || !slices.Contains(l.Revisions, rev.ID)) {
		return false
	}
	if slices.ContainsFunc(desired.Diverting(p), func(entry policy.SNAT) bool { return !l.Reaches(settings, entry) }) {
		return false
	}
	if l == nil {
		return true
	}
	if steering := desired.SteeringOf(m, &k.sets); steering != nil && l.TagOf(steering) == 0 {
		return false
	}
	unknown := func(own netip.Prefix) bool { return !slices.Contains(l.Containers, own.Masked()) }
	return (len(l.Served()) == 0 || !slices.ContainsFunc(r.Addresses, unknown)) && !k.looksDamaged()
}

// LookLost reports, by a quick look, whether the layout is in need of a sync.
func (k *Keeper) LookLost() bool {
	return k.Node.State.Paths != nil && k.graceIsOver() || k.looksDamaged()
}

func (k *Keeper) looksDamaged() bool {
	if k.Node.State.Paths == nil {
		return false
	}
	faults, err := k.quickCheck()
	if err != nil || len(faults) > 0 || k.rangesMoved() || k.selectionMoved() {
		return true
	}
	placement, err := k.Kernel.Paths().Placement()
	return err != nil || placement.Moves
}

func (k *Keeper) quickCheck() ([]string, error) {
	return k.Kernel.Paths().Diff(backend.PathGoal{Layout: k.Node.State.Paths, Owner: k.owner()})
}

// Settled reports, by a quick look, that no change is due. Unless the
// rules were lost, a node that has no layout is not asked whether it needs one.
func (k *Keeper) Settled(rulesWereLost bool) bool {
	var next *egress.Layout
	if k.Node.State.Paths != nil || rulesWereLost {
		next, _ = k.Wanted()
	}
	if next == nil && k.Node.State.Paths == nil {
		present, _ := k.Kernel.Paths().Present() // what cannot be read cannot be removed
		return !present
	}
	return next.Equal(k.Node.State.Paths) && !k.looksDamaged()
}

// Due reports whether a change would make another layout, and what it would have to leave out.
func (k *Keeper) Due() (due bool, trouble error) {
	next, trouble := k.Wanted()
	return len(next.Slots())+len(k.Node.State.Paths.Slots()) > 0 && !next.Equal(k.Node.State.Paths), trouble
}

// todaysRanges returns the cluster's, if they are known.
func (k *Keeper) todaysRanges() (ranges *config.ClusterRanges, id string) {
	if ranges, _ = k.Node.Revisions.TodaysRanges(); ranges != nil { // sync and doctor say if they are not
		id = ranges.ID
	}
	return ranges, id
}

// rangesMoved reports whether what a tunnel admits goes by ranges that the cluster has no more.
func (k *Keeper) rangesMoved() bool {
	l, store := k.Node.State.Paths, k.Node.Revisions
	return l.Nodes != nil && l.Nodes.Version != store.Cluster().RangesVersion() || l.NamesCluster && !store.TodaysRangesAre(l.RangesID)
}

// Faults names each way in which the kernel differs from the layout that was last made.
func (k *Keeper) Faults() ([]string, error) {
	faults, err := k.damage()
	if err != nil || len(k.Node.State.Paths.Slots()) == 0 {
		return faults, err
	}
	placement, err := k.Kernel.Paths().Placement()
	for _, rule := range placement.Passed {
		faults = append(faults, rule+" now comes before ip-masq's routing rules")
	}
	return faults, err
}

func (k *Keeper) damage() ([]string, error) {
	if k.Node.State.Paths == nil {
		return nil, nil
	}
	if k.rangesMoved() {
		return k.quickCheck()
	}
	goal, err := k.goal(k.Node.State.Paths)
	if err != nil {
		return []string{err.Error()}, nil
	}
	return k.Kernel.Paths().Diff(goal)
}

// FaultsOf is Faults for a record, which has none if it needs no path. That another
// program has added a routing rule is no reason to fail a container's CHECK.
func (k *Keeper) FaultsOf(r *records.Record) ([]string, error) {
	p, err := k.Node.Revisions.PolicyOf(r)
	if err != nil || !Uses(&p) {
		return nil, err
	}
	rev, _ := k.Node.Revisions.Of(r) // the policy came from it
	if slices.ContainsFunc(desired.Diverting(&p), func(entry policy.SNAT) bool { return !k.Node.State.Paths.Reaches(&rev.Settings.Egress, entry) }) {
		return []string{"the node lacks the tunnel or the routes for one of the container's snat entries"}, nil
	}
	if k.faults == nil {
		// doctor asks for each container in turn.
		faults, err := k.damage()
		if err != nil {
			return nil, err
		}
		k.faults = &faults
	}
	return slices.Clone(*k.faults), nil
}

// goal adds what each served tunnel admits. l may be nil.
func (k *Keeper) goal(l *egress.Layout) (backend.PathGoal, error) {
	if l == nil {
		l = &egress.Layout{}
	}
	goal := backend.PathGoal{Layout: l, Owner: k.owner(), Admission: map[egress.Slot][]*plan.Chain{}}
	if l.Nodes != nil {
		if ranges, _ := k.todaysRanges(); ranges != nil {
			goal.NodeAddresses = ranges.Nodes
		}
	}
	var sets plan.Sets
	for _, t := range l.Served() {
		target := plan.Target{PathOf: func(policy.SNAT) plan.Path { return plan.Path{Slot: uint8(t.Slot)} }}
		for _, id := range t.Revisions {
			rev, err := k.Node.Revisions.Get(id)
			if err != nil {
				return goal, fmt.Errorf("the policy of the gateway %s is lost: %w", t.Gateway, err)
			}
			ranges, _ := k.todaysRanges()
			for _, p := range rev.Settings.WithRanges(ranges).Senders(t.Gateway) {
				for _, target.Family = range l.Families() {
					goal.Admission[t.Slot] = append(goal.Admission[t.Slot], plan.Admission(&p, target, &sets))
				}
			}
		}
	}
	return goal, nil
}
