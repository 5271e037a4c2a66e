package foreign

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
)

const portsChain = "CNI-HOSTPORT-DNAT"

var errUnclear = errors.New("a rule of portmap's has a form that only iptables can read")

// quickReading is one reading of iptables-nft's tables by netlink.
type quickReading struct {
	*Plugins
	before, after backend.PortCache
	fresh         string
}

// QuickRead implements backend.Others.
func (p *Plugins) QuickRead(cache *backend.PortCache, fresh string) ([]backend.Claim, error) {
	q := quickReading{Plugins: p, before: *cache, fresh: fresh}
	q.after.Chains = make(map[backend.ChainVersion][]backend.Forward, len(cache.Chains)+1)
	traces := backend.Traces{Claims: make([]backend.Claim, 0, len(cache.Chains)+1)}
	for _, set := range backend.RuleSets() {
		read := p.readIPTables
		switch set.Backend {
		case backend.NFTables:
			read = p.readNFTables
		case backend.IPTablesNFT:
			read = q.read
		}
		if err := read(set, &traces); err != nil {
			return nil, err
		}
	}
	cache.Chains, cache.Changed = q.after.Chains, q.after.Changed || len(q.after.Chains) != len(q.before.Chains)
	return traces.Claims, nil
}

func (q *quickReading) read(set backend.RuleSet, into *backend.Traces) error {
	nat := iptables.InNFTables(set.Family, "nat")
	table, chains, err := nat.Census(q.Conn)
	if err != nil {
		return err
	}
	hasBridge := false
	for _, chain := range chains {
		switch pluginOf(chain.Name) {
		case backend.Bridge:
			hasBridge = true
		case backend.Portmap:
			forwards, err := q.forwards(nat, chain.Name, backend.ChainVersion{TableHandle: table.Handle, ChainHandle: chain.Handle, Uses: uint64(chain.Uses)})
			if err != nil {
				return err
			}
			for _, f := range forwards {
				into.Claims = append(into.Claims, backend.Claim{Plugin: backend.Portmap, RuleSet: set, Object: chain.Name, Addr: f.To, Port: f.Port})
			}
		}
	}
	if !hasBridge {
		return nil
	}
	jumps, err := nat.Rules(q.Conn, "POSTROUTING")
	for _, jump := range jumps {
		if summary := jump.Summary(); pluginOf(summary.Next) == backend.Bridge {
			into.Claims = append(into.Claims, backend.Claim{Plugin: backend.Bridge, RuleSet: set, Object: summary.Next, Addr: summary.Source.Addr()})
		}
	}
	return err
}

func (q *quickReading) forwards(nat nft.TableID, chain string, version backend.ChainVersion) ([]backend.Forward, error) {
	cached := q.before.Chains[version]
	if len(cached) > 0 && chain != q.fresh {
		q.after.Chains[version] = cached
		return cached, nil
	}
	rules, err := nat.Rules(q.Conn, chain)
	var found []backend.Forward
	for _, rule := range rules {
		switch summary := rule.Summary(); {
		case summary.Next != "":
		case !summary.To.IsValid() || summary.Port == 0 || summary.Protocol == 0:
			return nil, errUnclear
		default:
			found = append(found, backend.Forward{To: summary.To.Addr(), Port: portOf(summary)})
		}
	}
	// Before Linux 4.16 a table has no handle.
	if len(found) > 0 && version.TableHandle != 0 {
		q.after.Chains[version], q.after.Changed = found, q.after.Changed || !slices.Equal(found, cached)
	}
	return found, err
}

func portOf(s nft.Summary) backend.HostPort {
	return backend.HostPort{Protocol: s.Protocol, Addr: s.Destination.Addr(), Port: s.Port, ContainerPort: s.To.Port()}
}
