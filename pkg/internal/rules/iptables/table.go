// Package iptables is the back end for iptables-legacy and iptables-nft. One
// Table serves one address family.
package iptables

import (
	"errors"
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
	Conn *nfnetlink.Conn
}

// Add implements backend.Table with a single restore. It deletes nothing,
// because on iptables-nft a delete makes the process wait 15 ms at exit.
func (t Table) Add(e *backend.Entry, s backend.Stamp) (backend.Stamp, error) {
	if s.Epoch == "" || e != nil && e.Hooks()&^s.Hooks() != 0 {
		return s, backend.ErrReadFirst
	}
	var scripts [tables]xtables.Script
	next, inUse := s, s.Chains
	if e != nil {
		// -N fails if the attachment is there, and a jump if its policy is not.
		scripts[nat].Do("-N", e.Key.Chain(), "")
		for _, rule := range containerRules(e) {
			scripts[nat].Do("-A", e.Key.Chain(), rule)
		}
		for _, a := range e.Addresses {
			for h, hook := range hooks {
				if a.Program[h] != nil {
					scripts[hook.table].Do("-I", hook.chain, dispatchRule(e, a, plan.Hook(h)))
				}
			}
		}
		program := e.Addresses[0].Program
		next.Last, next.Chains = e.Addresses[0].Addr, []string{e.Key.Chain(), sharedChain(program[plan.Late])}
		inUse = slices.Concat(inUse, []string{sharedChain(program[plan.Early]), sharedChain(program[plan.Late])})
		slices.Sort(inUse)
		inUse = slices.Compact(inUse)
	}
	legacy := t.Tool.Backend == backend.IPTablesLegacy
	switch {
	case legacy:
		askForListing(&scripts, s, inUse)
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
