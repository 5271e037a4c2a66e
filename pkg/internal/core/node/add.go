package node

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Request is an ADD.
type Request struct {
	names.Attachment
	Interface cniresult.Interface
	// Entry is our part of the conflist.
	Entry     []byte
	Wrapped   bool
	Container config.Container
	// Adopt is for a container that is running already. It keeps its flows, and
	// nothing happens if it has a live record.
	Adopt bool
	// AwaitsLink is for an interface that the runtime has yet to make. Link must follow.
	AwaitsLink bool
	// Unnamed is set for one that is known only by its lease.
	Unnamed *records.Unnamed
	// Ports holds its port mappings, if our entry asks for them, which KnowsPorts says.
	Ports      []backend.HostPort
	KnowsPorts bool
	// Leases is host-local's store, if the caller knows it.
	Leases hostlocal.Store
}

// A longer entry is stored once, in its revision, and not in each record too.
const maxSpareEntry = 4 << 10

// Add gives an attachment its rules, replacing any that it had.
func (n *Node) Add(req Request) error {
	r := records.Of(req.Attachment, req.Interface)
	r.Container, r.Wrapped, r.HostPorts = req.Container, req.Wrapped, len(req.Ports) > 0
	r.Adopted, r.Unnamed, r.AwaitsLink = req.Adopt, req.Unnamed, req.AwaitsLink
	if len(req.Entry) <= maxSpareEntry {
		r.Entry = req.Entry
	}
	a := addition{request: req, record: r}
	if err := a.awaitPolicy(n.host, &n.waiter); err != nil {
		return err
	}
	return n.changing("ADD "+req.ContainerID, func(h *hold) error {
		if err := a.refresh(h); err != nil {
			return err
		}
		return a.run(h)
	})
}

// refresh decides again under the lock: a sync to a newer policy or to other labels may have come between.
func (a *addition) refresh(h *hold) (err error) {
	r := a.record
	if !h.Revisions.IsLastGood(r.Network, a.revision) {
		a.revision, err = h.Revisions.Current(r.Network, a.request.Entry, r.Wrapped)
	}
	if err != nil {
		return err
	}
	a.revision.Assign(r)
	a.log = h.Logs.About(r.Attachment, r.Log())
	h.logTo(r.Log())
	h.Liveness.Stamp(r)
	r.Added = time.Now().UTC()
	if err := h.dropUnusedRanges(); err != nil {
		return err
	}
	a.askIfFirst(h)
	a.learnServed(h.Facts)
	return a.decide(h.Revisions)
}

// addition is one ADD.
type addition struct {
	request  Request
	record   *records.Record
	revision *revisions.Revision
	policy   policy.Policy
	log      *slog.Logger

	// old is the attachment's earlier record, and previousOwners the others
	// that had one of its addresses.
	old            *records.Record
	previousOwners []*records.Record
	// isNew is set if nothing is known of the attachment or its addresses.
	isNew bool
}

// awaitPolicy refuses what it can before the lock is taken.
func (a *addition) awaitPolicy(host inventory.Host, waiter *pods.Waiter) (err error) {
	store := host.Revisions
	if a.revision, err = store.Current(a.request.Network, a.request.Entry, a.request.Wrapped); err != nil {
		return err
	}
	a.learnServed(host.Facts)
	if err := waiter.Await(store, a.revision.Settings, a.record.Container, a.request.Adopt); err != nil {
		return err
	}
	return a.decide(store)
}

func (a *addition) decide(store *revisions.Store) (err error) {
	a.record.Container, err = pods.Describe(store, a.revision.Settings, a.record.Container)
	if err == nil {
		a.policy, err = a.revision.Settings.NamedPolicy(a.record.Container)
	}
	return err
}

