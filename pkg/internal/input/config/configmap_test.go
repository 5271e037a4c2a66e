package config

import (
	"encoding/binary"
	"os"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
)

const private = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16"

func manifest(name, data string) string {
	return "kind: ConfigMap\nmetadata: {name: " + name + "}\ndata:\n" + indent(data, "  ")
}

// asSaved returns a text as editors and people may leave it.
func asSaved(text string) []string {
	return []string{
		text, "\ufeff" + text, strings.ReplaceAll(text, "\n", "\r\n"), strings.ToUpper(text), strings.ToLower(text),
		inUTF16(text, binary.LittleEndian), inUTF16(text, binary.BigEndian),
	}
}

func TestWhichKeysOfAConfigMapArePolicy(t *testing.T) {
	const first, second = "'nonMasqueradeCIDRs: 10.1.0.0/16'\n", "'nonMasqueradeCIDRs: 10.2.0.0/16'\n"
	shipped, err := os.ReadFile("../../../../deploy/kubernetes/configmap.yaml")
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	for _, c := range []struct {
		text, keeps string
		leftOut     []string
	}{
		{string(shipped), "", nil},
		{strings.Replace(string(shipped), "# nonMasq", "nonMasq", 1), "10.240.0.0/16", nil},
		{manifest("ip-masq", "b: "+second+"a: "+first), "10.1.0.0/16 10.2.0.0/16", nil},
		{manifest("ip-masq", "a.bak: "+second+"a: "+first), "10.1.0.0/16", []string{"a.bak"}},
		{manifest("cilium", "other: x\nvalues.yaml: |\n  ipMasqAgent:\n    config: "+first), "10.1.0.0/16", []string{"other"}},
		{manifest("nat", "ranges.yaml: "+first), "10.1.0.0/16", nil},
		{manifest("nat", "config: "+first+"config-next: "+second), "10.1.0.0/16", []string{"config-next"}},
		{manifest("dns", "Corefile: '.:53 {'") + "---\n" + manifest("nat", "config: "+first), "10.1.0.0/16", []string{"corefile"}},
		{manifest("nat", "config: 'sweep: true'"), "", nil},
		{manifest("ip-masq-agent", "config: 'masqLinkLocal: true'\nconfig-next: "+second), private, []string{"config-next"}},
		{manifest("ip-masq-agent", "config: '{}'\nip-masq-more: "+second), "10.2.0.0/16", nil},
		{manifest("ip-masq-agent-fdt484g2gm", "config: 'masqLinkLocal: true'"), private, nil},
		{manifest("ip-masq-fdt484g2gm", "b: "+second+"a: "+first), "10.1.0.0/16 10.2.0.0/16", nil},
		{manifest("ip-masq-agent-production", "config: 'sweep: true'"), "", nil},
		{manifest("ip-masq-agent", "config: 'nonMasqueradeCIDRs: []'"), "", nil},
		{manifest("ip-masq-agent", "config: 'masqueradeCIDRs: 10.0.0.0/8'"), "172.16.0.0/12 192.168.0.0/16", nil},
		{"kind: HelmChartConfig\nspec:\n  valuesContent: |\n    ipMasqAgent:\n      config: " + first, "10.1.0.0/16", nil},
	} {
		for _, text := range asSaved(c.text) {
			g := NewWithT(t)
			got, warnings, err := load("{}", text)
			g.Expect(err).NotTo(HaveOccurred(), text)
			g.Expect(shown(got.Base.Network.Keep)).To(Equal(c.keeps), text)
			g.Expect(warnings).To(HaveLen(len(c.leftOut)), text)
			for i, key := range c.leftOut {
				g.Expect(strings.ToLower(warnings[i].Message)).To(ContainSubstring(`"` + key + `" is left out`))
			}
		}
	}
}

func TestAZeroIntervalIsTheDefault(t *testing.T) {
	for _, text := range asSaved("resyncInterval: 0s\nnonMasqueradeCIDRs: []") {
		got, warnings, err := load("{}", text)
		NewWithT(t).Expect(err).NotTo(HaveOccurred())
		NewWithT(t).Expect(got.ResyncInterval).To(Equal(time.Minute))
		NewWithT(t).Expect(warnings).To(ConsistOf(HaveField("Message", ContainSubstring("the default is used"))))
	}
}
