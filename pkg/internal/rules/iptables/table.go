// Package iptables is the back end for iptables-legacy and iptables-nft. One
// Table serves one address family.
package iptables

import (
	"errors"
	"slices"
	"strings"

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
	if s.Epoch == "" || e != nil && e.Addresses[0].Program[plan.Invalid] != nil && !s.Drops {
		return s, backend.ErrReadFirst
	}
	var nat, filter xtables.Script
	next, inUse := s, s.Chains
	if e != nil {
		// -N fails if the attachment is there, and a jump if its policy is not.
		nat.Do("-N", ContainerChain(e.Key), "")
		for _, rule := range containerRules(e) {
			nat.Do("-A", ContainerChain(e.Key), rule)
		}
		for _, a := range e.Addresses {
			nat.Do("-I", NodeChain, dispatchRule(e, a, plan.Early))
			nat.Do("-I", LateChain, dispatchRule(e, a, plan.Late))
			if a.Program[plan.Invalid] != nil {
				filter.Do("-I", DropChain, dispatchRule(e, a, plan.Invalid))
			}
		}
		program := e.Addresses[0].Program
		next.Last, next.Chains = e.Addresses[0].Addr, []string{ContainerChain(e.Key), sharedChain(program[plan.Late])}
		inUse = slices.Concat(inUse, []string{sharedChain(program[plan.Early]), sharedChain(program[plan.Late])})
		slices.Sort(inUse)
		inUse = slices.Compact(inUse)
	}
	legacy := t.Tool.Backend == backend.IPTablesLegacy
	switch {
	case legacy:
		askForListing(&nat, &filter, s, inUse)
	case !HoldsInNFTables(t.Conn, s, inUse):
		return s, backend.ErrReadFirst
	case e == nil:
		return s, nil
	}

	listing, err := t.Tool.Restore(append(nat.For("nat"), filter.For("filter")...))
	if _, refused := errors.AsType[*xtables.RunError](err); err != nil && !refused {
		return s, err
	}
	if err != nil || legacy && !listingHolds(listing, s, inUse) {
		return s, backend.ErrReadFirst
	}
	return next, nil
}

// jumps returns the rules of a hook's built-in chain that lead to us.
func jumps(chains xtables.Chains, h plan.Hook) []xtables.Rule {
	hook := hookOf(h)
	return slices.DeleteFunc(slices.Clone(chains[hook.builtIn]), func(r xtables.Rule) bool {
		return !strings.Contains(string(r), hook.chain) || r.Target() != hook.chain
	})
}

// inPlace reports whether a hook has one jump, where it belongs: last for the
// plain masquerade, and else first.
func inPlace(chains xtables.Chains, h plan.Hook) bool {
	hook, ours := hookOf(h), jumps(chains, h)
	if len(ours) != 1 || !same(ours[0], hook.jump) {
		return false
	}
	rules := chains[hook.builtIn]
	if h == plan.Late {
		return rules[len(rules)-1] == ours[0]
	}
	return rules[0] == ours[0]
}