func (a *addition) run(h *hold) (err error) {
	r := a.record
	a.old, err = h.Records.Load(r.Key())
	if err != nil && !errors.Is(err, records.ErrCorrupt) {
		return err
	}
	a.isNew = a.old == nil && err == nil
	if first := h.FirstName(r); first != nil {
		a.log.Info("this interface was already added under another network's name, and keeps that network's policy", "first", first.Network)
		return h.addAlias(first, r)
	}
	reason := "the container's record names it"
	running := a.old != nil && h.Liveness.IsLive(a.old)
	switch {
	case running && a.request.Adopt:
		return nil
	case running:
		r.Backend, r.Adopted, r.Shares = a.old.Backend, a.old.Adopted, a.old.Shares
	case a.request.Adopt && a.old != nil && h.Liveness.Elsewhere(a.old) != nil:
		return h.Liveness.Elsewhere(a.old)
	default:
		if r.Backend, reason, err = h.Rules.Choose(a.revision.Settings); err != nil {
			return err
		}
	}
	if len(h.State.Stamps) == 0 {
		h.State.Relay = h.Stack.Relay()
	}
	r.Relay = h.State.Relay
	if err := h.checkFeatures(r, a.revision, &a.policy); err != nil {
		return err
	}
	if err := a.findPreviousOwners(h); err != nil {
		return err
	}
	if err := h.Revisions.MarkGood(r.Network, a.revision); err != nil {
		return err
	}
	if err := h.Revisions.PutRanges(r.Container); err != nil {
		return err
	}
	if running || a.request.Adopt {
		err = h.spareFlows(r.Addrs())
	} else {
		h.State.ForgetOlderFlows(r.Addrs())
		err = a.forgetLearnt(h)
	}
	if err != nil {
		return err
	}
	if h.State.NetNS == 0 {
		h.State.NetNS = r.NetNS
	}
	err = a.writeRecords(h)
	if err == nil {
		err = h.converge(a.scope(h)).ownError(a.log)
	}
	if err != nil {
		a.undo(h, err)
		return err
	}
	a.warnAboutPolicy(h)
	a.log.Info("added", "addresses", r.Addrs(), "backend", r.Backend, "backendReason", reason, "comments", !r.Untagged(), "revision", r.Revision)
	return nil
}

// findPreviousOwners marks each of our addresses as lost in the record that had it.
func (a *addition) findPreviousOwners(h *hold) error {
	for _, addr := range a.record.Addrs() {
		a.isNew = a.isNew && h.Records.Claimant(addr) == ""
		owner, err := h.Records.Owner(addr)
		if err != nil {
			return fmt.Errorf("address %s is claimed already: %w", addr, err)
		}
		if owner == nil || owner.Key() == a.record.Key() || h.Liveness.Elsewhere(owner) != nil {
			continue
		}
		live := h.Liveness.IsLive(owner)
		if live && (owner.Network != a.record.Network || a.request.Adopt) {
			return refusal.New(refusal.Unworkable, fmt.Sprintf("address %s belongs to live %s", addr, owner.Attachment),
				"give the networks subnets that do not overlap; if that container is gone, run ip-masq gc --container "+owner.ContainerID)
		}
		i := slices.IndexFunc(a.previousOwners, func(r *records.Record) bool { return r.Key() == owner.Key() })
		if i < 0 {
			i, a.previousOwners = len(a.previousOwners), append(a.previousOwners, owner)
		}
		a.previousOwners[i].Lost = append(a.previousOwners[i].Lost, addr)
		a.record.Shares = a.record.Shares || live || owner.Shares
	}
	return nil
}

// writeRecords comes before the rules, so that whatever a kill leaves can be found.
func (a *addition) writeRecords(h *hold) error {
	if !a.isNew && !a.request.Adopt {
		// The old records tell of the dead's host ports. After a kill, the next call must sweep in our place.
		h.State.Network(a.record.Network).SweepDue = true
		if err := h.Records.SaveState(h.State); err != nil {
			return err
		}
	}
	for _, owner := range a.previousOwners {
		if err := h.Records.Update(owner); err != nil {
			return err
		}
	}
	if a.old != nil && a.request.Wrapped && !a.request.Adopt {
		// portmap and firewall are about to have their own ADD.
		if err := h.Records.ForgetCalls(a.old.Key()); err != nil {
			return err
		}
	}
	return h.Records.Put(a.record, a.old)
}

