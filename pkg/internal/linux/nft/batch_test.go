package nft

import (
	"encoding/binary"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// creations uses each encoder that makes something.
func creations() *Batch {
	const addressType = 7
	ipv4 := Exprs{}.Meta(unix.NFT_META_NFPROTO).Equals(unix.NFPROTO_IPV4)
	source := func() Exprs {
		return append(Exprs{}, ipv4...).Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, 12, 4, unix.NFT_REG_1)
	}
	tcp := func() Exprs { return Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(unix.IPPROTO_TCP) }
	ports := Translation{Ports: policy.PortRange{First: 2000, Last: 2999}, Random: true}

	b := &Batch{Table: TableID{unix.NFPROTO_INET, "t"}}
	b.AddTable()
	b.AddBaseChain("out", Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: 80})
	b.AddChain("next")
	b.AddSet(Set{Name: "ranges", Flags: unix.NFT_SET_INTERVAL, KeyType: addressType, KeyLen: 4})
	b.AddElements("ranges", []Element{{Key: "\x0a\x00\x00\x00"}, {Key: "\x0b\x00\x00\x00", EndsInterval: true}})
	b.AddSet(Set{Name: "owners", Flags: unix.NFT_SET_MAP, KeyType: addressType, KeyLen: 4})
	b.AddElements("owners", []Element{{Key: "\x0a\x00\x00\x02", Chain: "next", Comment: "web"}})
	b.AddRules("out", []Exprs{
		source().VerdictMap("owners"),
		source().InSet("ranges").Verdict(unix.NFT_JUMP, "next"),
		source().Mask([]byte{255, 240, 0, 0}).Equals(172, 16, 0, 0).Verdict(Accept, ""),
		Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(1).Verdict(Drop, ""),
		tcp().Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2, unix.NFT_REG_1).
			Cmp(unix.NFT_CMP_GTE, Port(80)).Cmp(unix.NFT_CMP_LTE, Port(90)).Masquerade(Translation{}),
		tcp().Chance(1, 3).Masquerade(ports),
		tcp().Address(netip.MustParseAddr("192.0.2.9")).SNAT(unix.NFPROTO_IPV4, ports),
	})
	return b
}

func addDeletions(b *Batch) {
	b.FlushChain("out")
	b.DeleteElement("owners", "\x0a\x00\x00\x02")
	b.FlushSet("ranges")
	b.DeleteSet("ranges")
	b.DeleteChain("next")
	b.DeleteTable()
}

func expectGolden(g *WithT, name, got string) {
	if *update {
		g.Expect(os.WriteFile("testdata/"+name, []byte(got), 0o644)).To(Succeed())
	}
	g.Expect(os.ReadFile("testdata/"+name)).To(BeEquivalentTo(got), "if the change is meant, run with -update")
}

func TestTheEncodersBytes(t *testing.T) {
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		t.Skip("the golden bytes are little-endian")
	}
	b := creations()
	addDeletions(b)
	var text strings.Builder
	for _, m := range b.messages {
		fmt.Fprintf(&text, "type %04x, flags %04x, family %d\n", m.Type, m.Flags, m.Family)
		for rest := m.Attrs; len(rest) > 0; rest = rest[min(32, len(rest)):] {
			fmt.Fprintf(&text, "\t%x\n", rest[:min(32, len(rest))])
		}
	}
	expectGolden(NewWithT(t), "batch.hex", text.String())
}

// nft is the second opinion on what the golden bytes mean.
func TestTheKernelTakesTheEncodersBytes(t *testing.T) {
	inScratchNetwork(t, func(g *WithT, conn *nfnetlink.Conn) {
		b := creations()
		g.Expect(b.Commit(conn)).To(Succeed())
		listing := runNFT(g, "list ruleset")
		for _, line := range []string{
			`10.0.0.0/8`, `10.0.0.2 comment "web" : goto next`, `type nat hook postrouting priority`,
			`ip saddr vmap @owners`, `ip saddr @ranges jump next`, `ip saddr 172.16.0.0/12 accept`, `ct state invalid drop`,
			`numgen random mod 3 < 1 masquerade to :2000-2999 fully-random`, `snat ip to 192.0.2.9:2000-2999 fully-random`,
		} {
			g.Expect(listing).To(ContainSubstring(line))
		}
		g.Expect(listing).To(MatchRegexp(`tcp dport (80-90|>= 80 tcp dport <= 90) masquerade\n`))

		b = &Batch{Table: b.Table}
		addDeletions(b)
		g.Expect(b.Commit(conn)).To(Succeed())
		g.Expect(b.Table.Exists(conn)).To(BeFalse())
	})
}
