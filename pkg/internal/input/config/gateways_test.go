package config

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

const fixedGateway = "gateways: [{name: fixed, from: 10.1.0.0/16, nodes: [{address: 10.2.1.2}]}]\n"

func loadFile(text string) (*Settings, error) {
	files, err := ParseFiles([]File{{Name: "f", Data: []byte(text)}})
	if err != nil {
		return nil, err
	}
	settings, _ := Merge(&Source{}, files, false)
	return settings, CheckTogether(&Source{}, files)
}

func TestBadGatewaysAreRefused(t *testing.T) {
	withNodes := func(nodes string) string { return "gateways: [{name: a, from: 10.1.0.0/16, nodes: [" + nodes + "]}]" }
	floating := func(addresses, more string) string {
		return "gateways: [{name: a, from: 10.1.0.0/16, floating: " + addresses + ", " + more + "}]"
	}
	var many []string
	for i := range 63 {
		many = append(many, fmt.Sprintf("{address: 10.2.%d.2}", i))
	}
	for text, want := range map[string]string{
		fixedGateway + "snat: [{gateway: fxd}]":                                `f:2: snat names the unknown gateway "fxd"; use one of fixed`,
		"workloads: [{match: {}, snat: [{gateway: fixed}]}]":                   `unknown gateway "fixed"`,
		"allowRequests: {gateways: [fixed]}":                                   `allowRequests.gateways names the unknown gateway`,
		fixedGateway + "snat: [{gateway: fixed, to: 192.0.2.9}]":               `has "gateway" beside "to"`,
		"snat: [{protocol: tcp}]":                                              `has no "to"`,
		"snat: [{to: 192.0.2.9, interface: 'eth*'}]":                           "whole name",
		"masqueradeInterfaces: eth0\nsnat: [{to: 192.0.2.9, interface: eth1}]": `"eth1" is not in masqueradeInterfaces`,
		"gateways: [{name: a, from: [], nodes: [{address: 10.2.1.2}]}]":        "gateways[0].from is empty",
		"gateways: [{name: a, from: 'fd00::/8'}]":                              "use an IPv4 range",
		"gateways: [{from: 10.1.0.0/16}]":                                      "has no name",
		"gateways: [{name: 'a b'}]":                                            "letters, digits",
		"gateways: [{name: a, check: 'example.org:443'}]":                      "names are not looked up",
		withNodes(""):                                                              "has no nodes",
		withNodes("{to: 192.0.2.1}"):                                               "has no address",
		withNodes("{address: 'fd00::1'}"):                                          "IPv4 address",
		withNodes("{address: 10.2.1.2}, {address: 10.2.1.2}"):                      "10.2.1.2 is given twice",
		withNodes("{address: 10.2.1.2, to: [192.0.2.1, 224.0.0.1]}"):               "use a unicast address",
		withNodes(strings.Join(many, ", ")):                                        "need 64 marks, and gatewayMark 0x103f has 63",
		fixedGateway + "---\n" + fixedGateway:                                      `the gateway "fixed" is given twice`,
		fixedGateway + "gatewayMark: 0x403f":                                       "shares bits with yieldMark 0x6000",
		"gatewayMark: 0x1000":                                                      "two bits or more",
		floating("10.2.1.2", "nodes: [{address: 10.2.1.2}]"):                       "floating 10.2.1.2 of the gateway \"a\" is also an address of the node 10.2.1.2",
		floating("10.2.1.9", "nodes: [{address: 10.2.1.2, to: 192.0.2.1}]"):        `has a "to", but the gateway has a floating address`,
		floating("10.2.1.9", "nodes: []"):                                          "gateways[0].nodes is empty",
		floating("10.2.1.9", "}, {name: b, from: 10.1.0.0/16, floating: 10.2.1.9"): `is also that of the gateway "a"`,
		floating("[10.2.1.9, 10.2.1.10]", ""):                                      "at most one IPv6 address",
		floating("'2001:db8::9'", ""):                                              "gateways[0].floating has no IPv4 address",
		floating("[]", ""):                                                         "gateways[0].floating has no IPv4 address",
		floating("10.2.1.0/24", ""):                                                "use one unicast address",
		floating("169.254.1.1", ""):                                                "use one unicast address",
		"gatewayPort: 1-2":                                                         "one UDP port",
	} {
		_, err := loadFile(text)
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(want)), text)
	}
}

