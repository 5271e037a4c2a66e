// Package iptables is the back end for iptables-legacy and iptables-nft. One
// Table serves one address family.
package iptables

import (
	"errors"
	"slices"
	"strings"

	"ip-masq/pkg/internal/kernel"
	"ip-masq/pkg/internal/plan"
	"ip-masq/pkg/internal/xtables"
)

// Table is the iptables back end for the tool's family.
type Table struct {
	Tool *xtables.Tool
}

// Add implements kernel.Table with a single restore, which also lists the few
// chains that show whether the stamp holds. It deletes nothing, because on
// iptables-nft a delete makes the process wait 15 ms at exit.
func (t Table) Add(e *kernel.Entry, s kernel.Stamp) (kernel.Stamp, error) {
	if s.Epoch == "" || e != nil && e.Addresses[0].Program[plan.Invalid] != nil && !s.Drops {
		return s, kernel.ErrReadFirst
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
	nat.Do("-S", "POSTROUTING", "")
	nat.Do("-S", epochPrefix+s.Epoch, "")
	for _, chain := range inUse {
		nat.Do("-L", chain, "-n")
	}
	if s.Drops {
		filter.Do("-S", "FORWARD", "")
	}

	listing, err := t.Tool.Restore(append(nat.For("nat"), filter.For("filter")...))
	if _, refused := errors.AsType[*xtables.RunError](err); err != nil && !refused {
		return s, err
	}
	if err != nil || !listingHolds(listing, s, inUse) {
		return s, kernel.ErrReadFirst
	}
	return next, nil
}

func listingHolds(listing string, s kernel.Stamp, inUse []string) bool {
	listed := xtables.ParseDump("*nat\n" + listing).NAT
	if !strings.Contains(listing, "-N "+epochPrefix+s.Epoch) || !inPlace(listed, plan.Early) || !inPlace(listed, plan.Late) ||
		s.Drops && !inPlace(listed, plan.Invalid) {
		return false
	}
	for _, chain := range inUse {
		_, section, found := strings.Cut(listing, "Chain "+chain+" (")
		// After the count of references comes a heading, and then the rules.
		lines := strings.SplitN(section, "\n", 4)
		if !found || strings.HasPrefix(section, "0 ") || len(lines) < 4 || lines[2] == "" ||
			strings.HasPrefix(lines[2], "Chain ") || strings.HasPrefix(lines[2], "-") {
			return false
		}
	}
	return true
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
