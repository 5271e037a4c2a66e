package iptables

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// iptables tries rules one by one. So on a crowded node a node-wide chain holds
// no container's rule, and leads to a branch for each block of addresses.
const (
	branchPrefix = Prefix + "B-"
	blockBits    = 6
	// The gap between the two keeps a node from changing its shape to and fro.
	mostFlat, fewestBranched = 64, 33
)

func blockOf(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, addr.BitLen()-blockBits).Masked()
}

// branch names the chain for a block of addresses.
func (h hook) branch(block netip.Prefix) string {
	const digits = 16
	return branchPrefix + names.Hash([]byte(h.chain+block.String()), digits)
}

func (h hook) branchRule(block netip.Prefix) xtables.Rule {
	return xtables.Rule("-s " + block.String() + " -g " + h.branch(block))
}

// chainFor names the chain in which an address has its rule.
func (h hook) chainFor(addr netip.Addr, branched bool) string {
	if branched {
		return h.branch(blockOf(addr))
	}
	return h.chain
}

// readDispatch returns a hook's rules by container address, in either shape.
// What is not ours stands under the zero address.
func (h hook) readDispatch(chains xtables.Chains) (rules map[netip.Addr][]xtables.Rule, branched bool) {
	rules = map[netip.Addr][]xtables.Rule{}
	for _, rule := range chains[h.chain] {
		block := rule.SourceRange()
		if !strings.HasPrefix(rule.Target(), branchPrefix) || !same(rule, h.branchRule(block)) {
			rules[rule.Source()] = append(rules[rule.Source()], rule)
			continue
		}
		branched = true
		for _, inner := range chains[rule.Target()] {
			addr := inner.Source()
			if !block.Contains(addr) {
				addr = netip.Addr{}
			}
			rules[addr] = append(rules[addr], inner)
		}
	}
	return rules, branched
}

// writeDispatch gives each address its rule, in the node-wide chain or in a branch.
func (e *edit) writeDispatch(h hook, want map[netip.Addr]xtables.Rule, branched bool) {
	top, branches := map[netip.Prefix]xtables.Rule{}, map[netip.Prefix]map[netip.Prefix]xtables.Rule{}
	for addr, rule := range want {
		if !branched {
			top[single(addr)] = rule
			continue
		}
		block := blockOf(addr)
		if branches[block] == nil {
			top[block], branches[block] = h.branchRule(block), map[netip.Prefix]xtables.Rule{}
		}
		branches[block][single(addr)] = rule
	}
	// Branches come first, so that what they led to before does not count as used.
	for _, block := range slices.SortedFunc(maps.Keys(branches), netip.Prefix.Compare) {
		e.writeBySource(h.branch(block), branches[block])
	}
	e.writeBySource(h.chain, top)
}

// writeBySource edits a chain that has one rule for each source.
func (e *edit) writeBySource(chain string, want map[netip.Prefix]xtables.Rule) {
	e.used[chain] = true
	var stale []xtables.Rule
	current := map[netip.Prefix]bool{}
	for _, rule := range e.have[chain] {
		if source := rule.SourceRange(); !current[source] && want[source] != "" && same(rule, want[source]) {
			current[source] = true
		} else {
			stale = append(stale, rule)
		}
	}
	// Each delete searches the chain, so past a few it is quicker to start afresh.
	const maxDeletes = 16
	if _, exists := e.have[chain]; !exists || len(stale) > maxDeletes {
		e.Reset(chain)
		stale, current = nil, nil
	}
	for _, rule := range stale {
		e.Do("-D", chain, rule)
	}
	for _, source := range slices.SortedFunc(maps.Keys(want), netip.Prefix.Compare) {
		e.markUsed(want[source].Target())
		if !current[source] {
			e.Do("-I", chain, want[source])
		}
	}
}

// witnesses lists the chains that are in use for as long as an address has its
// rules: those that its early and late rule lead to, and those that hold them.
func witnesses(addr netip.Addr, early, late string, branched bool) []string {
	chains := []string{early, late}
	if branched {
		chains = append(chains, hooks[plan.Early].branch(blockOf(addr)), hooks[plan.Late].branch(blockOf(addr)))
	}
	return chains
}
