package conflist

import (
	"fmt"
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
)

func TestLoad(t *testing.T) {
	g := NewWithT(t)
	dir := writeFiles(t, map[string]string{"p": "nonMasqueradeCIDRs: 10.2.0.0/16"})
	file := config.File{Name: "n.conf", Data: []byte(`{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		{"type": "bridge", "ipam": {"subnet": "10.9.0.0/24", "ranges": [[{"subnet": "fd00::/64"}]], "routes": [{"dst": "10.8.0.0/15"}]}},
		{"type": "ip-masq", "capabilities": {}, "configPaths": ["` + dir + `"],
		 "nonMasqueradeCIDRs": ["10.1.0.0/16"]}]}`)}
	g.Expect(IsConflist(file)).To(BeTrue())
	g.Expect(IsConflist(config.File{Name: "p.json", Data: []byte(`{"snat": []}`)})).To(BeFalse())
	got, err := Load(file)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(got.Warnings).To(BeEmpty())
	keep := got.Settings.Base.Network.Keep
	g.Expect(keep).To(HaveLen(2))
	g.Expect(fmt.Sprint(keep[0].Prefix, keep[1].Prefix)).To(Equal("10.1.0.0/16 10.2.0.0/16"))
	g.Expect(config.Place(keep[0].Origin)).To(Equal("n.conf:4"))
	g.Expect(fmt.Sprint(got.Subnets, got.Routes)).To(Equal("[10.9.0.0/24 fd00::/64] [10.8.0.0/15]"))
}

func TestLoadRefusesWithARemedy(t *testing.T) {
	const head, ptp, ours = `{"cniVersion": "1.0.0", "name": "n", "plugins": [`, `{"type": "ptp"}`, `{"type": "ip-masq"}`
	for text, want := range map[string]string{
		"":                           "c:1: not valid JSON",
		head + ptp + ",\n]}":         "c:2: not valid JSON",
		"\ufeff" + ours:              "no byte-order mark",
		head + "\u00a0" + ptp + "]}": "no no-break spaces",
		head + ptp + "]}":            "ip-masq install --conflist c",
		head + ours + "]}":           "is the first plugin",
		head + ptp + "," + ours + "," + ours + "]}":              "in the list twice",
		`{"name": "../x"}`:                                       `invalid name "../x"`,
		`{"name": "n", "cniVersion": "0.2"}`:                     `invalid cniVersion "0.2"`,
		head + ptp + ",\n" + `{"type": "ip-masq", "sweep": 2}]}`: `c:2: invalid sweep "2"`,
	} {
		_, err := Load(config.File{Name: "c", Data: []byte(text)})
		NewWithT(t).Expect(err).To(And(MatchError(ContainSubstring(want)), HaveField("Remedy", Not(BeEmpty()))))
	}
}

func TestTheReferencesConflistLoads(t *testing.T) {
	g := NewWithT(t)
	page, err := os.ReadFile("../../../../docs/configuration.md")
	g.Expect(err).NotTo(HaveOccurred())
	_, rest, _ := strings.Cut(string(page), "```json\n")
	example, _, _ := strings.Cut(rest, "```")
	g.Expect(Load(config.File{Name: "example", Data: []byte(example)})).To(HaveField("Name", "pods"))
}
