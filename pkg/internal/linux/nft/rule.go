package nft

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Rule is a rule as the kernel lists it.
type Rule struct {
	Table   TableID
	Chain   string
	Comment string
	Exprs   Exprs

	handle, userdata attrs
}

func decodeRule(table TableID, a attrs) Rule {
	userdata := a.Get(unix.NFTA_RULE_USERDATA)
	return Rule{
		Table: table, Chain: a.Get(unix.NFTA_RULE_CHAIN).Text(), Comment: commentIn(userdata),
		Exprs: Exprs(a.Get(unix.NFTA_RULE_EXPRESSIONS)), handle: a.Get(unix.NFTA_RULE_HANDLE), userdata: userdata,
	}
}

const userdataComment = 0

// commentIn reads the comment among the type-length-value items that nft
// keeps with an object.
func commentIn(userdata attrs) string {
	for len(userdata) >= 2 && len(userdata) >= 2+int(userdata[1]) {
		end := 2 + int(userdata[1])
		if userdata[0] == userdataComment {
			return userdata[2:end].Text()
		}
		userdata = userdata[end:]
	}
	return ""
}

// Handle returns the number by which nft can delete the rule.
func (r Rule) Handle() uint64 { return r.handle.Uint() }

// Same reports whether two listed rules differ only in their handles and in
// what they have counted.
func (r Rule) Same(other Rule) bool {
	return r.Table == other.Table && r.Chain == other.Chain && r.Comment == other.Comment && bytes.Equal(r.uncounted(), other.uncounted())
}

// uncounted returns the expressions, with each counter left empty.
func (r Rule) uncounted() (all Exprs) {
	for _, item := range attrs(r.Exprs).All() {
		name, data := item.Get(unix.NFTA_EXPR_NAME).Text(), item.Get(unix.NFTA_EXPR_DATA)
		if name == "counter" {
			data = nil
		}
		all = all.add(name, data)
	}
	return all
}

// Rules lists a chain, or with "" the whole table.
func (t TableID) Rules(conn *nfnetlink.Conn, chain string) ([]Rule, error) {
	var filter attrs
	if chain != "" {
		filter = ruleIn(chain)
	}
	objects, err := t.dump(conn, unix.NFT_MSG_GETRULE, filter)
	var rules []Rule
	for _, o := range objects {
		rule := decodeRule(t, o)
		if chain == "" || rule.Chain == chain {
			rules = append(rules, rule)
		}
	}
	return rules, err
}

// HasRule looks up one rule by its handle.
func (t TableID) HasRule(conn *nfnetlink.Conn, chain string, handle uint64) bool {
	has, _ := t.get(conn, unix.NFT_MSG_GETRULE, ruleIn(chain).Put(unix.NFTA_RULE_HANDLE, binary.BigEndian.AppendUint64(nil, handle)), nil)
	return has
}

// Targets returns, for each rule of a chain, the chain that it leads to or "".
// It is nil if the chain cannot be read.
func (t TableID) Targets(conn *nfnetlink.Conn, chain string) []string {
	rules, err := t.Rules(conn, chain)
	if err != nil {
		return nil
	}
	targets := make([]string, len(rules))
	for i, rule := range rules {
		targets[i], _ = rule.Exprs.Uses()
	}
	return targets
}

// DeleteRules removes listed rules in one transaction.
func DeleteRules(conn *nfnetlink.Conn, rules []Rule) error {
	var b Batch
	for _, r := range rules {
		b.DeleteRule(r)
	}
	if err := b.Commit(conn); err != nil {
		return fmt.Errorf("deleting nftables rules: %w", err)
	}
	return nil
}

// AppendRules puts listed rules back at the end of their chains, in one
// transaction. It fails if a chain has gone, or if a rule had an anonymous set,
// which the kernel deleted with it.
func AppendRules(conn *nfnetlink.Conn, rules []Rule) error {
	messages := make([]nfnetlink.Message, len(rules))
	for i, r := range rules {
		rule := ruleIn(r.Chain).Nest(unix.NFTA_RULE_EXPRESSIONS, attrs(r.Exprs))
		if len(r.userdata) > 0 {
			rule = rule.Put(unix.NFTA_RULE_USERDATA, r.userdata)
		}
		messages[i] = r.Table.message(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, rule)
	}
	if err := conn.Commit(messages); err != nil {
		return fmt.Errorf("putting nftables rules back: %w", err)
	}
	return nil
}
