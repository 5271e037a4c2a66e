// Package iptables is the back end for iptables-legacy and iptables-nft. One
// Table serves one address family.
package iptables

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// Table is the iptables back end for the tool's family.
type Table struct {
	Tool *xtables.Tool
	// Conn is for looking into iptables-nft's tables.
	Conn     *nfnetlink.Conn
	ReadOnly bool
}

// Add implements backend.Table with a single restore. It deletes nothing,
// because on iptables-nft a delete makes the process wait 15 ms at exit.
func (t Table) Add(e *backend.Entry, s backend.Stamp) (backend.Stamp, error) {
	if s.Epoch == "" || e != nil && (e.Hooks()&^s.Hooks() != 0 || s.Flat >= mostFlat) {
		return s, backend.ErrReadFirst
	}
	a := addition{Table: t, next: s, inUse: slices.Clone(s.Chains)}
	if e != nil {
		a.add(e)
	}
	scripts, next, inUse := &a.scripts, a.next, slices.Compact(slices.Sorted(slices.Values(a.inUse)))
	legacy := t.Tool.Backend == backend.IPTablesLegacy
	switch {
	case legacy:
		askForListing(scripts, s, inUse)
	case !HoldsInNFTables(t.Conn, s, inUse):
		return s, backend.ErrReadFirst
	case e == nil:
		return s, nil
	}

	var script []byte
	for in := range tables {
		script = append(script, scripts[in].For(in.String())...)
	}
	listing, err := t.Tool.Restore(script)
	if _, refused := errors.AsType[*xtables.RunError](err); err != nil && !refused {
		return s, err
	}
	if err != nil || legacy && !listingHolds(listing, s, inUse) {
		return s, backend.ErrReadFirst
	}
	return next, nil
}

// addition writes the restore for one new attachment.
type addition struct {
	Table
	scripts [tables]xtables.Script
	next    backend.Stamp
	// inUse lists the chains in nat that the script relies on.
	inUse []string
	// made holds the branches and shared chains that it makes.
	made [tables]xtables.Chains
}

func (a *addition) add(e *backend.Entry) {
	a.made = [tables]xtables.Chains{{e.Key.Chain(): containerRules(e)}, {}, {}}
	for _, address := range e.Addresses {
		for h, program := range address.Program {
			in := hooks[h].table
			renderShared(a.made[in], program, e.Missing, func(chain string) bool { return a.relyOn(in, chain) })
		}
	}
	for in, made := range a.made {
		// -N fails if the attachment is there.
		for _, chain := range slices.Sorted(maps.Keys(made)) {
			a.scripts[in].Create(chain)
			for _, rule := range made[chain] {
				a.scripts[in].Do("-A", chain, rule)
			}
		}
	}
	for _, address := range e.Addresses {
		for h, hook := range hooks {
			if address.Program[h] != nil {
				a.dispatch(hook, address.Addr, dispatchRule(e, address, plan.Hook(h)))
			}
		}
	}
	first := e.Addresses[0]
	a.next.Last, a.next.Chains = first.Addr, witnesses(first.Addr, e.Key.Chain(), sharedChain(first.Program[plan.Late]), a.next.Branched)
	if !a.next.Branched {
		a.next.Flat += len(e.Addresses)
	}
}

func (a *addition) dispatch(h hook, addr netip.Addr, rule xtables.Rule) {
	chain, script := h.chainFor(addr, a.next.Branched), &a.scripts[h.table]
	if a.next.Branched && a.made[h.table][chain] == nil && !a.relyOn(h.table, chain) {
		a.made[h.table][chain] = []xtables.Rule{rule}
		script.Create(chain)
		script.Do("-I", h.chain, h.branchRule(blockOf(addr)))
	}
	script.Do("-I", chain, rule)
}

// relyOn reports whether a chain exists. Legacy cannot be asked, so there the
// restore fails if it does not.
func (a *addition) relyOn(in table, chain string) bool {
	if a.Tool.Backend != backend.IPTablesLegacy {
		if has, err := InNFTables(a.Tool.Family, in.String()).HasChain(a.Conn, chain); !has && err == nil {
			return false
		}
	}
	if in == nat {
		a.inUse = append(a.inUse, chain)
	}
	return true
}
