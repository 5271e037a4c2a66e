package iptables

import (
	"slices"
	"strings"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
)

// wasReloaded reports whether a chain is a stamp's late one, and nft has loaded its rules from
// a saved listing. They may then be wrong: nft 1.0.6 lists IPv6's masquerade as nothing at all.
func wasReloaded(s backend.Stamp, chain string, rules []nft.Rule) bool {
	isLate := len(s.Chains) > 1 && chain == s.Chains[1]
	return isLate && slices.ContainsFunc(rules, func(rule nft.Rule) bool { return rule.Exprs.IsNative() })
}

// removeReloaded takes our chains out of a nat table that nft has loaded from a
// saved listing. That makes native rules of ours, and iptables then refuses the
// whole table. It leaves them if the table would stay unreadable, since
// nothing could replace them. It reports whether it removed any.
func (t Table) removeReloaded() bool {
	b := nft.Batch{Table: InNFTables(t.Tool.Family, nat.String())}
	chains, err := b.Table.Chains(t.Conn)
	if err != nil {
		return false
	}
	rules, err := b.Table.Rules(t.Conn, "")
	if err != nil {
		return false
	}
	isOurs := func(chain string) bool { return strings.HasPrefix(chain, Prefix) }
	for _, rule := range rules {
		switch next, _ := rule.Exprs.Uses(); {
		case isOurs(rule.Chain):
		case isOurs(next):
			b.DeleteRule(rule)
		case rule.Exprs.IsNative():
			return false
		}
	}
	chains = slices.DeleteFunc(chains, func(chain string) bool { return !isOurs(chain) })
	for _, chain := range chains {
		b.FlushChain(chain)
	}
	for _, chain := range chains {
		b.DeleteChain(chain)
	}
	return len(chains) > 0 && b.Commit(t.Conn) == nil
}
