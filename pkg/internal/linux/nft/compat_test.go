package nft

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// Today's iptables writes ports natively and DNAT in revision 2. These are older ones' forms.
func TestAnOlderIptablesPortRule(t *testing.T) {
	var ports []byte
	for _, n := range []uint16{0, 65535, 443, 443} {
		ports = binary.NativeEndian.AppendUint16(ports, n)
	}
	match := attrs{}.PutText(unix.NFTA_MATCH_NAME, "udp").Put(unix.NFTA_MATCH_INFO, ports)
	addr, port := []byte{10, 244, 1, 2}, []byte{0x20, 0xfb}
	for revision, info := range [][]byte{
		slices.Concat(make([]byte, 8), addr, addr, port, port),
		slices.Concat(make([]byte, 4), addr, make([]byte, 12), addr, make([]byte, 12), port, port),
	} {
		target := attrs{}.PutText(unix.NFTA_TARGET_NAME, "DNAT").PutUint32(unix.NFTA_TARGET_REV, uint32(revision)).Put(unix.NFTA_TARGET_INFO, info)
		rule := Rule{Table: TableID{unix.NFPROTO_IPV4, "nat"}, Exprs: Exprs{}.add("match", match).add("target", target)}
		NewWithT(t).Expect(rule.Summary()).To(Equal(Summary{
			Version: 4, Protocol: policy.UDP, Port: 443, Partial: true, Effect: DNATs, To: netip.MustParseAddrPort("10.244.1.2:8443"),
		}))
	}
}
