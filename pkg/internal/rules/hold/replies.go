package hold

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// Shut holds the addresses to which only their own bridge may send. Docker makes such a
// rule for each container from 28.2 on, so no reply finds one that keeps its source.
type Shut map[netip.Addr]bool

// note takes a rule for one address. One that accepts, as for a trusted interface, comes first and opens it.
func (s Shut) note(to netip.Prefix, accepts, dropsOthers bool) {
	if _, decided := s[to.Addr()]; to.IsSingleIP() && !decided && (accepts || dropsOthers) {
		s[to.Addr()] = dropsOthers
	}
}

// ReadShut looks at what comes before conntrack, in each of Docker's firewall back ends.
func (k *Kernel) ReadShut(probes *backend.Probes) (Shut, error) {
	const conntrackPriority = -200
	shut := Shut{}
	chains, err := nft.BaseChains(&k.Conn)
	if err != nil {
		return nil, err
	}
	for _, chain := range chains {
		if nft.IPVersion(chain.Table.Family) == 0 || chain.Number != unix.NF_INET_PRE_ROUTING || chain.Priority >= conntrackPriority {
			continue
		}
		rules, err := chain.Table.Rules(&k.Conn, chain.Name)
		if err != nil {
			return nil, err
		}
		for _, rule := range rules {
			if s := rule.Summary(); !s.Partial && s.Protocol == 0 {
				shut.note(s.Destination, s.Effect == nft.Accepts, s.Effect == nft.Drops && s.NotIn != "")
			}
		}
	}
	for _, f := range plan.Families() {
		if err := shut.readLegacy(probes, f); err != nil {
			return nil, err
		}
	}
	return shut, nil
}

func (s Shut) readLegacy(probes *backend.Probes, f plan.Family) error {
	if !xtables.LegacyInUse(f) {
		return nil
	}
	program, err := xtables.Find(probes, backend.IPTablesLegacy, f)
	if err != nil {
		return nil // then Docker has no such program either
	}
	tables, err := (&xtables.Tool{Program: program}).List()
	for _, rule := range tables["raw"].Chains["PREROUTING"] {
		if to, _ := netip.ParsePrefix(rule.Value("-d")); rule.Value("-p") == "" {
			s.note(to, rule.Target() == "ACCEPT", rule.Target() == "DROP" && rule.Value("!-i") != "")
		}
	}
	return err
}