func TestOneToOnTwoNodesIsAFlawUnlessTheyHaveACheck(t *testing.T) {
	g := NewWithT(t)
	const shared = "gateways: [{name: a, from: 10.1.0.0/16, nodes: [{address: 10.2.1.2, to: 192.0.2.1}, {address: 10.2.2.2, to: [192.0.2.1, 192.0.2.2]}]"
	settings, err := loadFile(shared + "}]")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(settings.Flaws()).To(ConsistOf(MatchError(MatchRegexp(`10.2.1.2 .* shares its "to" address 192.0.2.1 .* floating: 192.0.2.1`))))
	settings, err = loadFile(shared + ", check: '198.51.100.7:443'}]")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(settings.Flaws()).To(BeEmpty())
}

func TestAGatewayReadsTheSameInAnyOrder(t *testing.T) {
	g := NewWithT(t)
	a, err := loadFile("gateways: [{name: fixed, from: 10.1.0.0/16, nodes: [{address: 10.2.1.2, to: [192.0.2.1, 'fd00::1']}, {address: 10.2.2.2}]}]")
	g.Expect(err).NotTo(HaveOccurred())
	b, err := loadFile("Gateways: {NAME: Fixed, from: [10.1.0.0/16], nodes: [{address: 10.2.2.2}, {to: 'fd00::1, 192.0.2.1', address: 10.2.1.2/32}]}")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(b.Egress).To(Equal(a.Egress))
}

func TestAContainerMayAskForAnAllowedGateway(t *testing.T) {
	g := NewWithT(t)
	settings, err := loadFile(fixedGateway + "allowRequests: {gateways: fixed, snatTo: 192.0.2.9}")
	g.Expect(err).NotTo(HaveOccurred())
	ask := func(args string) (policy.Policy, error) {
		container, err := Call{}.Container(args)
		if err != nil {
			return policy.Policy{}, err
		}
		return settings.Policy(container)
	}
	p, err := ask("IP_MASQ_GATEWAY=fixed")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(p.SNAT).To(ConsistOf(HaveField("Gateway", "fixed")))
	g.Expect(ask("IP_MASQ_GATEWAY=other")).Error().To(MatchError(ContainSubstring(`"other" is not in allowRequests.gateways`)))
	g.Expect(ask("IP_MASQ_GATEWAY=fixed,other")).Error().To(MatchError(ContainSubstring("ask for one gateway")))
	g.Expect(ask("IP_MASQ_GATEWAY=fixed;IP_MASQ_SNAT_TO=192.0.2.9")).Error().To(MatchError(ContainSubstring("not for both")))
}

func TestSendersCoverWhatAnyContainerCouldSend(t *testing.T) {
	g := NewWithT(t)
	settings, err := loadFile(fixedGateway + `nonMasqueradeCIDRs: 10.0.0.0/8
snat: [{gateway: fixed, protocol: tcp, ports: 22}]
workloads:
- {match: {A: a}, masqueradeCIDRs: 10.9.0.0/16}
- {match: {B: b}, snat: [{gateway: fixed, protocol: tcp, ports: 443}]}
`)
	g.Expect(err).NotTo(HaveOccurred())
	own := netip.MustParsePrefix("172.26.64.2/20")
	for to, want := range map[string]bool{
		"198.51.100.7:22": true, "198.51.100.7:443": true, "198.51.100.7:80": false, "10.9.0.1:22": true, "10.9.0.1:443": false, "10.8.0.1:22": false,
	} {
		destination, sent := netip.MustParseAddrPort(to), false
		for _, p := range settings.Senders("fixed") {
			flow := policy.Flow{Source: own.Addr(), Destination: destination.Addr(), Protocol: policy.TCP, Port: destination.Port()}
			sent = sent || p.Decide(policy.Container{Addresses: []netip.Prefix{own}}, flow).Verdict == policy.Gateway
		}
		g.Expect(sent).To(Equal(want), to)
	}
}
