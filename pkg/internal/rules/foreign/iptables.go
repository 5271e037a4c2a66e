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
	"ip-masq/pkg/internal/rules/xtables"
)

// line is a rule and the chain that it stands in.
type line struct {
	chain string
	rule  xtables.Rule
}

// chain is one container's chain of one plugin. An ID that returns finds its
// old chain, so that may hold a dead claim before a live one.
type chain struct {
	name   string
	plugin backend.Plugin
	// lines holds its rules in order, and then the jumps to it.
	lines []line
}

// IsChain reports whether bridge or portmap makes chains of such a name.
func IsChain(name string) bool { return pluginOf(name) != "" }

func pluginOf(chain string) backend.Plugin {
	const nameLen = 28
	isHash := func(prefix string) bool {
		hash, found := strings.CutPrefix(chain, prefix)
		return found && len(chain) == nameLen && strings.Trim(hash, "0123456789abcdef") == ""
	}
	switch {
	case isHash("CNI-"):
		return backend.Bridge
	case isHash("CNI-DN-"):
		return backend.Portmap
	}
	return ""
}

func chainsIn(nat xtables.Chains) map[string]*chain {
	found := map[string]*chain{}
	for name, rules := range nat {
		if plugin := pluginOf(name); plugin != "" {
			found[name] = &chain{name: name, plugin: plugin}
			for _, rule := range rules {
				found[name].lines = append(found[name].lines, line{name, rule})
			}
		}
	}
	for name, rules := range nat {
		for _, rule := range rules {
			if !strings.Contains(string(rule), " CNI-") {
				continue
			}
			if c := found[rule.Target()]; c != nil && c.name != name {
				c.lines = append(c.lines, line{name, rule})
			}
		}
	}
	return found
}

// claimOf returns the address that a line names: bridge's in a jump, and
// portmap's in a DNAT. The chain's other lines serve all its claims.
func (c *chain) claimOf(l line) (addr netip.Addr, port backend.HostPort) {
	if c.plugin == backend.Bridge {
		if l.chain == c.name {
			return addr, port
		}
		return l.rule.Source(), port
	}
	to, err := netip.ParseAddrPort(l.rule.Value("--to-destination"))
	if err != nil {
		return addr, port
	}
	number, _ := strconv.ParseUint(l.rule.Value("--dport"), 10, 16)
	protocol, _ := config.ParseProtocol(l.rule.Value("-p"))
	host, _ := netip.ParsePrefix(l.rule.Value("-d"))
	return to.Addr(), backend.HostPort{Protocol: protocol, Addr: host.Addr(), Port: uint16(number), ContainerPort: to.Port()}
}

func (c *chain) isShared(l line) bool {
	addr, _ := c.claimOf(l)
	return !addr.IsValid()
}

// owner believes a comment only if its names hash to the chain's.
func (c *chain) owner() names.Attachment {
	for _, l := range c.lines {
		var a names.Attachment
		_, err := fmt.Sscanf(strings.TrimPrefix(l.rule.Value("--comment"), "dnat "), "name: %q id: %q", &a.Network, &a.ContainerID)
		if err == nil && (a.BridgeChain() == c.name || a.PortmapChain() == c.name) {
			return a
		}
	}
	return names.Attachment{}
}

func (p *Plugins) readIPTables(set backend.RuleSet, into *backend.Traces) error {
	if may, err := p.MayHaveChains(set); !may || err != nil {
		return err
	}
	dump, err := p.Tools.Save(set)
	if err != nil {
		return err
	}
	p.readChains(set, dump.NAT, into)
	return nil
}

func (p *Plugins) readChains(set backend.RuleSet, nat xtables.Chains, into *backend.Traces) {
	chains, portsHooked := chainsIn(nat), jumpsTo(nat["PREROUTING"], portsChain)
	for _, name := range slices.Sorted(maps.Keys(chains)) {
		c := chains[name]
		claim := backend.Claim{Plugin: c.plugin, RuleSet: set, Object: name, Owner: c.owner(), Empty: len(c.lines) == 0}
		claim.Unhooked = c.plugin == backend.Portmap && (!portsHooked || len(c.lines) == len(nat[name]))
		if !slices.ContainsFunc(c.lines, func(l line) bool { return !c.isShared(l) }) {
			into.Orphans = append(into.Orphans, p.refer(claim, rules{chain: c}))
			continue
		}
		for _, l := range c.lines {
			if claim.Addr, claim.Port = c.claimOf(l); claim.Addr.IsValid() {
				into.Claims = append(into.Claims, p.refer(claim, rules{chain: c, own: []line{l}}))
			}
		}
	}
}

func (p *Plugins) restore(set backend.RuleSet, claims []rules, write func([]rules, map[string]*chain) []byte) error {
	tool, err := p.Tools.For(set)
	if err != nil {
		return err
	}
	dump, err := tool.Save()
	if err != nil {
		return err
	}
	if script := write(claims, chainsIn(dump.NAT)); len(script) > 0 {
		_, err = tool.Restore(script)
	}
	return err
}

// byChain returns the chains of the claims, as they were read, and the claims' own lines.
func byChain(claims []rules) (chains []*chain, own map[*chain][]line) {
	own = map[*chain][]line{}
	for _, r := range claims {
		if _, met := own[r.chain]; !met {
			chains = append(chains, r.chain)
		}
		own[r.chain] = append(own[r.chain], r.own...)
	}
	return chains, own
}

// removal deletes rule by rule, so that it fails if an ADD has added one since.
func removal(claims []rules, now map[string]*chain) []byte {
	var script xtables.Script
	chains, own := byChain(claims)
	for _, read := range chains {
		current := now[read.name]
		if current == nil {
			continue
		}
		isDead := func(l line) bool { return slices.Contains(own[read], l) }
		isNeeded := func(l line) bool { return !isDead(l) && (!read.isShared(l) || !slices.Contains(read.lines, l)) }
		whole := !slices.ContainsFunc(current.lines, isNeeded)
		for _, l := range current.lines {
			if whole || isDead(l) {
				script.Do("-D", l.chain, l.rule)
			}
		}
		if whole {
			script.DeleteEmpty(read.name)
		}
	}
	return script.For("nat")
}

// restoration adds what is missing of the claims, and of the lines that they share.
func restoration(claims []rules, now map[string]*chain) []byte {
	var script xtables.Script
	chains, own := byChain(claims)
	for _, read := range chains {
		var present []line
		if current := now[read.name]; current != nil {
			present = current.lines
		} else {
			script.Do("-N", read.name, "")
		}
		for _, l := range read.lines {
			if (read.isShared(l) || slices.Contains(own[read], l)) && !slices.Contains(present, l) {
				script.Do("-A", l.chain, l.rule)
			}
		}
	}
	return script.For("nat")
}
