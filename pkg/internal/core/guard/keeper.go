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

// Keeper is the guard, for one hold of the node lock. Of the state it writes only the guard's stamp.
type Keeper struct {
	Kernel guard.Kernel
	Node   *inventory.Inventory
}

func (k Keeper) stamp() guard.Stamp { return k.Node.State.Guard }

func (k Keeper) hasTables() bool { return k.stamp().Inet != 0 }

// Add follows the saving of an ADD's record. isNew says that nothing was known of the
// attachment or its addresses. It fails only a container that is to be guarded; for
// another it may leave the work to Tidy, and is then not done.
func (k Keeper) Add(r *records.Record, isNew bool) (done bool, err error) {
	settings := k.settingsOf(r)
	if !settings.Guards() {
		// Its veth is checked if others are guarded.
		return !k.hasTables() || isNew && k.addQuickly(r), nil
	}
	if k.stamp().Lack != "" && !k.hasTables() && settings.Guard == config.GuardAuto {
		return true, nil // a sync asks the kernel again
	}
	demands := func() bool { return settings.Guard == config.GuardOn && !Covers(k.stamp(), r.HostLink) }
	if isNew && !demands() && k.addQuickly(r) {
		return true, nil
	}
	if err := k.Converge(); err != nil {
		return false, err
	}
	if demands() {
		return false, refusal.Cannot("guardAddresses true", "the kernel lacks "+k.stamp().Lack,
			`use a kernel that has it, or set "guardAddresses": "auto" to run containers unguarded`)
	}
	return true, nil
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

// QuickRemove is not done where it takes Tidy.
func (k Keeper) QuickRemove(r *records.Record) (done bool) {
	if !k.hasTables() || r.Shares || len(r.Lost) > 0 {
		return false
	}
	want := desired.Guard(desired.Guarded{Record: r, Settings: k.settingsOf(r)})
	return len(want) == 0 || k.Kernel.Remove(want[0], k.stamp()) == nil
}

// Tidy is Converge for a node that has the tables. It makes none.
func (k Keeper) Tidy() error {
	if !k.hasTables() {
		// A call that was killed may have made tables, and saved no state.
		if present, err := k.Kernel.Present(); !present {
			return err
		}
	}
	return k.Converge()
}

// Converge gives the kernel what the live records need, and nothing else.
func (k Keeper) Converge() error {
	all, _, err := k.Node.Records.All()
	if err != nil {
		return err
	}
	if k.Node.Liveness.AtHome(all) != nil {
		return nil // the tables, and so the stamp, are another namespace's
	}
	stamp, err := k.Kernel.Converge(k.desired(k.Node.Liveness.Live(all)))
	if err != nil {
		return fmt.Errorf("guardAddresses: %w", err)
	}
	k.Node.State.Guard = stamp
	return nil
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
		return !k.settingsOf(r).Guards() || k.hasTables() && Covers(k.stamp(), r.HostLink)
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
