package nft

import (
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Hook is where a base chain meets packets. Other chains have the zero value.
type Hook struct {
	// Type is "filter", "nat" or "route".
	Type     string
	Number   uint32
	Priority int32
	// Device is for a table of the netdev family.
	Device string
}

// Chain is a chain as the kernel lists it.
type Chain struct {
	Table TableID
	Name  string
	Hook
	// Drops is set if the chain's policy is to drop what its rules leave undecided.
	Drops bool
	// uses counts the chain's rules and the references to it together.
	uses uint64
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
			Device:   hook.Get(unix.NFTA_HOOK_DEV).Text(),
		},
		Drops: policy != nil && policy.Uint() == Drop,
		uses:  a.Get(unix.NFTA_CHAIN_USE).Uint(),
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

// InUse reports whether a chain has rules and something leads to it.
func (t TableID) InUse(conn *nfnetlink.Conn, name string) bool {
	chain, err := t.Chain(conn, name)
	rules := uint64(len(t.Targets(conn, name)))
	return err == nil && rules > 0 && chain.uses > rules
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
