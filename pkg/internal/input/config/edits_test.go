package config

import (
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

func TestAnEditThatTradesAKnownKeyForAnUnknownOneIsBad(t *testing.T) {
	const good = `note: ours
nonMasqueradeCIDRs: [10.1.0.0/16]
workloads:
- {match: {A: a}, masqueradeCIDRs: [10.1.1.0/24]}
- {match: {A: b}, masqueradeCIDRs: [10.1.2.0/24]}
`
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(good) }
	for text, want := range map[string]string{
		edit("nonMasqueradeCIDRs", "nonMasqCIDRs"):   `a:2: the unknown key "nonMasqCIDRs" was added and nonMasqueradeCIDRs was removed`,
		edit("b}, masqueradeCIDRs", "b}, masqCIDRs"): `a:5: the unknown key "workloads.masqCIDRs" was added and workloads.masqueradeCIDRs was removed`,
		edit("workloads", "tenants"):                 `"tenants" was added and workloads was removed`,
		"":                                           "suddenly empty",

		good:                                 "",
		good + "owner: us":                   "",
		edit("note", "remark"):               "",
		edit("nonMasqueradeCIDRs", "# gone"): "",
		edit("nonMasqueradeCIDRs", "NONMASQUERADECIDRS", "note", "remark"): "",
	} {
		// The other file's key must not hide the loss.
		const other = "nonMasqueradeCIDRs: [10.2.0.0/16]"
		err := CheckEdit(mustLoad(t, "{}", good, other).Files, mustLoad(t, "{}", text, other).Files)
		if want == "" {
			NewWithT(t).Expect(err).NotTo(HaveOccurred(), text)
			continue
		}
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(want)))
		checkRefusal(t, err)
	}
}