// scope covers the attachment, and whoever had its names or its addresses.
func (a *addition) scope(h *hold) scope {
	r := a.record
	s := scope{adding: &inventory.Member{Record: r, Revision: a.revision, Policy: a.policy, Ranges: r.Container.Ranges}, isNew: a.isNew}
	inherited, reconnects := h.State.Arrive(r.Key(), r.Addrs())
	for _, owner := range a.previousOwners {
		inherited = append(inherited, owner.Lost...)
		if h.Liveness.IsLive(owner) {
			s.put = append(s.put, owner)
		} else {
			s.evict, s.sets = append(s.evict, owner.Key()), append(s.sets, owner.RuleSets()...)
		}
	}
	if a.old != nil {
		s.sets = append(s.sets, a.old.RuleSets()...)
		if !h.Liveness.IsLive(a.old) {
			inherited = append(inherited, a.old.Addrs()...)
		}
	}
	if a.request.Adopt {
		return s
	}
	// The last owner's bindings would otherwise carry the new one's packets.
	s.vacated = slices.DeleteFunc(r.Addrs(), func(addr netip.Addr) bool { return !slices.Contains(inherited, addr) })
	s.reconnects, s.replay = reconnects, true
	s.sweep = &sweep.Request{
		Network: r.Network, OnlyOurs: !a.revision.Settings.Sweep,
		Adding: sweep.Adding{Key: r.Key(), Replaced: a.old, Ports: a.request.Ports, KnowsPorts: a.request.KnowsPorts, Leases: a.request.Leases},
	}
	if a.isNew {
		s.newcomer = r
	}
	return s
}

// undo leaves a running container as it was, and of a new one nothing. After a
// time-out it leaves the rules alone: a second wait would be as long.
func (a *addition) undo(h *hold, cause error) {
	r, stalled := a.record, backend.Stalled(cause)
	s := scope{undone: true}
	var err error
	switch {
	case a.old != nil && h.Liveness.IsLive(a.old):
		err = h.Records.Put(a.old, r)
		if err == nil && !stalled {
			s.put, s.sets = []*records.Record{a.old}, r.RuleSets()
		}
	case !stalled && a.remove(h) == nil:
		return
	case len(r.RuleSets()) <= 1:
		// One rule set changes as a whole, so there the failure left nothing.
		err = h.Records.Remove(records.Removal{Key: r.Key(), Addrs: r.Addrs()})
	default:
		markDead(h.Host, r, cause)
	}
	if err := errors.Join(err, h.converge(s).allErrors()); err != nil {
		a.log.Warn("cannot undo the failed ADD; DEL or ip-masq sync will", "error", err)
	}
}

func (a *addition) remove(h *hold) error {
	r := a.record
	heirs, err := h.handOverAddresses(r)
	if err != nil {
		return err
	}
	return h.converge(scope{put: heirs, sets: r.RuleSets(), remove: []records.Removal{{Key: r.Key(), Addrs: r.Addrs()}}}).ownError(a.log)
}

// warnAboutPolicy logs what is amiss with a revision that is in use all the same.
func (a *addition) warnAboutPolicy(h *hold) {
	if len(a.record.Addresses) == 0 {
		a.log.Warn("prevResult gives this interface no address, so the container has no policy; list ip-masq after the plugin that gives it one")
	}
	if pods.NeedsRanges(h.Revisions, a.revision.Settings, a.record.Container) && a.record.Container.IsPod() && a.record.Container.Ranges == nil {
		a.log.Warn(pods.NoRanges)
	}
	if a.revision.Fault != nil {
		h.State.PolicyErrors++
		a.log.Error("a policy file is bad, so the last good policy stays in force", "error", a.revision.Fault)
	}
	if a.revision.Fresh {
		for _, warning := range a.revision.Warnings {
			a.log.Warn(warning.String())
		}
	}
	for _, entry := range a.policy.SNAT {
		if !a.revision.Fresh && entry.Layer == policy.NetworkLayer {
			continue
		}
		addrs := entry.Sources().Addresses
		if !a.revision.Fresh {
			// Each costs a look-up in the routes. doctor tries them all.
			addrs = addrs[:min(len(addrs), 1)]
		}
		if i := slices.IndexFunc(addrs, func(addr netip.Addr) bool { return !links.IsLocal(addr) }); i >= 0 {
			a.log.Warn("the node does not hold this snat address; replies come back only if it is routed here", "to", addrs[i])
		}
	}
}
