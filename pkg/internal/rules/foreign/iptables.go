package foreign

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

func pluginOf(chain string) string {
	isHash := func(prefix string) bool {
		hash, found := strings.CutPrefix(chain, prefix)
		return found && len(chain) == chainNameLen && strings.Trim(hash, "0123456789abcdef") == ""
	}
	switch {
	case isHash(bridgePrefix):
		return Bridge
	case isHash(portmapPrefix):
		return Portmap
	}
	return ""
}

// InIPTables returns the plugins' chains in a nat table.
func InIPTables(place backend.RuleSet, nat xtables.Chains) []Rules {
	found := map[string]*Rules{}
	for chain, rules := range nat {
		if plugin := pluginOf(chain); plugin != "" {
			found[chain] = &Rules{Plugin: plugin, RuleSet: place, Chain: chain}
			for _, rule := range rules {
				found[chain].readOwnRule(rule)
			}
		}
	}
	eachJump(nat, func(_ string, jump xtables.Rule) {
		if r := found[jump.Target()]; r != nil {
			r.readComment(jump)
			if r.Plugin == Bridge {
				r.addAddress(jump.Source())
			}
		}
	})
	var all []Rules
	for _, chain := range slices.Sorted(maps.Keys(found)) {
		all = append(all, *found[chain])
	}
	return all
}

func eachJump(nat xtables.Chains, visit func(chain string, jump xtables.Rule)) {
	for chain, rules := range nat {
		for _, rule := range rules {
			if strings.Contains(string(rule), " "+bridgePrefix) {
				visit(chain, rule)
			}
		}
	}
}

func (r *Rules) readOwnRule(rule xtables.Rule) {
	r.readComment(rule)
	to, err := netip.ParseAddrPort(rule.Value("--to-destination"))
	if err != nil {
		return
	}
	r.addAddress(to.Addr())
	if port, err := strconv.ParseUint(rule.Value("--dport"), 10, 16); err == nil {
		protocol, _ := config.ParseProtocol(rule.Value("-p"))
		r.HostPorts = append(r.HostPorts, HostPort{protocol, uint16(port)})
	}
}

// readComment believes a comment only if its names hash to the chain's.
func (r *Rules) readComment(rule xtables.Rule) {
	if r.ContainerID != "" {
		return
	}
	var network, id string
	_, err := fmt.Sscanf(strings.TrimPrefix(rule.Value("--comment"), "dnat "), "name: %q id: %q", &network, &id)
	if err == nil && ChainName(r.Plugin, network, id) == r.Chain {
		r.Network, r.ContainerID = network, id
	}
}

// RemoveChains deletes chains, with every jump to them, in one restore.
func RemoveChains(tool *xtables.Tool, doomed []Rules) error {
	dump, err := tool.Save()
	if err != nil {
		return err
	}
	var script xtables.Script
	chains := map[string]bool{}
	for _, r := range doomed {
		chains[r.Chain] = true
		script.Delete(r.Chain)
	}
	eachJump(dump.NAT, func(chain string, jump xtables.Rule) {
		if chains[jump.Target()] && !chains[chain] {
			script.Do("-D", chain, jump)
		}
	})
	_, err = tool.Restore(script.For("nat"))
	return err
}

// WriteMasquerade adds what bridge's ipMasq makes for a container's addresses
// of one family, to the letter, so that bridge's DEL will find it.
func WriteMasquerade(script *xtables.Script, nat xtables.Chains, a names.Attachment, addresses []netip.Prefix, comments bool) {
	chain, tag := ChainName(Bridge, a.Network, a.ContainerID), ""
	if comments {
		tag = fmt.Sprintf("-m comment --comment %q ", fmt.Sprintf("name: %q id: %q", a.Network, a.ContainerID))
	}
	script.Reset(chain)
	for _, own := range addresses {
		script.Do("-A", chain, xtables.Rule(fmt.Sprintf("-d %s %s-j ACCEPT", own.Masked(), tag)))
		hasJump := func(r xtables.Rule) bool { return r.Target() == chain && r.Source() == own.Addr() }
		if !slices.ContainsFunc(nat["POSTROUTING"], hasJump) {
			script.Do("-A", "POSTROUTING", xtables.Rule(fmt.Sprintf("-s %s %s-j %s", own.Addr(), tag, chain)))
		}
	}
	multicast := "224.0.0.0/4"
	if plan.FamilyOf(addresses[0].Addr()) == plan.IPv6 {
		multicast = "ff00::/8"
	}
	script.Do("-A", chain, xtables.Rule(fmt.Sprintf("! -d %s %s-j MASQUERADE", multicast, tag)))
}
