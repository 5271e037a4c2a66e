package routing

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Rule is a routing rule. Zero fields match all.
type Rule struct {
	IPv6       bool
	Priority   int
	In         string
	From, To   netip.Prefix
	Mark, Mask uint32
	UDPPort    uint16
	// Table is 0 for a rule that refuses.
	Table uint32
}

func (r Rule) String() string {
	family, action := "IPv4", fmt.Sprint("to table ", r.Table)
	if r.IPv6 {
		family = "IPv6"
	}
	if r.Table == 0 {
		action = "that refuses"
	}
	return fmt.Sprintf("the %s routing rule %d %s", family, r.Priority, action)
}

func (r Rule) encode() *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family, rule.Protocol = int(familyOf(Everywhere(r.IPv6).Addr())), protocol
	rule.Priority, rule.IifName, rule.Table = r.Priority, r.In, int(r.Table)
	if r.From.IsValid() {
		rule.Src = netipx.PrefixIPNet(r.From)
	}
	if r.To.IsValid() {
		rule.Dst = netipx.PrefixIPNet(r.To)
	}
	if r.Mask != 0 {
		rule.Mark, rule.Mask = r.Mark, &r.Mask
	}
	if r.UDPPort != 0 {
		rule.IPProto, rule.Dport = unix.IPPROTO_UDP, netlink.NewRulePortRange(r.UDPPort, r.UDPPort)
	}
	if r.Table == 0 {
		rule.Type = unix.FR_ACT_PROHIBIT
	}
	return rule
}

func decodeRule(listed netlink.Rule) Rule {
	r := Rule{IPv6: listed.Family == unix.AF_INET6, Priority: listed.Priority, In: listed.IifName, Mark: listed.Mark, Table: uint32(listed.Table)}
	if listed.Src != nil {
		r.From, _ = netipx.FromStdIPNet(listed.Src)
	}
	if listed.Dst != nil {
		r.To, _ = netipx.FromStdIPNet(listed.Dst)
	}
	if listed.Mask != nil {
		r.Mask = *listed.Mask
	}
	if listed.Dport != nil {
		r.UDPPort = listed.Dport.Start
	}
	return r
}

// Rules lists the node's routing rules: ours, and the others.
func Rules() (ours, others []Rule, err error) {
	all, err := netlink.RuleList(netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) && !errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil, fmt.Errorf("listing routing rules: %w", err)
	}
	for _, listed := range all {
		r := decodeRule(listed)
		hasOurForm := isOurTable(r.Table) || r.In != "" && (r.Table == 0 || r.Table == unix.RT_TABLE_MAIN)
		if listed.Protocol == protocol && r.Priority >= FirstPriority && r.Priority <= LastPriority && hasOurForm {
			ours = append(ours, r)
		} else {
			others = append(others, r)
		}
	}
	return ours, others, nil
}

func (p *pass) rules() error {
	ours, _, err := Rules()
	if err != nil {
		return err
	}
	// Strays first: the kernel deletes the first rule that has all of a request's matches.
	for _, got := range ours {
		if !slices.Contains(p.goal.Rules, got) {
			p.mend(got.String()+" is left over", func() error { return netlink.RuleDel(got.encode()) })
		}
	}
	for _, want := range p.goal.Rules {
		if !slices.Contains(ours, want) {
			p.mend(want.String()+" is missing", func() error { return netlink.RuleAdd(want.encode()) })
		}
	}
	return nil
}
