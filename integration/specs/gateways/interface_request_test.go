package gateways_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("A request for an interface", OnGateways, func() {
	const annotations = "io.kubernetes.cri.pod-annotations"

	DescribeTable("takes both families of that container alone", func(ask func(*lab.Container)) {
		node, network := NewNode(lab.Nftables), Pods(lab.Nftables, `{"capabilities": {"`+annotations+`": true},
			"nonMasqueradeCIDRs": ["10.240.0.0/16"], "allowRequests": {"interfaces": ["ens1"], "snatTo": ["`+lab.SecondV4+`"]}}`)
		OnEach(secondDefaults, node)
		fetch := Must(node.NewContainer("fetch"))
		ask(fetch)
		Expect(fetch.Add(network)).To(Succeed())
		ExpectSources(fetch, map[string]string{ElsewhereV4: lab.SecondV4, ElsewhereV6: lab.SecondV6, "10.240.0.9": fetch.V4()})
		ExpectSources(Must(node.RunContainer("web", network)), map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})

		greedy := Must(node.NewContainer("greedy")).Arg("IP_MASQ_INTERFACE", "eth0")
		Expect(greedy.Add(network)).To(MatchError(ContainSubstring("allowRequests.interfaces")))
	},
		Entry("by pod annotation", func(c *lab.Container) { c.Capabilities[annotations] = lab.Config{"ip-masq/interface": "ens1"} }),
		Entry("by CNI_ARGS, beside an address of one family", func(c *lab.Container) {
			c.Arg("IP_MASQ_INTERFACE", "ens1").Arg("IP_MASQ_SNAT_TO", lab.SecondV4)
		}),
	)
})
