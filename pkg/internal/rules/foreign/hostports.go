package foreign

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/xtables"
)

// portmap adds a rule only if `iptables -C` does not find it. The -C of
// ip6tables-legacy 1.8.9 ignores the options of matches and targets, so there any
// old rule in a returning ID's chain passes for the new one, whatever its port
// and DNAT address. Removing the old rule alone would leave the port with none.

// RemoveForwards implements backend.Others.
func (p *Plugins) RemoveForwards(claims []backend.Claim) error {
	return p.change(claims, p.removeNative, func(claims []rules, now map[string]*chain) []byte {
		var script xtables.Script
		for _, r := range claims {
			for _, l := range r.own {
				if current := now[r.chain.name]; current != nil && slices.Contains(current.lines, l) {
					script.Do("-D", l.chain, l.rule)
				}
			}
		}
		return script.For("nat")
	})
}

// CompletePorts implements backend.Others.
func (p *Plugins) CompletePorts(chainName string, to netip.Addr, ports []backend.HostPort) error {
	set := backend.SkipsPorts()
	if may, err := p.MayHaveChains(set); !may || err != nil {
		return err
	}
	err := p.restore(set, nil, func(_ []rules, now map[string]*chain) []byte {
		var script xtables.Script
		for _, port := range ports {
			if c := now[chainName]; c != nil && !port.Addr.Is4() {
				c.complete(&script, to, port)
			}
		}
		return script.For("nat")
	})
	if err != nil {
		return fmt.Errorf("completing portmap's chain %s in %s: %w", chainName, set, err)
	}
	return nil
}

// complete models the missing rules on those that portmap mistook for them,
// which show its settings. With none of the port's protocol, it mistook nothing.
func (c *chain) complete(script *xtables.Script, to netip.Addr, port backend.HostPort) {
	var jumps, hairpins []line
	for _, l := range c.lines {
		protocol, _ := config.ParseProtocol(l.rule.Value("-p"))
		switch {
		case protocol != port.Protocol:
		case l.chain != c.name:
			jumps = append(jumps, l)
		case c.isShared(l):
			hairpins = append(hairpins, l)
		}
	}
	if len(jumps) == 0 {
		return
	}
	protocol, number := jumps[0].rule.Value("-p"), strconv.Itoa(int(port.Port))
	add := func(command string, l line) {
		if !slices.Contains(c.lines, l) {
			script.Do(command, l.chain, l.rule)
			c.lines = append(c.lines, l)
		}
	}

	takesPort := func(l line) bool { return slices.Contains(strings.Split(l.rule.Value("--dports"), ","), number) }
	if model := jumps[0]; !slices.ContainsFunc(jumps, takesPort) {
		jump := strings.Replace(string(model.rule), "--dports "+model.rule.Value("--dports"), "--dports "+number, 1)
		add("-A", line{model.chain, xtables.Rule(jump)})
	}

	// These are written as ip6tables lists them, so that they can be compared.
	match := fmt.Sprintf("-p %[1]s -m %[1]s --dport %[2]s", protocol, number)
	if port.Addr.IsValid() && !port.Addr.IsUnspecified() {
		match = fmt.Sprintf("-d %s/128 %s", port.Addr, match)
	}
	for _, model := range hairpins {
		hairpin := match + " -j " + model.rule.Target()
		if source := model.rule.Value("-s"); source != "" {
			hairpin = "-s " + source + " " + hairpin
		}
		add("-I", line{c.name, xtables.Rule(hairpin)})
	}
	forward := fmt.Sprintf("%s -j DNAT --to-destination %s", match, netip.AddrPortFrom(to, port.ContainerPort))
	add("-A", line{c.name, xtables.Rule(forward)})
}
