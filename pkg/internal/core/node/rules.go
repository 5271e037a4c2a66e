package node

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/internal/store/records"
)

// entry returns the rules that a record should have in a place; nil for none.
func (t *turn) entry(r *records.Record, place backend.RuleSet) (*backend.Entry, error) {
	if r.Backend != place.Backend {
		return nil, nil
	}
	p, err := t.Policy(r)
	if err != nil {
		return nil, err
	}
	e := &backend.Entry{Names: r.Attachment, Key: r.Key()}
	for _, f := range families(r, &p) {
		if backend.RuleSetOf(r.Backend, f) != place {
			continue
		}
		e.Missing = *r.Missing(f)
		target := plan.Target{Network: r.Network, Family: f, Layout: r.Layout, Random: !e.Missing.Random, SplitHooks: r.Backend == backend.NFTables}
		if e.Missing.NETMAP {
			target.Variant = "accept"
		}
		program := plan.Compile(&p, r.Subject(), target, &t.sets)
		for _, addr := range r.Owned() {
			if plan.FamilyOf(addr) == f {
				e.Addresses = append(e.Addresses, backend.Address{Addr: addr, Program: program})
			}
		}
	}
	if len(e.Addresses) == 0 {
		return nil, nil
	}
	return e, nil
}

// converge makes the kernel follow one record, in those places.
func (t *turn) converge(r *records.Record, places []backend.RuleSet) error {
	for _, place := range places {
		e, err := t.entry(r, place)
		if err != nil {
			return err
		}
		change := backend.Change{Remove: []names.Key{r.Key()}}
		if e != nil {
			change = backend.Change{Put: []backend.Entry{*e}}
		} else if holds, err := t.mayHoldOurs(place); err != nil {
			return err
		} else if !holds {
			continue
		}
		if err := t.change(place, change); err != nil {
			return err
		}
	}
	return nil
}

// addQuickly tries the short way for a new entry, or with nil only checks a
// place, and takes the long way if it must.
func (t *turn) addQuickly(place backend.RuleSet, e *backend.Entry) error {
	table, err := t.table(place)
	if err != nil {
		return err
	}
	stamp, err := table.Add(e, t.state.Stamp(place))
	t.forget(place)
	switch {
	case err == nil:
		t.state.SetStamp(stamp)
		return nil
	case !errors.Is(err, backend.ErrReadFirst):
		return err
	case e == nil:
		return t.change(place, backend.Change{})
	}
	return t.change(place, backend.Change{Put: []backend.Entry{*e}})
}

// change reads a place and applies c. If the rules there were flushed,
// restored or pushed out of place, it also puts back every live container's.
func (t *turn) change(place backend.RuleSet, c backend.Change) error {
	// Other programs may change or flush rules between our reading and writing.
	const attempts = 3
	var err error
	for range attempts {
		err = t.changeOnce(place, c)
		t.forget(place)
		if _, refused := errors.AsType[*xtables.RunError](err); !refused && !errors.Is(err, os.ErrNotExist) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("changing the %s rules: %w", place, err)
	}
	return nil
}

func (t *turn) changeOnce(place backend.RuleSet, c backend.Change) error {
	view, err := t.view(place)
	if err != nil {
		return err
	}
	stamp := t.state.Stamp(place)
	intact, inPlace := view.Intact(stamp), view.InPlace()
	asked := len(c.Put)
	if !intact || !inPlace {
		c.Thorough = c.Thorough || !intact
		if c, err = t.withEveryLive(place, c); err != nil {
			return err
		}
	}
	next, err := view.Apply(c, stamp)
	if err != nil {
		return err
	}
	t.state.SetStamp(next)

	t.lostRules = t.lostRules || !intact
	if !intact && len(view.Installed()) > 0 {
		// Restored rules may be those of dead containers.
		for _, network := range t.state.Networks {
			network.Swept = time.Time{}
		}
	}
	if !intact && stamp.Epoch != "" {
		t.state.DriftRepairs++
		t.log.Warn("the rules had been flushed or replaced, and were put back", "place", place.String(), "containers", len(c.Put))
	} else if !inPlace {
		t.log.Debug("our jumps were out of place, and were put back", "place", place.String(), "containers", len(c.Put)-asked)
	}
	return nil
}

func (t *turn) withEveryLive(place backend.RuleSet, c backend.Change) (backend.Change, error) {
	all, _, err := t.store.All()
	return t.with(liveAmong(all, t.bootID), place, c), err
}

// with adds the records that c does not mention. Where two claim one address,
// c's or else the newer has it.
func (t *turn) with(live []*records.Record, place backend.RuleSet, c backend.Change) backend.Change {
	mentioned, taken := c.Keys(), c.Addresses()
	c.Put, c.Remove = slices.Clone(c.Put), slices.Clone(c.Remove)
	for _, r := range slices.Backward(live) {
		if mentioned[r.Key()] || !slices.Contains(r.RuleSets(), place) {
			continue
		}
		e, err := t.entry(r, place)
		if err != nil {
			t.logFor(r.Attachment, r).Warn("cannot put the rules back", "error", err)
			continue
		}
		if e != nil {
			e.Addresses = slices.DeleteFunc(e.Addresses, func(a backend.Address) bool { return taken[a.Addr] })
		}
		if e == nil || len(e.Addresses) == 0 {
			c.Remove = append(c.Remove, r.Key())
			continue
		}
		c.Put = append(c.Put, *e)
		addrs := make([]netip.Addr, len(e.Addresses))
		for i, a := range e.Addresses {
			addrs[i], taken[a.Addr] = a.Addr, true
		}
		if t.store.Claimant(addrs[0]) == "" {
			// Best effort: the index is only a hint.
			_ = t.store.Claim(r.Key(), addrs)
		}
	}
	return c
}

// placesInUse lists the places that have a stamp or one of the records.
func (t *turn) placesInUse(live []*records.Record) []backend.RuleSet {
	return slices.DeleteFunc(backend.RuleSets(), func(place backend.RuleSet) bool {
		needs := func(r *records.Record) bool {
			if !slices.Contains(r.RuleSets(), place) {
				return false
			}
			e, _ := t.entry(r, place)
			return e != nil
		}
		return t.state.Stamp(place).Epoch == "" && !slices.ContainsFunc(live, needs)
	})
}

// checkOtherPlaces extends an ADD's repairs to the places that it did not use.
// Their faults are not this container's, so they do not fail it.
func (t *turn) checkOtherPlaces(done []backend.RuleSet) {
	var live []*records.Record
	if t.lostRules {
		// The state may have been lost too, so the stamps do not list them all.
		all, _, _ := t.store.All()
		live = liveAmong(all, t.bootID)
	}
	for _, place := range t.placesInUse(live) {
		if !slices.Contains(done, place) {
			if err := t.addQuickly(place, nil); err != nil {
				t.log.Warn("cannot check other containers' rules", "error", err)
			}
		}
	}
}
