package iptables

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// InNFTables returns the table in which iptables-nft keeps one of its own.
func InNFTables(f plan.Family, table string) nft.TableID {
	if f == plan.IPv4 {
		return nft.TableID{Family: unix.NFPROTO_IPV4, Name: table}
	}
	return nft.TableID{Family: unix.NFPROTO_IPV6, Name: table}
}

// HoldsInNFTables checks an iptables-nft stamp by netlink, and that the chains
// are in use and not empty. A restore that lists anything would read every rule
// of the node chains too: 17 ms more at 1,000 containers.
func HoldsInNFTables(conn *nfnetlink.Conn, s backend.Stamp, chains []string) bool {
	nat := InNFTables(s.RuleSet.Family, "nat")
	if inEpoch, _ := nat.HasChain(conn, epochPrefix+s.Epoch); !inEpoch {
		return false
	}
	targets := func(table nft.TableID, chain string) xtables.Chains {
		// Matches are left to the long way; only the order of the jumps is compared.
		var rules []xtables.Rule
		for _, target := range table.Targets(conn, chain) {
			rule := xtables.Rule("-j " + target)
			if target == DropChain {
				rule = hookOf(plan.Invalid).jump
			}
			rules = append(rules, rule)
		}
		return xtables.Chains{chain: rules}
	}
	postrouting := targets(nat, "POSTROUTING")
	return inPlace(postrouting, plan.Early) && inPlace(postrouting, plan.Late) &&
		(!s.Drops || inPlace(targets(InNFTables(s.RuleSet.Family, "filter"), "FORWARD"), plan.Invalid)) &&
		!slices.ContainsFunc(chains, func(chain string) bool { return !nat.InUse(conn, chain) })
}

// askForListing has a legacy restore print what listingHolds needs.
func askForListing(nat, filter *xtables.Script, s backend.Stamp, inUse []string) {
	nat.Do("-S", "POSTROUTING", "")
	nat.Do("-S", epochPrefix+s.Epoch, "")
	for _, chain := range inUse {
		nat.Do("-L", chain, "-n")
	}
	if s.Drops {
		filter.Do("-S", "FORWARD", "")
	}
}

func listingHolds(listing string, s backend.Stamp, inUse []string) bool {
	listed := xtables.ParseDump("*nat\n" + listing).NAT
	if !strings.Contains(listing, "-N "+epochPrefix+s.Epoch) || !inPlace(listed, plan.Early) || !inPlace(listed, plan.Late) ||
		s.Drops && !inPlace(listed, plan.Invalid) {
		return false
	}
	for _, chain := range inUse {
		_, section, found := strings.Cut(listing, "Chain "+chain+" (")
		// After the count of references comes a heading, and then the rules.
		lines := strings.SplitN(section, "\n", 4)
		if !found || strings.HasPrefix(section, "0 ") || len(lines) < 4 || lines[2] == "" ||
			strings.HasPrefix(lines[2], "Chain ") || strings.HasPrefix(lines[2], "-") {
			return false
		}
	}
	return true
}
