package policy

import (
	"net/netip"
	"testing"

	"github.com/onsi/gomega"
)

func TestAHostStandsForItselfAndAWildcardForOneOrMoreLabels(t *testing.T) {
	hosts := JoinHosts([]SNAT{{Hosts: Hosts{"sftp.partner.example"}}, {Hosts: Hosts{"*.api.partner.example", "*.eu.api.partner.example"}}})
	for name, want := range map[string]string{
		"sftp.partner.example": "sftp.partner.example", "a.api.partner.example": "*.api.partner.example",
		"a.b.api.partner.example": "*.api.partner.example", "a.eu.api.partner.example": "*.eu.api.partner.example",
		"api.partner.example": "", "a.sftp.partner.example": "", "xapi.partner.example": "", "a.api.partner.example.org": "", "": "",
	} {
		gomega.NewWithT(t).Expect(hosts.Match(name)).To(gomega.Equal(want), name)
	}
}

func TestALearntAddressCountsAsASingleAddressDestination(t *testing.T) {
	own := netip.MustParsePrefix("10.244.1.2/24")
	p := Default()
	p.Network.Keep = []Range{{Prefix: netip.MustParsePrefix("10.0.0.0/8")}, {Prefix: netip.MustParsePrefix("10.7.7.7/32")}}
	p.SNAT = []SNAT{{To: netip.MustParseAddr("192.0.2.9"), Hosts: Hosts{"*.example"}}}
	p.NamesOf = func(addr netip.Addr) []string {
		return map[bool][]string{true: {"a.example", "b.other"}}[addr.As4()[3] == 7]
	}
	for to, want := range map[string]Verdict{
		"198.51.100.7": FixedSource, "198.51.100.8": Masquerade, "10.1.1.7": FixedSource, "10.1.1.8": Keep, "10.7.7.7": Keep, "10.244.1.7": Keep,
	} {
		d := p.Decide(Container{Addresses: []netip.Prefix{own}}, Flow{Source: own.Addr(), Destination: netip.MustParseAddr(to)})
		gomega.NewWithT(t).Expect(d.Verdict).To(gomega.Equal(want), to)
		gomega.NewWithT(t).Expect(d.Host).To(gomega.Equal(map[Verdict]string{FixedSource: "a.example"}[want]), to)
	}
}
