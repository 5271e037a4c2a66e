// Package guard keeps the tables of guardAddresses in line with the desired ones.
package guard

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/guard"
	"ip-masq/pkg/internal/store/records"
)

// Place names the guard where a repair is reported.
const Place = "address guard"

// Keeper is the guard, for one hold of the node lock.
type Keeper struct {
	Kernel guard.Kernel
	Node   *inventory.Inventory
}

func (k Keeper) stamp() guard.Stamp { return k.Node.State.Guard }

func (k Keeper) hasTables() bool { return k.stamp().Inet != 0 }

// Guards reports whether a record's policy has the guard on.
func (k Keeper) Guards(r *records.Record) bool { return k.settingsOf(r).Guards() }

// QuickAdd follows the saving of an ADD's record, and is not done where it takes
// Reconcile. isNew says that nothing was known of the attachment or its addresses.
func (k Keeper) QuickAdd(r *records.Record, isNew bool) (done bool) {
	switch {
	case !k.hasTables() && !k.Guards(r):
		return true
	case !k.hasTables() && k.stamp().Lack != "" && k.settingsOf(r).Guard == config.GuardAuto:
		return true // a sync asks the kernel again
	}
	return isNew && k.Refusal(r) == nil && k.addQuickly(r)
}

// Refusal is nil unless a record's policy demands what the kernel was found to lack.
func (k Keeper) Refusal(r *records.Record) error {
	if k.settingsOf(r).Guard != config.GuardOn || Covers(k.stamp(), r.HostLink) {
		return nil
	}
	return refusal.Cannot("guardAddresses true", "the kernel lacks "+k.stamp().Lack,
		`use a kernel that has it, or set "guardAddresses": "auto" to run containers unguarded`)
}

func (k Keeper) addQuickly(r *records.Record) bool {
	want := desired.Guard(desired.Guarded{Record: r, Settings: k.settingsOf(r)})
	if len(want) == 0 {
		return k.Kernel.Holds(k.stamp())
	}
	return k.Kernel.Add(want[0], k.stamp()) == nil
}

// Covers reports whether the kernel, with what it lacks, can check a veth.
func Covers(s guard.Stamp, veth links.Link) bool {
	return s.Lack == "" || s.Inet != 0 && !veth.IsBridgePort()
}

// QuickRemove is not done where it takes Reconcile.
func (k Keeper) QuickRemove(r *records.Record) (done bool) {
	if !k.hasTables() || r.Shares || len(r.Lost) > 0 {
		return false
	}
	want := desired.Guard(desired.Guarded{Record: r, Settings: k.settingsOf(r)})
	return len(want) == 0 || k.Kernel.Remove(want[0], k.stamp()) == nil
}

// Present reports whether the node has the tables.
func (k Keeper) Present() (bool, error) {
	if k.hasTables() {
		return true, nil
	}
	// A call that was killed may have made tables, and saved no state.
	return k.Kernel.Present()
}

// Reconcile gives the kernel what the live records need, and nothing else. It returns the next stamp.
func (k Keeper) Reconcile() (guard.Stamp, error) {
	all, _, err := k.Node.Records.All()
	if err != nil {
		return guard.Stamp{}, err
	}
	if k.Node.Liveness.AtHome(all) != nil {
		return k.stamp(), nil // the tables, and so the stamp, are another namespace's
	}
	stamp, err := k.Kernel.Converge(k.desired(k.Node.Liveness.Live(all)))
	if err != nil {
		return guard.Stamp{}, fmt.Errorf("guardAddresses: %w", err)
	}
	return stamp, nil
}

// Faults names what the kernel lacks of some live records. While the stamp has no
// tables there is none: the records are then unguarded, or an earlier release's.
func (k Keeper) Faults(live ...*records.Record) ([]string, error) {
	if !k.hasTables() {
		return nil, nil
	}
	want := k.desired(live)
	if len(want) == 0 {
		return nil, nil
	}
	return k.Kernel.Missing(want, k.stamp())
}

// LooksFlushed asks nothing of the kernel while the guard is off.
func (k Keeper) LooksFlushed() bool { return k.hasTables() && !k.Kernel.Holds(k.stamp()) }

// Unguarded returns those live records that are to be guarded, and whose veths go unchecked.
func (k Keeper) Unguarded(live []*records.Record) []*records.Record {
	return slices.DeleteFunc(slices.Clone(live), func(r *records.Record) bool {
		return !k.Guards(r) || k.hasTables() && Covers(k.stamp(), r.HostLink)
	})
}

func (k Keeper) desired(live []*records.Record) guard.Desired {
	members := make([]desired.Guarded, len(live))
	for i, r := range live {
		now := *r
		now.HostLink = r.HostLink.Renamed()
		members[i] = desired.Guarded{Record: &now, Settings: k.settingsOf(r)}
	}
	return desired.Guard(members...)
}

// settingsOf gives the defaults for a policy that is lost, which is reported by itself.
func (k Keeper) settingsOf(r *records.Record) *config.Settings {
	rev, err := k.Node.Revisions.Of(r)
	if err != nil {
		return &config.Settings{Guard: config.GuardAuto}
	}
	return rev.Settings
}
