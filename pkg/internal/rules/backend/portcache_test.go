package backend

import (
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

func somePorts() *PortCache {
	return &PortCache{Chains: map[ChainVersion][]Forward{
		{1, 7, 8}: {
			{netip.MustParseAddr("10.244.1.2"), HostPort{Protocol: policy.TCP, Port: 443, ContainerPort: 8443}},
			{netip.MustParseAddr("10.244.1.2"), HostPort{Protocol: policy.UDP, Addr: netip.MustParseAddr("192.0.2.1"), Port: 53, ContainerPort: 5353}},
		},
		{2, 7, 4}: {{netip.MustParseAddr("fd00::2"), HostPort{Protocol: policy.SCTP, Port: 65535, ContainerPort: 1}}},
	}}
}

func TestThePortCacheReadsBackWholeOrNotAtAll(t *testing.T) {
	g, text := NewWithT(t), somePorts().AppendLines(nil)
	var read PortCache
	g.Expect(read.UnmarshalText(text)).To(Succeed())
	g.Expect(&read).To(Equal(somePorts()))
	g.Expect(read.UnmarshalText(text[:len(text)-1])).NotTo(Succeed())
}

func FuzzPortCache(f *testing.F) {
	f.Add(somePorts().AppendLines(nil))
	f.Fuzz(func(t *testing.T, text []byte) {
		var first, second PortCache
		if first.UnmarshalText(text) == nil {
			g := NewWithT(t)
			g.Expect(second.UnmarshalText(first.AppendLines(nil))).To(Succeed())
			g.Expect(second).To(Equal(first))
		}
	})
}
