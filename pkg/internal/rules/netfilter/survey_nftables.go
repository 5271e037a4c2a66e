package netfilter

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"net"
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
		family, isIP := familyOf(chain.Table.Family)
		if !isIP || strings.HasPrefix(chain.Table.Name, nftables.Ours().Name) {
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

func familyOf(protocol uint8) (f plan.Family, isIP bool) {
	switch protocol {
	case unix.NFPROTO_IPV4:
		return plan.IPv4, true
	case unix.NFPROTO_IPV6:
		return plan.IPv6, true
	}
	return 0, protocol == unix.NFPROTO_INET
}

func surveyChain(s *backend.Survey, conn *nfnetlink.Conn, chain nft.Chain, family plan.Family) error {
	const conntrackPriority = -200
	base := backend.BaseChain{
		Name: chain.Name, Table: chain.Table.String(), Family: family, Priority: chain.Priority, Drops: chain.Drops,
		Where: fmt.Sprintf("nftables table %s, priority %d", chain.Table, chain.Priority), Rules: map[string][]backend.OtherRule{},
	}
	s.KubeProxy = s.KubeProxy || chain.Table.Name == "kube-proxy"
	switch {
	case chain.Type == "nat" && chain.Number == unix.NF_INET_PRE_ROUTING:
		return surveyDNAT(s, conn, chain.Table)
	case chain.Type == "nat" && chain.Number == unix.NF_INET_POST_ROUTING:
		base.Stage = backend.SourceNAT
	case chain.Number == unix.NF_INET_FORWARD:
		base.Stage = backend.Forwarding
	case chain.Number == unix.NF_INET_PRE_ROUTING && chain.Priority < conntrackPriority:
		base.Stage = backend.BeforeConntrack
	default:
		return nil
	}
	rules, err := chain.Table.Rules(conn, "")
	for _, listed := range rules {
		if rule := readNative(listed, family); !strings.HasPrefix(rule.Next, iptables.Prefix) {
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
		if to := rule.Gist().To; to.IsValid() {
			s.DNATTargets = append(s.DNATTargets, to.Addr())
		}
	}
	return err
}

func readNative(listed nft.Rule, family plan.Family) backend.OtherRule {
	reading := listed.Read()
	rule := backend.OtherRule{
		Family: family, Effect: reading.Effect, Next: reading.Next, Comment: listed.Comment, Number: listed.Handle(),
		Remove: "nft " + words.Quote(fmt.Sprintf("delete rule %s %s handle %d", listed.Table, listed.Chain, listed.Handle())),
	}
	for _, test := range reading.Tests {
		rule.Opaque = !readTest(&rule, test) || rule.Opaque
	}
	return rule
}

// readTest reports whether it understood the test.
func readTest(rule *backend.OtherRule, t nft.Test) bool {
	const stateNew = 1 << 3
	value, mask := nativeNumber(t.Value, 0), nativeNumber(t.Mask, math.MaxUint32)
	switch t.Subject {
	case nft.NetworkHeader:
		return readAddressTest(rule, t)
	case nft.Family:
		if t.Negated || len(t.Value) != 1 {
			return false
		}
		rule.Family, _ = familyOf(t.Value[0])
	case nft.InName, nft.InIndex:
		return addNameTest(&rule.In, t)
	case nft.OutName, nft.OutIndex:
		return addNameTest(&rule.Out, t)
	case nft.Mark:
		rule.Marks = append(rule.Marks, backend.MarkTest{Value: value, Mask: mask, Negated: t.Negated})
	case nft.CtState:
		rule.Never = rule.Never || (stateNew&mask == value) == t.Negated
	case nft.AddressType:
		rule.Never = rule.Never || value == unix.RTN_LOCAL && !t.Negated
		return value == unix.RTN_LOCAL
	case nft.IPsec:
		rule.IPsec = !t.Negated && slices.ContainsFunc(t.Value, func(b byte) bool { return b != 0 })
		return rule.IPsec
	default:
		return false
	}
	return true
}

func nativeNumber(data []byte, otherwise uint32) uint32 {
	if len(data) != 4 {
		return otherwise
	}
	return binary.NativeEndian.Uint32(data)
}

// readAddressTest goes by the addresses' offsets in each family's header.
func readAddressTest(rule *backend.OtherRule, t nft.Test) bool {
	switch v4, v6 := rule.Family == plan.IPv4, rule.Family == plan.IPv6; {
	case v4 && t.Offset == 12:
		return addPrefixTest(&rule.Sources, t.Prefix(net.IPv4len), t.Negated)
	case v4 && t.Offset == 16:
		return addPrefixTest(&rule.Destinations, t.Prefix(net.IPv4len), t.Negated)
	case v6 && t.Offset == 8:
		return addPrefixTest(&rule.Sources, t.Prefix(net.IPv6len), t.Negated)
	case v6 && t.Offset == 24:
		return addPrefixTest(&rule.Destinations, t.Prefix(net.IPv6len), t.Negated)
	}
	return false
}

func addNameTest(tests *[]backend.NameTest, t nft.Test) bool {
	name, _, ends := bytes.Cut(t.Value, []byte{0})
	test := backend.NameTest{Name: string(name), Wild: !ends, Negated: t.Negated}
	if t.Subject == nft.InIndex || t.Subject == nft.OutIndex {
		link, err := net.InterfaceByIndex(int(nativeNumber(t.Value, 0)))
		if err != nil {
			return false
		}
		test.Name, test.Wild = link.Name, false
	}
	if t.Mask == nil {
		*tests = append(*tests, test)
	}
	return t.Mask == nil
}
