package nft

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// FuzzDecode gives the same bytes to each decoder: other programs write much of
// what they read.
func FuzzDecode(f *testing.F) {
	addr := netip.MustParseAddr("10.0.0.2")
	b := Batch{Table: TableID{unix.NFPROTO_INET, "t"}}
	b.AddBaseChain("c", Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: -5})
	b.AddRules("c", []Exprs{
		Exprs{}.Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, 12, 4, unix.NFT_REG_1).Mask([]byte{255, 240, 0, 0}).Equals(addr.AsSlice()...).Masquerade(Translation{}),
		Exprs{}.Meta(unix.NFT_META_OIFNAME).Equals('e').Chance(1, 3).Address(addr).SNAT(unix.NFPROTO_IPV4, Translation{Ports: policy.PortRange{First: 1, Last: 2}}),
		Exprs{}.add("range", attrs{}.Nest(unix.NFTA_RANGE_FROM_DATA, value(Port(1))).Nest(unix.NFTA_RANGE_TO_DATA, value(Port(2)))),
		Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(1).InSet("s").Verdict(unix.NFT_JUMP, "next"),
	})
	for _, m := range b.messages {
		f.Add([]byte(m.Attrs))
	}
	f.Add([]byte(Element{Key: "abcd", Chain: "c", Comment: "web"}.encode()))
	f.Add([]byte(attrs{}.Put(unix.NFTA_RULE_USERDATA, []byte{1, 1, 0, userdataComment, 200, 'a'})))

	f.Fuzz(func(t *testing.T, listed []byte) {
		listed = listed[:min(len(listed), 4096)]
		if chain := decodeChain(unix.NFPROTO_INET, listed); !strings.Contains(string(listed), chain.Name) {
			t.Errorf("the chain's name %q is made up", chain.Name)
		}

		rule := decodeRule(b.Table, listed)
		next, set := rule.Exprs.Uses()
		if !strings.Contains(string(listed), next) || !strings.Contains(string(listed), set) {
			t.Errorf("%x lacks %q or %q", listed, next, set)
		}
		if !rule.Exprs.Equal(rule.Exprs) || rule.Exprs.Equal(append(Exprs{}.Verdict(Drop, ""), rule.Exprs...)) {
			t.Errorf("%x is not told from a longer rule, or differs from itself", listed)
		}
		if !rule.Same(rule) || len(rule.Operands())*4 > len(listed) || !strings.Contains(string(listed), rule.Summary().Next) {
			t.Errorf("%+v is not what %x holds", rule, listed)
		}

		// A comment's length is one byte, which counts the NUL at its end too.
		// The element with no key cannot end an interval.
		if e := decodeElement(listed); len(e.Comment) < 255 && (e.Key != "" || !e.EndsInterval) && decodeElement(e.encode()) != e {
			t.Errorf("%+v comes back as %+v", e, decodeElement(e.encode()))
		}
	})
}
