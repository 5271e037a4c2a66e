package plugin_test

import (
	"regexp"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("Prometheus' own parser", Label("nftables"), func() {
	It("reads every metric of a node at work", func() {
		node := NewNode(lab.Nftables)
		web := Must(node.RunContainer("web", Pods(lab.Nftables, Exempting)))
		Expect(web.SeenAs(lab.Flow{Protocol: lab.UDP, To: ExemptV4})).To(Equal(PodV4))
		WritePolicy(node, "gateways: [{name: fixed, from: 10.1.0.0/16, nodes: [{address: "+lab.NodeV4+"}]}]")
		Expect(node.Tool("sync").Err()).To(Succeed())
		text := Must(node.Run(node.Binary, "metrics"))

		parser := expfmt.NewTextParser(model.LegacyValidation)
		families := Must(parser.TextToMetricFamilies(strings.NewReader(text)))
		// The parser keeps no family without a sample, such as those of hosts here.
		withSamples := regexp.MustCompile(`(?m)^# TYPE .*\n[^#]`).FindAllString(text, -1)
		Expect(families).To(And(HaveLen(len(withSamples)), HaveKey("ip_masq_gateway_up"), HaveKey("ip_masq_source_ports_used_ratio")))
		for name, family := range families {
			Expect(family.GetHelp()).NotTo(BeEmpty(), name)
			Expect(family.GetType().String()).To(Equal(map[bool]string{true: "COUNTER", false: "GAUGE"}[strings.HasSuffix(name, "_total")]), name)
		}
		Expect(families["ip_masq_attachments"].GetMetric()).To(ConsistOf(And(
			HaveField("GetGauge().GetValue()", 1.0),
			HaveField("GetLabel()", ContainElement(And(HaveField("GetName()", "network"), HaveField("GetValue()", "pods")))),
		)))
	})
})
