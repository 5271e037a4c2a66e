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
	natTable := InNFTables(s.RuleSet.Family, nat.String())
	if state, _ := natTable.State(conn); state != nft.Awake {
		return false
	}
	if inEpoch, _ := natTable.HasChain(conn, epochPrefix+s.Epoch); !inEpoch {
		return false
	}
	for _, sharing := range byBuiltIn(s) {
		targets := InNFTables(s.RuleSet.Family, sharing[0].table.String()).Targets(conn, sharing[0].builtIn)
		if slices.ContainsFunc(sharing, func(h hook) bool { return !h.inPositionAmong(targets) }) {
			return false
		}
	}
	for _, chain := range chains {
		rules := natTable.RulesInUse(conn, chain)
		if len(rules) == 0 || wasReloaded(s, chain, rules) {
			return false
		}
	}
	return true
}

// byBuiltIn groups a stamp's hooks by built-in chain, so that each is listed once.
func byBuiltIn(s backend.Stamp) [][]hook {
	var groups [][]hook
	for _, h := range s.Hooks().All() {
		i := slices.IndexFunc(groups, func(group []hook) bool {
			return group[0].table == hooks[h].table && group[0].builtIn == hooks[h].builtIn
		})
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], hooks[h])
	}
	return groups
}

// inPositionAmong is inPosition where only the rules' targets are known. The
// jump's matches are left to a full reading.
func (h hook) inPositionAmong(targets []string) bool {
	rules := make([]xtables.Rule, len(targets))
	for i, target := range targets {
		if target == h.chain {
			rules[i] = h.jump()
		}
	}
	return h.inPosition(xtables.Chains{h.builtIn: rules})
}

// askForListing has a legacy restore print what listingHolds needs.
func askForListing(scripts *[tables]xtables.Script, s backend.Stamp, inUse []string) {
	for _, sharing := range byBuiltIn(s) {
		scripts[sharing[0].table].Do("-S", sharing[0].builtIn, "")
	}
	scripts[nat].Do("-S", epochPrefix+s.Epoch, "")
	for _, chain := range inUse {
		scripts[nat].Do("-L", chain, "-n")
	}
}

func listingHolds(listing string, s backend.Stamp, inUse []string) bool {
	// The listings come in the order of the tables, and each starts with its chain's policy.
	builtIns, groups := strings.Split(listing, "-P POSTROUTING ")[1:], byBuiltIn(s)
	if !strings.Contains(listing, "-N "+epochPrefix+s.Epoch) || len(builtIns) != len(groups) {
		return false
	}
	for i, sharing := range groups {
		listed := xtables.ParseDump("*nat\n" + builtIns[i]).NAT
		if slices.ContainsFunc(sharing, func(h hook) bool { return !h.inPosition(listed) }) {
			return false
		}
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
