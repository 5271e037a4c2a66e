package iptables

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

type view struct {
	tool    *xtables.Tool
	conn    *nfnetlink.Conn
	dump    *xtables.Dump
	dormant [tables]bool
	// dispatch holds the rules of each node-wide chain by container address.
	dispatch [plan.Hooks]map[netip.Addr][]xtables.Rule
	branched bool
	// faults remembers what was wrong with each shared chain that was compared, and with those that it leads to.
	faults [tables]map[string][]string
	// hooked says whether each built-in chain has our jump.
	hooked [plan.Hooks]bool
}

// Read implements backend.Table.
func (t Table) Read() (backend.View, error) {
	dump, err := t.Tool.Save()
	if errors.Is(err, xtables.ErrIncompatible) && !t.ReadOnly && t.removeReloaded() {
		dump, err = t.Tool.Save()
	}
	if err != nil {
		return nil, err
	}
	v := viewOf(dump)
	v.tool, v.conn = t.Tool, t.Conn
	return v, v.readDormant()
}

func viewOf(dump *xtables.Dump) *view {
	v := &view{dump: dump}
	for h := range plan.Hooks {
		hook := hooks[h]
		var branched bool
		v.dispatch[h], branched = hook.readDispatch(v.chains(h))
		v.branched = v.branched || branched
		v.hooked[h] = slices.ContainsFunc(hook.jumps(v.chains(h)), func(r xtables.Rule) bool { return same(r, hook.jump()) })
		v.faults[hook.table] = map[string][]string{}
	}
	return v
}

// chains returns the table that a hook is in.
func (v *view) chains(h plan.Hook) xtables.Chains { return hooks[h].table.in(v.dump) }

func ownerOf(rule xtables.Rule) (names.Key, bool) {
	name, found := strings.CutPrefix(rule.Target(), names.ChainPrefix)
	key, valid := names.ParseKey(name)
	return key, found && valid
}

func (v *view) Installed() []backend.Installed {
	return backend.Group(func(add func(names.Key, string, netip.Addr)) {
		for addr, rules := range v.dispatch[plan.Early] {
			for _, rule := range rules {
				if key, ok := ownerOf(rule); ok && addr.IsValid() {
					add(key, rule.Value("--comment"), addr)
				}
			}
		}
	})
}

// HasOrphans also finds what a kill between two tables' commits leaves in the first.
func (v *view) HasOrphans() bool {
	for addr := range v.dispatch[plan.Invalid] {
		if len(v.dispatch[plan.Early][addr]) == 0 {
			return true
		}
	}
	isOurs := func(chain string) bool { return strings.HasPrefix(chain, Prefix) }
	return len(v.dispatch[plan.Early]) == 0 && slices.ContainsFunc(slices.Collect(maps.Keys(v.dump.NAT)), isOurs)
}

func (v *view) Intact(s backend.Stamp) bool {
	if _, inEpoch := v.dump.NAT[epochPrefix+s.Epoch]; !inEpoch || v.dormant[nat] || len(v.dispatch[plan.Early][s.Last]) == 0 {
		return false
	}
	for _, h := range s.Hooks().All() {
		if len(hooks[h].jumps(v.chains(h))) == 0 || len(v.dispatch[h]) == 0 {
			return false
		}
		if !h.Optional() && len(v.dispatch[h]) != len(v.dispatch[plan.Early]) {
			return false
		}
	}
	for name, rules := range v.dump.NAT {
		if len(rules) == 0 && (strings.HasPrefix(name, sharedPrefix) || strings.HasPrefix(name, branchPrefix) || strings.HasPrefix(name, names.ChainPrefix)) {
			return false
		}
	}
	return true
}

func (v *view) InPlace() bool {
	for h := range plan.Hooks {
		if len(v.dispatch[h]) > 0 && !hooks[h].inPosition(v.chains(h)) {
			return false
		}
	}
	return true
}

func (v *view) Diff(e backend.Entry) ([]string, error) {
	faults := chainFaults(v.dump.NAT, e.Key.Chain(), containerRules(&e))
	for _, a := range e.Addresses {
		for h := range plan.Hooks {
			if a.Program[h] == nil {
				continue
			}
			hook := hooks[h]
			if v.dormant[hook.table] {
				faults = append(faults, v.dormantFault(hook.table))
			}
			if !v.hooked[h] {
				faults = append(faults, fmt.Sprintf("the jump from %s to %s is missing", hook.builtIn, hook.chain))
			}
			if got, want := v.dispatch[h][a.Addr], dispatchRule(&e, a, h); len(got) != 1 || !same(got[0], want) {
				faults = append(faults, fmt.Sprintf("the rule for %s in chain %s is missing or changed", a.Addr, hook.chain))
			}
			if foreign := v.dispatch[h][netip.Addr{}]; len(foreign) > 0 {
				faults = append(faults, fmt.Sprintf("chain %s holds %q, which is not ours", hook.chain, foreign[0]))
			}
			faults = append(faults, v.programFaults(h, a.Program[h], e.Missing)...)
		}
	}
	slices.Sort(faults)
	return slices.Compact(faults), nil
}

// programFaults compares each chain once, however many programs share it.
func (v *view) programFaults(h plan.Hook, c *plan.Chain, missing backend.Missing) []string {
	known := v.faults[hooks[h].table]
	faults, compared := known[c.Hash]
	if compared {
		return faults
	}
	want, own := xtables.Chains{}, sharedChain(c)
	renderShared(want, c, missing, func(chain string) bool { return chain != own })
	for name, rules := range want {
		faults = append(faults, chainFaults(v.chains(h), name, rules)...)
	}
	for _, r := range c.Rules {
		if r.Chain != nil {
			faults = append(faults, v.programFaults(h, r.Chain, missing)...)
		}
	}
	slices.Sort(faults)
	known[c.Hash] = slices.Compact(faults)
	return known[c.Hash]
}

func chainFaults(chains xtables.Chains, name string, want []xtables.Rule) []string {
	got, found := chains[name]
	if !found {
		return []string{"chain " + name + " is missing"}
	}
	for i := range want {
		if i >= len(got) || !same(got[i], want[i]) {
			return []string{fmt.Sprintf("rule %d of chain %s is missing or changed: it should be %q", i+1, name, want[i])}
		}
	}
	if len(got) > len(want) {
		return []string{fmt.Sprintf("chain %s holds %q, which is not ours", name, got[len(want)])}
	}
	return nil
}
