package config

import (
	"testing"

	. "github.com/onsi/gomega"
)

func TestSettingsThatCanHaveNoEffect(t *testing.T) {
	pair := func(first, second string) string {
		return "workloads:\n- match: {" + first + "}\n- match: {" + second + "}"
	}
	const shadowed = "a:3: this workload has no effect: the one at a:2"
	const unreachable = "this snat entry can never apply"
	partner := func(settings, destinations string) string {
		return "{" + settings + ", snat: [{to: 192.0.2.9, destinations: [" + destinations + "]}]}"
	}
	for text, want := range map[string]string{
		pair("", "A: x"):               shadowed,
		pair("A: x", "B: y, A: x"):     shadowed,
		pair("A: 'x?'", "A: xy"):       shadowed,
		pair("A: 'x*'", "A: 'xy[ab]'"): shadowed,
		pair("A: x", ""):               "",
		pair("A: x, B: y", "A: x"):     "",
		pair("A: '*'", "B: x"):         "",
		pair("A: 'x?'", "A: 'x*'"):     "",
		pair("A: 'xy*'", "A: 'x*'"):    "",

		partner("nonMasqueradeCIDRs: rfc1918", "192.168.50.9"):                                                    "",
		partner("nonMasqueradeCIDRs: rfc1918", "192.168.0.0/16"):                                                  unreachable,
		partner("nonMasqueradeCIDRs: rfc1918", "192.168.0.0/15"):                                                  "",
		partner("nonMasqueradeCIDRs: [172.16.0.0/13, 172.24.0.0/13]", "172.16.0.0/12"):                            unreachable,
		partner("masquerade: false", "203.0.113.0/24"):                                                            unreachable,
		partner("masquerade: auto", "203.0.113.0/24"):                                                             "",
		partner("masquerade: false, workloads: {match: {A: x}, masqueradeCIDRs: 203.0.113.77}", "203.0.113.0/24"): "",
		"snat:\n- {to: 192.0.2.9}\n- {to: 192.0.2.8, destinations: 203.0.113.0/24}":                               "a:3: " + unreachable,
		"snat:\n- {to: 192.0.2.9}\n- {to: '2001:db8::8'}":                                                         "",
		"snat:\n- {to: 192.0.2.9, protocol: tcp, ports: 20-30}\n- {to: 192.0.2.8, protocol: tcp, ports: 22}":      "a:3: " + unreachable,
		"snat:\n- {to: 192.0.2.9, protocol: tcp, ports: 20-30}\n- {to: 192.0.2.8, protocol: tcp, ports: 22-31}":   "",

		"masqueradeCIDRs: 10.1.0.128/25":                          "a:1: 10.1.0.128/25 in masqueradeCIDRs has no effect: the container's own subnet, 10.1.0.0/24",
		"workloads: {match: {}, nonMasqueradeCIDRs: 10.1.0.9}":    "10.1.0.9/32 in nonMasqueradeCIDRs has no effect",
		"snat: {to: 192.0.2.9, destinations: 10.1.0.0/24}":        "10.1.0.0/24 in snat has no effect",
		"{enableIPv6: false, nonMasqueradeCIDRs: 'fd00::/8'}":     "enableIPv6 is false",
		"masqueradeCIDRs: [10.1.0.0/23, 10.1.1.0/25, 'fd00::/8']": "",
	} {
		got := mustLoad(t, "{}", text).Ineffective(prefixes("10.1.0.0/24"))
		if want == "" {
			NewWithT(t).Expect(got).To(BeEmpty(), text)
		} else {
			NewWithT(t).Expect(got).To(ConsistOf(WithTransform(Warning.String, ContainSubstring(want))), text)
		}
	}
}
