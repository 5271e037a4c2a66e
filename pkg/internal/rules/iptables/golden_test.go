package iptables

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/plan/plantest"
	"ip-masq/pkg/internal/rules/xtables"
)

// CHECK compares a running container's rules with these, so they change only with the layout.
func TestTheRulesAreAsReleased(t *testing.T) {
	for name, missing := range map[backend.Name]backend.Missing{backend.IPTablesLegacy: {}, backend.IPTablesNFT: {Native: true}} {
		var text strings.Builder
		for _, c := range plantest.Cases() {
			for _, f := range plan.Families() {
				chains := xtables.Chains{}
				for hook, top := range c.Compile(backend.RuleSetOf(name, f).Target(f, missing)) {
					if top != nil {
						fmt.Fprintf(&text, "# %s, IPv%d: %s starts at %s\n", c.Name, f, plan.Hook(hook), sharedChain(top))
						renderShared(chains, top, missing, nil)
					}
				}
				for _, chain := range slices.Sorted(maps.Keys(chains)) {
					for _, rule := range chains[chain] {
						fmt.Fprintln(&text, "-A", chain, rule)
					}
				}
			}
		}
		plantest.ExpectGolden(t, string(name)+".golden", text.String())
	}
}
