package iptables

import (
	"errors"
	"fmt"
	"os"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// ProbeChain exists only during a probe.
const ProbeChain = Prefix + "-PROBE"

// Probe finds out what the kernel and the tool lack. Only a rule that is
// really committed gives the right answer, so it uses a chain that nothing
// jumps to. If we are killed, the next change removes that chain as unused.
func Probe(tool *xtables.Tool) (backend.Missing, error) {
	try := func(rules ...xtables.Rule) error {
		var script xtables.Script
		script.Reset(ProbeChain)
		for _, rule := range rules {
			script.Do("-A", ProbeChain, rule)
		}
		_, err := tool.Restore(script.For("nat"))
		return err
	}
	refused := func(err error) bool {
		_, is := errors.AsType[*xtables.RunError](err)
		return is
	}
	basic := xtables.Rule(renderMatches(plan.Rule{AnyMark: 1, DNATed: true}) + "-j MASQUERADE")
	comment := xtables.Rule("-m comment --comment probe -j RETURN")
	netmap := xtables.Rule(renderAction(plan.Rule{Action: plan.Keep}, tool.Family, backend.Missing{}))
	random := xtables.Rule(renderAction(plan.Rule{Action: plan.Masquerade, Random: true}, tool.Family, backend.Missing{}))
	ipsec := xtables.Rule(renderMatches(plan.Rule{IPsec: true}) + "-j RETURN")

	type feature struct {
		rule   xtables.Rule
		lacked *bool
	}
	missing := backend.Missing{Random: !tool.KnowsRandomFully()}
	if tool.Backend == backend.IPTablesLegacy {
		_, err := legacySize(tool.Family, mangle)
		missing.Drop = errors.Is(err, os.ErrNotExist)
	}
	features := []feature{{comment, &missing.Comments}, {netmap, &missing.NETMAP}, {ipsec, &missing.IPsec}}
	all := []xtables.Rule{basic, comment, netmap, ipsec}
	if !missing.Random {
		features, all = append(features, feature{random, &missing.Random}), append(all, random)
	}
	err := try(all...)
	if refused(err) {
		if err = try(basic); refused(err) {
			return missing, fmt.Errorf("IPv%d %w: %w", tool.Family, backend.ErrNoNAT, err)
		}
		for i := 0; i < len(features) && err == nil; i++ {
			if err = try(features[i].rule); refused(err) {
				*features[i].lacked, err = true, nil
			}
		}
	}
	if err != nil {
		return missing, err
	}
	var cleanup xtables.Script
	cleanup.Delete(ProbeChain)
	_, err = tool.Restore(cleanup.For("nat"))
	return missing, err
}
