package netfilter

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
)

// surveyNFTables adds the base chains that iptables has not listed, and takes
// out those that it has listed although their table is dormant.
func surveyNFTables(s *backend.Survey, conn *nfnetlink.Conn) error {
	chains, err := nft.BaseChains(conn)
	if err != nil {
		return err
	}
	for _, chain := range chains {
		family := plan.Family(nft.IPVersion(chain.Table.Family))
		if family == 0 && chain.Table.Family != unix.NFPROTO_INET || strings.HasPrefix(chain.Table.Name, nftables.Ours().Name) {
			continue
		}
		isListed := func(b backend.BaseChain) bool {
			return b.RuleSet == backend.RuleSetOf(backend.IPTablesNFT, family) && b.Table == chain.Table.Name && b.Name == chain.Name
		}
		state, err := chain.Table.State(conn)
		switch {
		case err != nil:
		case state != nft.Awake:
			s.Chains = slices.DeleteFunc(s.Chains, isListed)
		case !slices.ContainsFunc(s.Chains, isListed):
			err = surveyChain(s, conn, chain, family)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func surveyChain(s *backend.Survey, conn *nfnetlink.Conn, chain nft.Chain, family plan.Family) error {
	const conntrackPriority = -200
	base := backend.BaseChain{
		Name: chain.Name, Table: chain.Table.String(), Family: family, Priority: chain.Priority,
		Where: fmt.Sprintf("nftables table %s, priority %d", chain.Table, chain.Priority), Rules: map[string][]backend.OtherRule{},
	}
	s.KubeProxy = s.KubeProxy || chain.Table.Name == "kube-proxy"
	switch {
	case chain.Type == "nat" && chain.Number == unix.NF_INET_PRE_ROUTING:
		return surveyDNAT(s, conn, chain.Table)
	case chain.Type == "nat" && chain.Number == unix.NF_INET_POST_ROUTING:
		base.Stage = backend.SourceNAT
	case chain.Number == unix.NF_INET_PRE_ROUTING && chain.Priority < conntrackPriority:
		base.Stage = backend.BeforeConntrack
	default:
		return nil
	}
	rules, err := chain.Table.Rules(conn, "")
	for _, listed := range rules {
		rule := backend.OtherRule{
			Summary: listed.Summary(), Comment: listed.Comment, Number: listed.Handle(),
			Remove: "nft " + words.Quote(fmt.Sprintf("delete rule %s %s handle %d", listed.Table, listed.Chain, listed.Handle())),
		}
		if !strings.HasPrefix(rule.Next, iptables.Prefix) {
			base.Rules[listed.Chain] = append(base.Rules[listed.Chain], rule)
		}
	}
	s.Chains = append(s.Chains, base)
	return err
}

func surveyDNAT(s *backend.Survey, conn *nfnetlink.Conn, table nft.TableID) error {
	if strings.HasPrefix(table.Name, "cni_") {
		return nil
	}
	rules, err := table.Rules(conn, "")
	for _, rule := range rules {
		if to := rule.Summary().To; to.IsValid() {
			s.DNATTargets = append(s.DNATTargets, to.Addr())
		}
	}
	return err
}
