package node

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Request is an ADD.
type Request struct {
	Network, ContainerID, IfName string
	Result                       *types100.Result
	// Entry is our part of the conflist.
	Entry     []byte
	Wrapped   bool
	Container config.Container
	// Adopt is for a container that is running already. It keeps its flows, and
	// nothing happens if it has a live record.
	Adopt bool
	// HasHostPorts makes a sweep due, since a dead chain may hold the port.
	HasHostPorts bool
	// LeaseDir is host-local's store, if the caller knows it.
	LeaseDir string
}

// A longer entry is stored once, in its revision, and not in each record too.
const maxSpareEntry = 4 << 10

// Add gives an attachment its rules, replacing any that it had.
func (n *Node) Add(req Request) error {
	r := &records.Record{
		Attachment: names.Attachment{Network: req.Network, ContainerID: req.ContainerID, IfName: req.IfName},
		Container:  req.Container, Wrapped: req.Wrapped, Adopted: req.Adopt,
	}
	if len(req.Entry) <= maxSpareEntry {
		r.Entry = req.Entry
	}
	if err := readResult(r, req.Result); err != nil {
		return err
	}
	rev, p, err := n.resolve(req)
	if err != nil {
		return err
	}

	t, err := n.begin("ADD " + req.ContainerID)
	if err != nil {
		return err
	}
	defer t.end()
	if t.lock.Waited {
		// The holder may have been a sync to a newer policy.
		if rev, p, err = n.resolve(req); err != nil {
			return err
		}
	}
	r.BootID, r.Added = t.bootID, time.Now().UTC()
	t.use(r, rev)
	a := addition{turn: t, Request: req, record: r, log: t.logFor(r.Attachment, r)}
	return a.run(rev, &p)
}

func (n *Node) resolve(req Request) (*revisions.Revision, policy.Policy, error) {
	rev, err := n.revisions.Resolve(req.Network, req.Entry, req.Wrapped)
	if err != nil {
		return nil, policy.Policy{}, err
	}
	p, err := rev.Settings.Policy(req.Container)
	return rev, p, err
}

// use points a record at a revision.
func (t *turn) use(r *records.Record, rev *revisions.Revision) {
	t.loaded[rev.ID], r.Layout = rev, plan.CurrentLayout
	r.Revision, r.LogFile, r.LogLevel = rev.ID, rev.Settings.LogFile, rev.Settings.LogLevel
}

// addition is an ADD under the lock.
type addition struct {
	*turn
	Request
	record *records.Record
	log    *slog.Logger
	// old is the attachment's earlier record; usual stays set while nothing
	// but a new attachment with a free address has been seen.
	old   *records.Record
	usual bool
}

func (a *addition) run(rev *revisions.Revision, p *policy.Policy) error {
	r := a.record
	old, err := a.store.Load(r.Key())
	if err != nil && !errors.Is(err, records.ErrCorrupt) {
		return err
	}
	a.old, a.usual = old, old == nil && err == nil
	reason := "the container's record names it"
	if old != nil && old.Death(a.bootID) == "" {
		if a.Adopt {
			return nil
		}
		r.Backend, r.Adopted = old.Backend, old.Adopted
	} else if r.Backend, reason, err = a.chooseBackend(rev.Settings.Backend); err != nil {
		return err
	}
	if err := a.fit(r, rev.Settings, p); err != nil {
		return err
	}
	losers, err := a.earlierOwners()
	if err != nil {
		return err
	}

	if err := a.revisions.Save(r.Network, rev); err != nil {
		return err
	}
	if err := a.makeRoom(losers); err != nil {
		return err
	}
	if err := a.write(); err != nil {
		a.undo(err)
		return err
	}
	if !a.Adopt {
		a.state.NetNS = currentNetNS()
	}
	a.warnAbout(a.log, rev, p)
	a.log.Info("added", "addresses", r.Addrs(), "backend", r.Backend, "backendReason", reason, "comments", !r.Untagged(), "revision", r.Revision)

	a.checkOtherPlaces(r.RuleSets())
	a.sweepIfDue(rev.Settings, len(losers) > 0)
	return nil
}

// earlierOwners returns the records that hold one of our addresses, each with
// that address marked as lost.
func (a *addition) earlierOwners() ([]*records.Record, error) {
	var losers []*records.Record
	for _, addr := range a.record.Addrs() {
		key := a.store.Claimant(addr)
		if key == "" {
			continue
		}
		a.usual = false
		if key == a.record.Key() {
			continue
		}
		i := slices.IndexFunc(losers, func(r *records.Record) bool { return r.Key() == key })
		if i < 0 {
			other, err := a.store.Load(key)
			if err != nil && !errors.Is(err, records.ErrCorrupt) {
				return nil, fmt.Errorf("address %s is claimed already: %w", addr, err)
			}
			if other == nil || !slices.Contains(other.Owned(), addr) {
				continue
			}
			if other.Death(a.bootID) == "" && (other.Network != a.Network || a.Adopt) {
				return nil, types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf("address %s belongs to live %s", addr, other.Attachment),
					"give the networks subnets that do not overlap; if that container is gone, run ip-masq gc --container "+other.ContainerID)
			}
			i, losers = len(losers), append(losers, other)
		}
		losers[i].Lost = append(losers[i].Lost, addr)
	}
	return losers, nil
}

