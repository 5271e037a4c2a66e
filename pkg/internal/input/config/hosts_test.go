package config

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

func manyHosts(from, to int) string {
	var names []string
	for i := from; i < to; i++ {
		names = append(names, fmt.Sprintf("n%d.example", i))
	}
	return "snat: [{to: 192.0.2.9, hosts: [" + strings.Join(names, ", ") + "]}]"
}

func TestBadHostsAreRefusedWithARemedy(t *testing.T) {
	withHost := func(host string) string { return fmt.Sprintf("snat: [{to: 192.0.2.9, hosts: [%q]}]", host) }
	for text, remedy := range map[string]string{
		withHost("a b.example"):                          "use a name such as",
		withHost("a..example"):                           "use a name such as",
		withHost("-a.example"):                           "use a name such as",
		withHost("192.0.2.300"):                          "use a name such as",
		withHost("a.example\x1b[2J"):                     "use a name such as",
		withHost(strings.Repeat("a", 64) + ".example"):   "use a name such as",
		withHost(strings.Repeat("a.", 124) + "example"):  "use a name such as",
		withHost("bücher.example"):                       "xn--",
		withHost("a.*.example"):                          "only at the start",
		withHost("*a.example"):                           "only at the start",
		withHost("*"):                                    "only at the start",
		withHost("*."):                                   "only at the start",
		withHost("192.0.2.7"):                            "in destinations",
		withHost("fd00::/8"):                             "in destinations",
		withHost("https://a.example/x"):                  "the name alone",
		withHost("a.example:22"):                         "the name alone",
		"snat: [{to: 192.0.2.9, hosts: []}]":             "list the names",
		"snat: [{to: 192.0.2.9, destinations: a.b.com}]": "goes in an snat entry's hosts",
		"snat: [{to: 192.0.2.9, hosts: [*.a.example]}]":  "in quotes",
		"resolvers: [10.0.0.53:53]":                      "with no port",
		"resolvers: [10.0.0.0/8]":                        "a resolver's address",
		manyHosts(0, 1001):                               "under a wildcard",
		"gateways: [{name: g, from: 10.1.0.0/16, nodes: [{address: 10.2.1.2}]}]\nsnat: [{gateway: g, hosts: a.example}]": "add protocol and ports",
	} {
		_, _, err := load("{}", text)
		NewWithT(t).Expect(err).To(HaveField("Remedy", ContainSubstring(remedy)), "%.100s", text)
	}
	_, _, err := load("{}", manyHosts(0, 600), manyHosts(600, 1001))
	NewWithT(t).Expect(err).To(MatchError(ContainSubstring("more than 1000 names")))
}

func TestHostsAreKeptInOneForm(t *testing.T) {
	g := NewWithT(t)
	const text = `{nonMasqueradeCIDRs: [0.0.0.0/0], snat: [{to: [192.0.2.9, "fd00::9"], destinations: [10.0.0.0/8], hosts: [B.example., "*.A.example", b.example]}]}`
	settings, warnings, err := load("{}", text)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(append(warnings, settings.Ineffective(nil)...)).To(BeEmpty())
	g.Expect(settings.Base.SNAT).To(And(HaveLen(2), HaveEach(HaveField("Hosts", policy.Hosts{"*.a.example", "b.example"}))))
	g.Expect(bySchema(t, text)).To(Succeed())
	g.Expect(bySchema(t, manyHosts(0, 1000))).To(Succeed())
	for _, bad := range []string{"a.*.example", "192.0.2.7", "https://a.example"} {
		g.Expect(bySchema(t, fmt.Sprintf("snat: [{to: 192.0.2.9, hosts: [%q]}]", bad))).NotTo(Succeed(), bad)
	}

	shadowed, _, _ := load("{}", "snat: [{to: 192.0.2.8}, {to: 192.0.2.9, hosts: a.example}]")
	g.Expect(shadowed.Ineffective(nil)).To(ConsistOf(HaveField("Message", ContainSubstring("can never apply"))))
}
