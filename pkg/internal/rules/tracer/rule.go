package tracer

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// Rule is a rule in nf_tables, or with no Handle a chain's policy.
type Rule struct {
	// Table is as nft names it, with its family.
	Table   string     `json:"table"`
	Chain   string     `json:"chain"`
	Handle  uint64     `json:"handle,omitempty"`
	Action  nft.Effect `json:"action"`
	Comment string     `json:"comment,omitempty"`
	// Text is the rule as iptables prints it, if it is one of iptables-nft's.
	Text string `json:"text,omitempty"`
	Ours bool   `json:"ours"`
}

type ruleFinder struct {
	conn nfnetlink.Conn
}

// find returns an event's rule if that translates, untracks or drops, or else nil.
func (f *ruleFinder) find(event nft.TraceEvent) *Rule {
	rule := &Rule{
		Table: event.Table.String(), Chain: event.Chain, Handle: event.Handle,
		Ours: event.Table == nftables.Ours() || event.Table == nftables.PathTable() || strings.HasPrefix(event.Chain, iptables.Prefix),
	}
	if event.Table.Family == unix.NFPROTO_BRIDGE {
		rule.Table = "bridge " + event.Table.Name
	}
	var listed []nft.Rule
	if event.Handle != 0 {
		listed, _ = event.Table.Rules(&f.conn, event.Chain) // a rule that has gone stays undescribed
	}
	position := slices.IndexFunc(listed, func(r nft.Rule) bool { return r.Handle() == event.Handle })
	if position >= 0 {
		rule.Action, rule.Comment = listed[position].Summary().Effect, listed[position].Comment
	}
	telling := []nft.Effect{nft.Masquerades, nft.SNATs, nft.DNATs, nft.NetMaps, nft.Untracks}
	switch {
	case event.Drops && rule.Action != nft.Rejects:
		rule.Action = nft.Drops
	case !event.Drops && !slices.Contains(telling, rule.Action):
		return nil
	}
	if position >= 0 && !rule.Ours {
		rule.Text = iptablesText(event, position, len(listed))
	}
	return rule
}

// iptablesText is "" unless iptables-nft lists the chain with as many rules.
func iptablesText(event nft.TraceEvent, position, count int) string {
	family := plan.IPv4
	if event.Table.Family == unix.NFPROTO_IPV6 {
		family = plan.IPv6
	}
	if !slices.Contains([]string{"raw", "mangle", "nat", "filter"}, event.Table.Name) || event.Table.Family == unix.NFPROTO_INET {
		return ""
	}
	tools := xtables.Tools{Probes: &backend.Probes{}}
	tool, err := tools.For(backend.RuleSetOf(backend.IPTablesNFT, family))
	if err != nil {
		return ""
	}
	tables, _ := tool.List() // the handle names the rule all the same
	if rules := tables[event.Table.Name].Chains[event.Chain]; len(rules) == count {
		return string(rules[position])
	}
	return ""
}

// String names the rule so that its owner's tool can find it.
func (r *Rule) String() string {
	switch {
	case r.Handle == 0:
		return fmt.Sprintf("the policy of chain %s in table %s", r.Chain, r.Table)
	case r.Ours:
		return fmt.Sprintf("ip-masq's own, in table %s", r.Table)
	case r.Text != "":
		return fmt.Sprintf("-A %s %s (table %s)", r.Chain, r.Text, r.Table)
	case r.Comment != "":
		return fmt.Sprintf("%s in table %s, chain %s, handle %d (%q)", r.Action, r.Table, r.Chain, r.Handle, r.Comment)
	}
	return fmt.Sprintf("%s in table %s, chain %s, handle %d", r.Action, r.Table, r.Chain, r.Handle)
}
