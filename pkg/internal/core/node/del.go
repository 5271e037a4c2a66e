package node

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/records"
)

// Busy reports whether err is a wait for a lock that ran out.
func Busy(err error) bool { return errors.Is(err, nodelock.ErrBusy) || errors.Is(err, xtables.ErrBusy) }

// stalled reports whether err took a whole time-out to come.
func stalled(err error) bool { return Busy(err) || errors.Is(err, context.DeadlineExceeded) }

// Del removes an attachment. It has no error, because a failed DEL would stop
// the plugins before us from running theirs. What it cannot do, it leaves to the sweep.
func (n *Node) Del(a names.Attachment) {
	t, lockErr := n.begin("DEL " + a.ContainerID)
	if lockErr == nil {
		defer t.end()
	}
	r, err := n.store.Load(a.Key())
	log := n.logFor(a, r)
	if errors.Is(err, records.ErrNewer) {
		log.Warn("not deleted", "error", err)
		return
	}
	found, damaged := false, err != nil
	if err = lockErr; err == nil {
		found, err = t.del(a.Key(), r)
	}
	if err == nil && damaged {
		// Only the record could have named all its claims.
		err = n.store.Tidy()
	}
	switch {
	case err != nil && r != nil:
		n.markDead(r, err)
	case err != nil:
		log.Warn("DEL could not finish, and leaves the rest to the sweep", "error", err)
	case found:
		log.Info("deleted")
	}
}

func (n *Node) markDead(r *records.Record, cause error) {
	r.Dead = true
	n.logFor(r.Attachment, r).Warn("could not finish, and leaves the rest to the sweep", "error", errors.Join(cause, n.store.Save(r)))
}

func (t *turn) del(key names.Key, r *records.Record) (found bool, err error) {
	d := doomed{key: key}
	if r != nil {
		d.addrs = r.Addrs()
	}
	places, err := t.placesWhere(func(p backend.RuleSet) (bool, error) {
		if r != nil && !slices.Contains(r.RuleSets(), p) {
			return false, nil
		}
		return t.mayHoldOurs(p)
	})
	if err != nil {
		return false, err
	}

	forgetUnlessAnothers := func(addrs []netip.Addr) {
		t.forgetFlows(slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
			claimant := t.store.Claimant(addr)
			return claimant != "" && claimant != key
		}))
	}
	if r != nil && r.BootID == t.bootID {
		forgetUnlessAnothers(r.Owned())
	}
	var unrecorded []netip.Addr
	debris := false
	for _, place := range places {
		view, err := t.view(place)
		if err != nil {
			return false, err
		}
		debris = debris || view.HasOrphans()
		for _, held := range view.Installed() {
			if held.Key == key {
				found, unrecorded = true, append(unrecorded, held.Addresses...)
			}
		}
	}
	unrecorded = slices.DeleteFunc(unrecorded, func(addr netip.Addr) bool { return slices.Contains(d.addrs, addr) })
	d.addrs = append(d.addrs, unrecorded...)
	forgetUnlessAnothers(unrecorded)
	if found || r != nil || debris {
		if err := t.removeFrom(places, []names.Key{key}); err != nil {
			return false, err
		}
	}
	return found || r != nil, t.removeRecords([]doomed{d})
}

// doomed is an attachment that is to go, and every address that it may claim.
type doomed struct {
	key   names.Key
	addrs []netip.Addr
}

func (t *turn) removeFrom(places []backend.RuleSet, keys []names.Key) error {
	for _, place := range places {
		holds, err := t.mayHoldOurs(place)
		if err == nil && holds {
			err = t.change(place, backend.Change{Remove: keys})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// removeRecords comes after the rules are gone: a kill must leave a trail.
func (t *turn) removeRecords(all []doomed) error {
	errs := []error{t.editMapping(func(m records.Mapping) {
		for _, d := range all {
			delete(m, iptables.ContainerChain(d.key))
		}
	})}
	for _, d := range all {
		errs = append(errs, t.store.Remove(d.key, d.addrs))
	}
	return errors.Join(errs...)
}

// editMapping changes the mapping file. A damaged one is made again from the
// records, and a newer one is left alone.
func (t *turn) editMapping(edit func(records.Mapping)) error {
	before, err := t.store.Mapping()
	after := maps.Clone(before)
	switch {
	case errors.Is(err, records.ErrNewer):
		t.log.Warn("not updating the mapping file", "error", err)
		return nil
	case errors.Is(err, records.ErrCorrupt):
		t.log.Warn("making the mapping file again from the records", "error", err)
	case err != nil:
		return err
	}
	if edit(after); len(before) == 0 && (err != nil || len(after) > 0) {
		all, _, _ := t.store.All()
		noteUntagged(after, all)
		edit(after)
	}
	if err == nil && maps.Equal(before, after) {
		return nil
	}
	return t.store.SaveMapping(after)
}

func noteUntagged(m records.Mapping, all []*records.Record) {
	for _, r := range all {
		if r.Untagged() {
			m[iptables.ContainerChain(r.Key())] = r.Attachment
		}
	}
}

// forgetFlows deletes every flow from or to the addresses.
func (t *turn) forgetFlows(addrs []netip.Addr) {
	if len(addrs) > 0 {
		t.forgetMatching(func(f conntrack.Flow) bool { return slices.ContainsFunc(addrs, f.Involves) })
	}
}

// forgetMatching deletes conntrack entries in the background, since walking
// the table takes about as long as all the rest of a DEL.
func (t *turn) forgetMatching(match func(conntrack.Flow) bool) {
	t.flows.Wait()
	t.flows.Go(func() {
		if _, err := conntrack.Delete(&t.flowConn, match); errors.Is(err, conntrack.ErrUnsupported) {
			t.log.Debug("flows are left to time out", "error", err)
		} else if err != nil {
			t.log.Warn("flows are left to time out", "error", err)
		}
	})
}
