package tracer

import (
	"fmt"
	"net/netip"
	"path/filepath"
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
	// Text is the rule as iptables prints it, if it is one of iptables-nft's. ReadText sets it.
	Text string `json:"text,omitempty"`
	Ours bool   `json:"ours"`

	// Source is the range that it asks for, if any.
	Source netip.Prefix `json:"-"`
	// Trail holds the chains of that table that the packet had passed, in order.
	Trail []string `json:"-"`
	// Number is the rule's place in its chain, from 1.
	Number int `json:"-"`
	// Command is the iptables program that has the chain, if any has. ReadText sets it.
	Command string `json:"-"`

	id nft.TableID
	// count is the number of rules in the chain.
	count int
}

type ruleFinder struct {
	conn  *nfnetlink.Conn
	table nft.TableID
	trail []string
}

// find returns an event's rule if that translates, untracks or drops, or else nil.
func (f *ruleFinder) find(event nft.TraceEvent) *Rule {
	// Only a base chain's first event shows the packet.
	if event.Table != f.table || event.Source.IsValid() {
		f.table, f.trail = event.Table, nil
	}
	if !slices.Contains(f.trail, event.Chain) {
		f.trail = append(f.trail, event.Chain)
	}
	rule := &Rule{
		Table: event.Table.String(), Chain: event.Chain, Handle: event.Handle, Trail: slices.Clone(f.trail), id: event.Table,
		Ours: strings.HasPrefix(event.Table.Name, nftables.Ours().Name) || strings.HasPrefix(event.Chain, iptables.Prefix),
	}
	if event.Table.Family == unix.NFPROTO_BRIDGE {
		rule.Table = "bridge " + event.Table.Name
	}
	if event.Handle != 0 && !event.Leads {
		listed, _ := event.Table.Rules(f.conn, event.Chain) // a rule that has gone stays undescribed
		if i := slices.IndexFunc(listed, func(r nft.Rule) bool { return r.Handle() == event.Handle }); i >= 0 {
			summary := listed[i].Summary()
			rule.Action, rule.Source, rule.Comment = summary.Effect, summary.Source, listed[i].Comment
			rule.Number, rule.count = i+1, len(listed)
		}
	}
	telling := []nft.Effect{nft.Masquerades, nft.SNATs, nft.DNATs, nft.NetMaps, nft.Untracks}
	switch {
	case event.Drops && rule.Action != nft.Rejects:
		rule.Action = nft.Drops
	case !event.Drops && !slices.Contains(telling, rule.Action):
		return nil
	}
	return rule
}

// ReadText asks iptables-nft for a rule that may be its own, which takes a process. r may be nil.
func (r *Rule) ReadText() {
	if r == nil || r.Ours || r.Command != "" {
		return
	}
	family := plan.Family(nft.IPVersion(r.id.Family))
	if family == 0 || !slices.Contains([]string{"raw", "mangle", "nat", "filter"}, r.id.Name) {
		return
	}
	tools := xtables.Tools{Probes: &backend.Probes{}}
	tool, err := tools.For(backend.RuleSetOf(backend.IPTablesNFT, family))
	if err != nil {
		return
	}
	tables, _ := tool.List() // the handle names the rule all the same
	rules, listed := tables[r.id.Name].Chains[r.Chain]
	switch {
	case listed && r.Handle == 0:
		r.Command = filepath.Base(tool.Path)
	case r.Number > 0 && len(rules) == r.count:
		r.Command, r.Text = filepath.Base(tool.Path), string(rules[r.Number-1])
	}
}

// TableName is the table's name alone, as iptables' -t takes it.
func (r *Rule) TableName() string { return r.id.Name }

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
