package nftables

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/plan/plantest"
)

// CHECK compares a running container's rules with these, so they change only with the layout.
// Each line has a chain, its number of rules, and a digest of their netlink encoding.
func TestTheRulesAreAsReleased(t *testing.T) {
	var text strings.Builder
	met := map[string]bool{}
	var describe func(c *plan.Chain)
	describe = func(c *plan.Chain) {
		if c == nil || met[chainName(c)] {
			return
		}
		met[chainName(c)] = true
		fmt.Fprintf(&text, "%s %d %.8x\n", chainName(c), len(c.Rules), sha256.Sum256(fmt.Append(nil, chainRules(c))))
		for _, r := range c.Rules {
			if r.ToSet != nil {
				fmt.Fprintln(&text, setName(r.ToSet), r.ToSet.Spans())
			}
			describe(r.Chain)
		}
	}
	for hook := range plan.Hooks {
		fmt.Fprintf(&text, "%s %s %d %d %.8x\n", hook, baseChains[hook].Type, baseChains[hook].Number, baseChains[hook].Priority, sha256.Sum256(fmt.Append(nil, hookRules(hook))))
	}
	for _, c := range plantest.Cases() {
		for _, f := range plan.Families() {
			fmt.Fprintf(&text, "# %s, IPv%d\n", c.Name, f)
			for _, top := range c.Compile(plan.Target{Family: f, Random: true}) {
				describe(top)
			}
		}
	}
	plantest.ExpectGolden(t, "nftables.golden", text.String())
}
