package tracer

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// LegacyCatchAll returns the rule or the policy by which iptables-legacy drops all
// that it has not accepted in a hook, or nil. The kernel names none of its rules.
// The Trail holds all of the table's chains, and Table is empty.
func LegacyCatchAll(f plan.Family, hook Stage) *Rule {
	tools := xtables.Tools{Probes: &backend.Probes{}}
	tool, err := tools.For(backend.RuleSetOf(backend.IPTablesLegacy, f))
	if err != nil || !xtables.LegacyInUse(f) {
		return nil
	}
	tables, _ := tool.List() // what cannot be listed has none
	filter := tables["filter"]
	rule := &Rule{
		Chain: strings.ToUpper(string(hook)), Command: filepath.Base(tool.Path),
		Trail: slices.Sorted(maps.Keys(filter.Chains)), id: nft.TableID{Name: "filter"},
	}
	for i, listed := range filter.Chains[rule.Chain] {
		effect := nft.EffectOfTarget(listed.Target())
		if strings.HasPrefix(string(listed), "-j ") && (effect == nft.Drops || effect == nft.Rejects) {
			rule.Number, rule.Text = i+1, string(listed)
			return rule
		}
	}
	if filter.Policies[rule.Chain] != "DROP" {
		return nil
	}
	return rule
}
