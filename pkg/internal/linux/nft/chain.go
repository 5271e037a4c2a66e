package nft

import (
	"fmt"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Hook is where a base chain meets packets. Other chains have the zero value.
type Hook struct {
	// Type is "filter", "nat" or "route".
	Type     string
	Number   uint32
	Priority int32
}

// Chain is a chain as the kernel lists it.
type Chain struct {
	Table TableID
	Name  string
	Hook
	// Drops is set if the chain's policy is to drop what its rules leave undecided.
	Drops bool
	// uses counts the chain's rules and the references to it together.
	uses int
}

func decodeChain(family uint8, a attrs) Chain {
	hook, policy := a.Get(unix.NFTA_CHAIN_HOOK), a.Get(unix.NFTA_CHAIN_POLICY)
	return Chain{
		Table: TableID{family, a.Get(unix.NFTA_CHAIN_TABLE).Text()},
		Name:  a.Get(unix.NFTA_CHAIN_NAME).Text(),
		Hook: Hook{
			Type:     a.Get(unix.NFTA_CHAIN_TYPE).Text(),
			Number:   uint32(hook.Get(unix.NFTA_HOOK_HOOKNUM).Uint()),
			Priority: int32(hook.Get(unix.NFTA_HOOK_PRIORITY).Uint()),
		},
		Drops: policy != nil && policy.Uint() == Drop,
		uses:  int(a.Get(unix.NFTA_CHAIN_USE).Uint()),
	}
}

// Chain looks up one chain. It is the zero value if the table has none such.
func (t TableID) Chain(conn *nfnetlink.Conn, name string) (Chain, error) {
	var chain Chain
	_, err := t.get(conn, unix.NFT_MSG_GETCHAIN, namedChain(name), func(m nfnetlink.Message) {
		chain = decodeChain(m.Family, m.Attrs)
	})
	return chain, err
}

// HasChain reports whether the table has the chain.
func (t TableID) HasChain(conn *nfnetlink.Conn, name string) (bool, error) {
	return t.get(conn, unix.NFT_MSG_GETCHAIN, namedChain(name), nil)
}

// RulesInUse lists a chain that something leads to, and gives no rules for another.
func (t TableID) RulesInUse(conn *nfnetlink.Conn, name string) []Rule {
	chain, chainErr := t.Chain(conn, name)
	rules, rulesErr := t.Rules(conn, name)
	if chainErr != nil || rulesErr != nil || chain.uses <= len(rules) {
		return nil
	}
	return rules
}

// References counts the rules and elements that lead to a chain. It is 0 for
// one that is empty or cannot be read.
func (t TableID) References(conn *nfnetlink.Conn, name string) int {
	chain, err := t.Chain(conn, name)
	rules := len(t.Targets(conn, name))
	if err != nil || rules == 0 {
		return 0
	}
	return chain.uses - rules
}

// DescribeChains lists the table's chains with their hooks.
func (t TableID) DescribeChains(conn *nfnetlink.Conn) ([]Chain, error) {
	objects, err := t.dump(conn, unix.NFT_MSG_GETCHAIN, nil)
	var chains []Chain
	for _, o := range objects {
		chains = append(chains, decodeChain(t.Family, o))
	}
	return chains, err
}

// Chains lists the names of the table's chains.
func (t TableID) Chains(conn *nfnetlink.Conn) ([]string, error) {
	chains, err := t.DescribeChains(conn)
	var names []string
	for _, chain := range chains {
		names = append(names, chain.Name)
	}
	return names, err
}

// ChainSummary is the part of a Chain that tells whether it has changed.
type ChainSummary struct {
	Name   string
	Handle uint64
	Uses   int
}

// Census lists the table and its chains at one moment. The kernel lists chains
// by position, so a commit in between could hide one, and not always with a sign.
func (t TableID) Census(conn *nfnetlink.Conn) (table Description, chains []ChainSummary, err error) {
	const attempts = 10
	for range attempts {
		before := generation(conn)
		if table, err = t.Describe(conn); err != nil || table.State == Absent {
			return table, nil, err
		}
		chains = chains[:0]
		err = conn.Do(t.message(unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, nil), func(m nfnetlink.Message) {
			if a := m.Attrs; a.Get(unix.NFTA_CHAIN_TABLE).Text() == t.Name {
				chains = append(chains, ChainSummary{a.Get(unix.NFTA_CHAIN_NAME).Text(), a.Get(unix.NFTA_CHAIN_HANDLE).Uint(), int(a.Get(unix.NFTA_CHAIN_USE).Uint())})
			}
		})
		if generation(conn) == before {
			return table, chains, err
		}
	}
	return table, nil, fmt.Errorf("nftables table %s kept changing while it was being read", t)
}

// generation counts the commits to all tables.
func generation(conn *nfnetlink.Conn) (id uint64) {
	// A kernel that cannot say has no table either.
	_ = conn.Do(nfnetlink.Message{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN}, func(m nfnetlink.Message) { id = m.Attrs.Get(unix.NFTA_GEN_ID).Uint() })
	return id
}

// OtherNATChains lists the base chains for source NAT in every table but one.
func OtherNATChains(conn *nfnetlink.Conn, except TableID) ([]Chain, error) {
	replies, err := conn.Dump(nfnetlink.Message{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETCHAIN})
	if nfnetlink.Unsupported(err) {
		return nil, nil
	}
	var chains []Chain
	for _, m := range replies {
		chain := decodeChain(m.Family, m.Attrs)
		if chain.Table != except && chain.Type == "nat" && chain.Number == unix.NF_INET_POST_ROUTING {
			chains = append(chains, chain)
		}
	}
	return chains, err
}

// BaseChains lists the chains that have a hook, in every table.
func BaseChains(conn *nfnetlink.Conn) ([]Chain, error) {
	replies, err := conn.Dump(nfnetlink.Message{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETCHAIN})
	if nfnetlink.Unsupported(err) {
		return nil, nil
	}
	var chains []Chain
	for _, m := range replies {
		if chain := decodeChain(m.Family, m.Attrs); chain.Type != "" {
			chains = append(chains, chain)
		}
	}
	return chains, err
}
