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
