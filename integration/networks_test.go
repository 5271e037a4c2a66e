package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = Describe("N6: the wrapper is the real bridge", Label(lab.Nftables.Name), func() {
	DescribeTable("at cniVersion", func(version string) {
		node := newNode(lab.Nftables)
		link := wrapPlugins(node) + "/bridge"
		web := must(node.NewContainer("web"))
		input := lab.Bridge("cni0", subnetV4).With(`{"name": "pods", "ipMasq": true}`)
		if version != "" {
			input["cniVersion"] = version
		}
		run := func(verb string) lab.Result {
			command := node.Command(lab.Call{Verb: verb, ContainerID: web.ID, IfName: web.IfName, NetNS: web.NetNS, Input: input})
			command.Args[0] = link
			return node.Exec(command)
		}
		Expect(run("ADD")).To(And(HaveField("Code", 0), HaveField("Stdout", ContainSubstring(`"ip4"`)), HaveField("Stderr", ContainSubstring("no policy"))))
		Expect(web.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
		Expect(run("DEL").Err()).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring(bridgeChain("pods", "web")))
		Expect(node.Leftovers()).To(BeEmpty())
	}, Entry("0.2.0", "0.2.0"), Entry("0.1.0", "0.1.0"), Entry("none", ""))
})