// makeRoom takes away rules that the new ones would not replace by themselves.
func (a *addition) makeRoom(losers []*records.Record) error {
	elsewhere := func(r *records.Record) []backend.RuleSet {
		return slices.DeleteFunc(r.RuleSets(), func(p backend.RuleSet) bool { return slices.Contains(a.record.RuleSets(), p) })
	}
	var inherited []netip.Addr
	for _, loser := range losers {
		if err := a.store.Save(loser); err != nil {
			return err
		}
		inherited = append(inherited, loser.Lost...)
		places := elsewhere(loser)
		if loser.Death(a.bootID) == "" {
			if err := a.converge(loser, loser.RuleSets()); err != nil {
				return err
			}
		} else if err := a.removeFrom(places, []names.Key{loser.Key()}); err != nil {
			return err
		}
	}
	if a.old != nil {
		if err := a.removeFrom(elsewhere(a.old), []names.Key{a.old.Key()}); err != nil {
			return err
		}
		if err := a.store.Unclaim(a.old.Key(), onlyIn(a.old, a.record)); err != nil {
			return err
		}
		if a.old.Death(a.bootID) != "" {
			inherited = append(inherited, a.old.Addrs()...)
		}
	}
	if !a.Adopt {
		// The last owner's bindings would otherwise carry the new one's packets.
		a.forgetFlows(slices.DeleteFunc(inherited, func(addr netip.Addr) bool { return !slices.Contains(a.record.Addrs(), addr) }))
	}
	return nil
}

// onlyIn returns the addresses of r that other lacks.
func onlyIn(r, other *records.Record) []netip.Addr {
	return slices.DeleteFunc(r.Addrs(), func(addr netip.Addr) bool { return slices.Contains(other.Addrs(), addr) })
}

// write saves the record first, so that whatever a kill leaves can be found.
func (a *addition) write() error {
	r := a.record
	if err := a.store.Save(r); err != nil {
		return err
	}
	if err := a.store.Claim(r.Key(), r.Addrs()); err != nil {
		return err
	}
	if r.Untagged() {
		if err := a.editMapping(func(m records.Mapping) { m[iptables.ContainerChain(r.Key())] = r.Attachment }); err != nil {
			return err
		}
	}
	if !a.usual {
		return a.converge(r, r.RuleSets())
	}
	for _, place := range r.RuleSets() {
		e, err := a.entry(r, place)
		if err != nil {
			return err
		}
		if e != nil {
			if err := a.addQuickly(place, e); err != nil {
				return err
			}
		}
	}
	return nil
}

// undo leaves a running container as it was, and of a new one nothing.
func (a *addition) undo(cause error) {
	r := a.record
	var err error
	// After a time-out the kernel is left alone: a second wait would be as long.
	if a.old != nil && a.old.Death(a.bootID) == "" {
		err = errors.Join(a.store.Unclaim(r.Key(), onlyIn(r, a.old)), a.store.Save(a.old), a.store.Claim(r.Key(), a.old.Owned()))
		if err == nil && !stalled(cause) {
			err = a.converge(a.old, slices.Concat(a.old.RuleSets(), r.RuleSets()))
		}
	} else if cleared := !stalled(cause) && a.removeFrom(r.RuleSets(), []names.Key{r.Key()}) == nil; cleared || len(r.RuleSets()) <= 1 {
		// One place changes as a whole, so there the failure left nothing.
		err = a.removeRecords([]doomed{{key: r.Key(), addrs: r.Addrs()}})
	} else {
		a.markDead(r, cause)
	}
	if err != nil {
		a.log.Warn("cannot undo the failed ADD; DEL or ip-masq sync will", "error", err)
	}
}

// warnAbout logs what is amiss with a revision that is in use all the same.
func (t *turn) warnAbout(log *slog.Logger, rev *revisions.Revision, p *policy.Policy) {
	if rev.Fault != nil {
		t.state.PolicyErrors++
		log.Error("a policy file is bad, so the last good policy stays in force", "error", rev.Fault)
	}
	if rev.Fresh {
		for _, warning := range rev.Warnings {
			log.Warn(warning.String())
		}
	}
	for _, entry := range p.SNAT {
		if (rev.Fresh || entry.Layer != policy.NetworkLayer) && !links.IsLocal(entry.To) {
			log.Warn("the node does not hold this snat address; replies come back only if it is routed here", "to", entry.To)
		}
	}
}
