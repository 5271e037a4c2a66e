package iptables

import (
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// table is one of iptables' tables that holds rules of ours.
type table uint8

const (
	nat table = iota
	mangle
	filter
	// tables is their number.
	tables
)

func (t table) String() string {
	return [tables]string{nat: "nat", mangle: "mangle", filter: "filter"}[t]
}

func (t table) in(dump *xtables.Dump) xtables.Chains {
	return [tables]xtables.Chains{nat: dump.NAT, mangle: dump.Mangle, filter: dump.Filter}[t]
}

// hook is how a plan.Hook is reached: a rule in a built-in chain that jumps to
// a node-wide one.
type hook struct {
	table          table
	builtIn, chain string
	matches        string
	// last is set if the jump belongs after the other rules, not before them.
	last bool
}

// The hooks from plan.Steer on have no row: a policy that needs them is refused on iptables.
var hooks = [plan.Hooks]hook{
	plan.Early: {table: nat, builtIn: "POSTROUTING", chain: NodeChain},
	plan.Late:  {table: nat, builtIn: "POSTROUTING", chain: LateChain, last: true},
	// In FORWARD the replies of IPVS's servers are still invalid, and have the container's address.
	plan.Invalid: {table: mangle, builtIn: "POSTROUTING", chain: DropChain, matches: "-m conntrack --ctstate INVALID "},
}

// formerDrop is where releases before 0.3.0 had plan.Invalid. The first change takes it away.
var formerDrop = hook{table: filter, builtIn: "FORWARD", chain: DropChain}

func (h hook) jump() xtables.Rule { return xtables.Rule(h.matches + "-j " + h.chain) }

// jumps returns the rules of the built-in chain that lead to us.
func (h hook) jumps(chains xtables.Chains) []xtables.Rule {
	return slices.DeleteFunc(slices.Clone(chains[h.builtIn]), func(r xtables.Rule) bool {
		return !strings.Contains(string(r), h.chain) || r.Target() != h.chain
	})
}

// inPosition reports whether the hook has one jump, and that where it belongs.
func (h hook) inPosition(chains xtables.Chains) bool {
	ours := h.jumps(chains)
	if len(ours) != 1 || !same(ours[0], h.jump()) {
		return false
	}
	rules := chains[h.builtIn]
	if h.last {
		return rules[len(rules)-1] == ours[0]
	}
	return rules[0] == ours[0]
}

func isHookJump(chain string, rule xtables.Rule) bool {
	return slices.ContainsFunc(append(hooks[:], formerDrop), func(h hook) bool { return h.builtIn == chain && h.chain == rule.Target() })
}
