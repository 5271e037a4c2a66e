package foreign

import (
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
)

// InNFTables returns the plugins' native nftables rules, by container and address.
func InNFTables(conn *nfnetlink.Conn) ([]Rules, error) {
	type owner struct {
		comment string
		addr    netip.Addr
	}
	var all []Rules
	for _, table := range []nft.TableID{
		{Family: unix.NFPROTO_INET, Name: "cni_plugins_masquerade"},
		{Family: unix.NFPROTO_IPV4, Name: "cni_hostport"},
		{Family: unix.NFPROTO_IPV6, Name: "cni_hostport"},
	} {
		if exists, err := table.Exists(conn); err != nil {
			return nil, err
		} else if !exists {
			continue
		}
		rules, err := table.Rules(conn, "")
		if err != nil {
			return nil, err
		}
		index := map[owner]int{}
		for _, rule := range rules {
			r, ok := readNFTRule(rule)
			if !ok {
				continue
			}
			o := owner{rule.Comment, r.Addresses[0]}
			if _, known := index[o]; !known {
				index[o], all = len(all), append(all, r)
			}
			group := &all[index[o]]
			group.nft = append(group.nft, rule)
			if gist := rule.Gist(); gist.Port != 0 {
				group.HostPorts = append(group.HostPorts, HostPort{gist.Protocol, gist.Port})
			}
		}
	}
	return all, nil
}

func readNFTRule(rule nft.Rule) (Rules, bool) {
	r := Rules{RuleSet: backend.RuleSet{Backend: backend.NFTables}, Chain: rule.Table.Name}
	operands := rule.Operands()
	if rule.Comment == "" || len(operands) == 0 {
		return r, false
	}
	switch rule.Chain {
	case "masq_checks":
		r.Plugin, r.Addresses = Bridge, operands[:1]
		return r, r.readBridgeComment(rule.Comment)
	case "hostports", "hostip_hostports", "masquerading":
		r.Plugin, r.ContainerID, r.Addresses = Portmap, rule.Comment, operands[len(operands)-1:]
		return r, true
	}
	return r, false
}

// readBridgeComment reads "NETHASH-HASH, net: N, if: I, id: ID". bridge cuts
// it at 128 bytes, which takes the end off a 64-digit ID on most networks.
func (r *Rules) readBridgeComment(comment string) bool {
	const hashLen, shortestUsefulStart = 16, 12
	hashes, rest, _ := strings.Cut(comment, ", net: ")
	network, rest, _ := strings.Cut(rest, ", if: ")
	ifName, id, _ := strings.Cut(rest, ", id: ")
	networkHash, instanceHash, _ := strings.Cut(hashes, "-")
	if networkHash != hexHash(network, hashLen) {
		return false
	}
	r.Network = network
	if whole := instanceHash == hexHash(ifName+":"+id, hashLen); whole || len(id) >= shortestUsefulStart {
		r.ContainerID, r.idIsCut = id, !whole
	}
	return true
}

// RemoveRules deletes native nftables rules in one transaction.
func RemoveRules(conn *nfnetlink.Conn, doomed []Rules) error {
	var rules []nft.Rule
	for _, r := range doomed {
		rules = append(rules, r.nft...)
	}
	return nft.DeleteRules(conn, rules)
}
