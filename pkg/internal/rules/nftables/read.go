package nftables

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Rule is a rule as the kernel lists it.
type Rule struct {
	Table   TableID
	Chain   string
	Comment string
	handle  attrs
	exprs   exprs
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

// exists asks for one object. A kernel without nf_tables has none.
func exists(conn *nfnetlink.Conn, request nfnetlink.Message) (bool, error) {
	err := conn.Do(request, nil)
	if errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("reading nftables: %w", err)
	}
	return true, nil
}

// Exists reports whether the kernel has the table.
func (t TableID) Exists(conn *nfnetlink.Conn) (bool, error) {
	return exists(conn, t.message(unix.NFT_MSG_GETTABLE, 0, nil))
}

// HasChain reports whether the table has the chain.
func (t TableID) HasChain(conn *nfnetlink.Conn, name string) (bool, error) {
	return exists(conn, t.message(unix.NFT_MSG_GETCHAIN, 0, namedChain(name)))
}

// dump lists a kind of object. Not every kernel filters by table.
func (t TableID) dump(conn *nfnetlink.Conn, operation uint16, filter attrs) ([]attrs, error) {
	replies, err := conn.Dump(t.message(operation, 0, filter))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("reading nftables table %s: %w", t.Name, err)
	}
	var objects []attrs
	for _, reply := range replies {
		if reply.Attrs.Get(unix.NFTA_TABLE_NAME).Text() == t.Name {
			objects = append(objects, reply.Attrs)
		}
	}
	return objects, nil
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
		rule := Rule{
			Table: t, Chain: o.Get(unix.NFTA_RULE_CHAIN).Text(), Comment: commentIn(o.Get(unix.NFTA_RULE_USERDATA)),
			handle: o.Get(unix.NFTA_RULE_HANDLE), exprs: exprs(o.Get(unix.NFTA_RULE_EXPRESSIONS)),
		}
		if chain == "" || rule.Chain == chain {
			rules = append(rules, rule)
		}
	}
	return rules, err
}

// Targets returns, for each rule of a chain, the chain that it leads to or "".
// It is nil if the chain cannot be read in one piece.
func (t TableID) Targets(conn *nfnetlink.Conn, chain string) []string {
	var targets []string
	if conn.Do(t.message(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, ruleIn(chain)), func(m nfnetlink.Message) {
		target, _ := exprs(m.Attrs.Get(unix.NFTA_RULE_EXPRESSIONS)).uses()
		targets = append(targets, target)
	}) != nil {
		return nil
	}
	return targets
}

// InUse reports whether a chain has rules and something leads to it.
func (t TableID) InUse(conn *nfnetlink.Conn, chain string) bool {
	// The kernel counts a chain's rules and its references together.
	var uses uint64
	err := conn.Do(t.message(unix.NFT_MSG_GETCHAIN, 0, namedChain(chain)), func(m nfnetlink.Message) {
		uses = m.Attrs.Get(unix.NFTA_CHAIN_USE).Uint()
	})
	rules := uint64(len(t.Targets(conn, chain)))
	return err == nil && rules > 0 && uses > rules
}

// DeleteRules removes listed rules in one transaction.
func DeleteRules(conn *nfnetlink.Conn, rules []Rule) error {
	messages := make([]nfnetlink.Message, len(rules))
	for i, r := range rules {
		messages[i] = r.Table.message(unix.NFT_MSG_DELRULE, 0, ruleIn(r.Chain).Put(unix.NFTA_RULE_HANDLE, r.handle))
	}
	if err := conn.Commit(messages); err != nil {
		return fmt.Errorf("deleting nftables rules: %w", err)
	}
	return nil
}

// elements lists a set. A hash table that is resized during the dump repeats
// some elements and skips others, so a repeat means reading again.
func (t TableID) elements(conn *nfnetlink.Conn, set string) ([]element, error) {
	const attempts = 10
	for range attempts {
		pages, err := t.dump(conn, unix.NFT_MSG_GETSETELEM, namedSet(set))
		if err != nil {
			return nil, err
		}
		var elements []element
		seen := map[element]bool{}
		for _, page := range pages {
			for _, item := range page.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				e := element{
					key:          string(item.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE)),
					chain:        item.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VERDICT).Get(unix.NFTA_VERDICT_CHAIN).Text(),
					comment:      commentIn(item.Get(unix.NFTA_SET_ELEM_USERDATA)),
					endsInterval: item.Get(unix.NFTA_SET_ELEM_FLAGS).Uint()&unix.NFT_SET_ELEM_INTERVAL_END != 0,
				}
				elements, seen[e] = append(elements, e), true
			}
		}
		if len(seen) == len(elements) {
			return elements, nil
		}
	}
	return nil, fmt.Errorf("nftables set %s kept changing while it was being read; try again", set)
}
