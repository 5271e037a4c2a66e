package node

import (
	"errors"
	"log/slog"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/sockets"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Del removes an attachment, and returns its record if it had one. It has no
// error, because a failed DEL would stop the plugins before us from running
// theirs. What it cannot do, it leaves to the sweep. netns, the container's, may be "".
func (n *Node) Del(a names.Attachment, netns string) *records.Record {
	d := deletion{Attachment: a, usage: sockets.UsageOf(netns)}
	lockErr := n.changing("DEL "+a.ContainerID, func(h *hold) error {
		if !d.load(h.Host) {
			return nil
		}
		h.logTo(h.Revisions.LogOf(a.Network, d.record))
		if err := d.run(h); err != nil {
			d.giveUp(h.Host, err)
			h.State.Network(a.Network).SweepDue = true
			h.converge(scope{undone: true}).logTroubles(d.log)
		}
		return nil
	})
	if lockErr != nil && d.load(n.host) {
		d.giveUp(n.host, lockErr)
	}
	return d.record
}

// deletion is one DEL.
type deletion struct {
	names.Attachment
	// record is nil if there is none, or if it is damaged.
	record  *records.Record
	damaged bool
	// usage is empty at a real stop. A container that runs on is about to be connected again.
	usage sockets.Usage
	log   *slog.Logger
}

// load is false for a record that must be left alone.
func (d *deletion) load(host inventory.Host) bool {
	r, err := host.Records.Load(d.Key())
	d.record, d.damaged = r, err != nil
	d.log = host.Logs.About(d.Attachment, host.Revisions.LogOf(d.Network, r))
	if errors.Is(err, records.ErrNewer) {
		d.log.Warn("DEL leaves the container's rules in place", "error", err)
		return false
	}
	return true
}

func (d *deletion) giveUp(host inventory.Host, cause error) {
	if d.record == nil {
		d.log.Warn("DEL could not finish; a later call or ip-masq gc removes what is left", "error", cause)
		return
	}
	markDead(host, d.record, cause)
}

func markDead(host inventory.Host, r *records.Record, cause error) {
	r.Dead = true
	host.Logs.About(r.Attachment, r.Log()).Warn("could not finish removing the container; a later call or ip-masq gc removes what is left", "error", errors.Join(cause, host.Records.Update(r)))
}

func (d *deletion) run(h *hold) error {
	find := d.scopeOfRecord
	if d.record == nil {
		find = d.scopeOfRules
	}
	s, err := find(h)
	if err != nil {
		return err
	}
	if err := h.converge(s).ownError(d.log); err != nil {
		return err
	}
	if d.record != nil || len(s.remove[0].Addrs) > 0 {
		d.log.Info("deleted")
	}
	if d.damaged {
		// Only the record could have named all its addresses.
		return h.Records.Tidy()
	}
	return nil
}

func (d *deletion) scopeOfRecord(h *hold) (scope, error) {
	r := d.record
	s := scope{leaving: r, sets: r.RuleSets(), remove: []records.Removal{{Key: r.Key(), Addrs: r.Addrs()}}}
	own := d.own(h, r.Owned())
	heirs, err := h.handOverAddresses(r)
	if err != nil {
		return s, err
	}
	s.put = heirs
	network := h.State.Network(r.Network)
	if r.BootID == h.State.BootID && !slices.ContainsFunc(heirs, r.IsAliasOf) {
		s.vacated = own
		// A twin that has the address back has no ADD at which they could end.
		if len(heirs) == 0 {
			s.open = d.usage.Connections
			s.vacated = append(s.vacated, d.depart(h, network, own)...)
		}
	}
	if r.HostPorts || r.Wrapped {
		// Should portmap's DEL not follow, its rules would lead to the address's next owner.
		network.Watch(r.Addrs())
	}
	if sweep.IsOverdue(network) && h.Liveness.Elsewhere(r) == nil {
		rev, err := h.Revisions.LastGood(r.Network)
		s.sweep = &sweep.Request{Network: r.Network, OnlyOurs: err != nil || !rev.Settings.Sweep}
	}
	return s, nil
}

// depart notes the addresses if flows may outlast this DEL. It returns those of
// earlier DELs that make room, and whose flows must therefore end now.
func (d *deletion) depart(h *hold, network *records.Network, own []netip.Addr) (expired []netip.Addr) {
	isWatched := func(addr netip.Addr) bool { return slices.Contains(network.Watched, addr) }
	// Under the wrapper, portmap's DEL has come before ours.
	hasPorts := !d.record.Wrapped && (d.record.HostPorts || slices.ContainsFunc(own, isWatched))
	if !hasPorts && !d.usage.InUse {
		return nil
	}
	for _, dropped := range h.State.Depart(d.Key(), own, d.usage.InUse) {
		if h.Records.Claimant(dropped.Addr) == "" {
			expired = append(expired, dropped.Addr)
		}
	}
	if len(expired) == 0 {
		return nil
	}
	// A container that is not ours may have one by now.
	holders := h.Liveness.TakeCensus().Holders
	return slices.DeleteFunc(expired, func(addr netip.Addr) bool { return len(holders[addr]) > 0 })
}

// scopeOfRules looks in every rule set, for an attachment with no record.
func (d *deletion) scopeOfRules(h *hold) (scope, error) {
	found, err := ruleset.Find(h.Kernel, h.State, nil)
	var sets []backend.RuleSet
	var addrs []netip.Addr
	for _, f := range found {
		i := slices.IndexFunc(f.Installed, func(installed backend.Installed) bool { return installed.Key == d.Key() })
		if i >= 0 {
			addrs = append(addrs, f.Installed[i].Addresses...)
		}
		if i >= 0 || f.HasOrphans {
			sets = append(sets, f.RuleSet)
		}
	}
	return scope{sets: sets, remove: []records.Removal{{Key: d.Key(), Addrs: addrs}}, vacated: d.own(h, addrs)}, err
}

// own leaves out the addresses that are another's by the index, and so their flows too.
func (d *deletion) own(h *hold, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool {
		claimant := h.Records.Claimant(addr)
		return claimant != "" && claimant != d.Key()
	})
}
