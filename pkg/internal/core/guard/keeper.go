// Package guard keeps containers from sending each other's addresses, or an snat
// address: it turns the live records into what rules/guard should hold.
package guard

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/guard"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Place names the guard where a repair is reported.
const Place = "address guard"

// Keeper is the guard, for one hold of the node lock.
type Keeper struct {
	Kernel    guard.Kernel
	Records   records.Store
	Revisions *revisions.Store
	Liveness  *records.Liveness
	// Stamp is the state's.
	Stamp *guard.Stamp

	// inDoubt is set once records may have changed in a way that the kernel has not followed.
	inDoubt bool
	// converged is set once the whole of the tables has been compared.
	converged bool
}

// Add follows the saving of an ADD's record. isNew says that nothing was known of
// the attachment or its addresses. It fails only a container that is to be guarded.
func (k *Keeper) Add(r *records.Record, settings *config.Settings, isNew bool) error {
	if !settings.Guards() {
		k.addUnguarded(r, settings, isNew)
		return nil
	}
	if k.Stamp.Lack != "" && !k.hasTables() && settings.Guard == config.GuardAuto {
		return nil // a sync asks the kernel again
	}
	demands := func() bool { return settings.Guard == config.GuardOn && !Covers(*k.Stamp, r.HostLink) }
	if isNew && !demands() && k.addQuickly(r, settings) {
		return nil
	}
	if err := k.Converge(); err != nil {
		return err
	}
	if demands() {
		return types.NewError(types.ErrInvalidNetworkConfig, "guardAddresses true cannot work on this node: the kernel lacks "+k.Stamp.Lack,
			`use a kernel that has it, or set "guardAddresses": "auto" to run containers unguarded`)
	}
	return nil
}

// addUnguarded has the container's veth checked, if others are guarded.
func (k *Keeper) addUnguarded(r *records.Record, settings *config.Settings, isNew bool) {
	if !k.hasTables() {
		return
	}
	if !isNew || !k.addQuickly(r, settings) {
		k.Doubt()
	}
}

func (k *Keeper) addQuickly(r *records.Record, settings *config.Settings) bool {
	desired := Build(Member{r, settings})
	if len(desired) == 0 {
		return k.Kernel.Holds(*k.Stamp)
	}
	return k.Kernel.Add(desired[0], *k.Stamp) == nil
}

// Covers reports whether the kernel, with what it lacks, can check a veth.
func Covers(s guard.Stamp, veth links.Link) bool {
	return s.Lack == "" || s.Inet != 0 && !veth.IsBridgePort()
}

func (k *Keeper) hasTables() bool { return k.Stamp.Inet != 0 }

// Remove comes before a DEL removes its record, which is nil if there is none.
func (k *Keeper) Remove(r *records.Record) {
	if r == nil || !k.hasTables() || r.Shares || len(r.Lost) > 0 {
		k.Doubt()
		return
	}
	desired := Build(Member{r, k.settingsOf(r)})
	if len(desired) > 0 && k.Kernel.Remove(desired[0], *k.Stamp) != nil {
		k.Doubt()
	}
}

// Doubt has Close converge. It is for whoever removes or restores records.
func (k *Keeper) Doubt() { k.inDoubt = true }

// Close ends a session. rulesWereLost says that the NAT rules were not as the
// state has them, as after a flush or at the first ADD of a boot.
func (k *Keeper) Close(rulesWereLost bool) error {
	if rulesWereLost && !k.converged {
		return k.Converge()
	}
	if !k.inDoubt {
		return nil
	}
	if k.hasTables() {
		return k.Converge()
	}
	// A call that was killed may have made tables, and saved no state.
	if present, err := k.Kernel.Present(); !present {
		return err
	}
	return k.Converge()
}

// Converge gives the kernel what the live records need, and nothing else.
func (k *Keeper) Converge() error {
	all, _, err := k.Records.All()
	if err != nil {
		return err
	}
	if k.Liveness.AtHome(all) != nil {
		return nil // the tables, and so the stamp, are another namespace's
	}
	stamp, err := k.Kernel.Converge(k.desired(k.Liveness.Live(all)))
	if err != nil {
		return fmt.Errorf("guardAddresses: %w", err)
	}
	*k.Stamp = stamp
	k.inDoubt, k.converged = false, true
	return nil
}

// Faults names what the kernel lacks of some live records. While the stamp has no
// tables there is none: the records are then unguarded, or an earlier release's.
func (k *Keeper) Faults(live ...*records.Record) ([]string, error) {
	if !k.hasTables() {
		return nil, nil
	}
	desired := k.desired(live)
	if len(desired) == 0 {
		return nil, nil
	}
	return k.Kernel.Missing(desired, *k.Stamp)
}

// LooksFlushed asks nothing of the kernel while the guard is off.
func (k *Keeper) LooksFlushed() bool { return k.hasTables() && !k.Kernel.Holds(*k.Stamp) }

// Unguarded returns those live records that are to be guarded, and whose veths go unchecked.
func (k *Keeper) Unguarded(live []*records.Record) []*records.Record {
	return slices.DeleteFunc(slices.Clone(live), func(r *records.Record) bool {
		return !k.settingsOf(r).Guards() || k.hasTables() && Covers(*k.Stamp, r.HostLink)
	})
}

func (k *Keeper) desired(live []*records.Record) guard.Desired {
	members := make([]Member, len(live))
	for i, r := range live {
		now := *r
		now.HostLink = r.HostLink.Renamed()
		members[i] = Member{&now, k.settingsOf(r)}
	}
	return Build(members...)
}

// settingsOf gives the defaults for a policy that is lost, which is reported by itself.
func (k *Keeper) settingsOf(r *records.Record) *config.Settings {
	rev, err := k.Revisions.Of(r)
	if err != nil {
		return &config.Settings{Guard: config.GuardAuto}
	}
	return rev.Settings
}
