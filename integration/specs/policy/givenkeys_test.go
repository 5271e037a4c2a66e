package policy_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("The keys that ip-masq sets", func(backend lab.Backend) {
	It("match the network's name, and nothing that a container claims", func() {
		node, network := NewNode(backend), Pods(backend, `{"workloads": [
			{"match": {"NETWORK_NAME": "billing"}, "snat": [{"to": "192.0.2.10"}]},
			{"match": {"CONTAINER_NAME": "*"}, "snat": [{"to": "192.0.2.10"}]},
			{"match": {"NETWORK_NAME": "pods"}, "snat": [{"to": "192.0.2.9"}]}]}`)
		forger := Must(node.NewContainer("forger")).Arg("NETWORK_NAME", "billing").Arg("CONTAINER_NAME", "billing")
		Expect(forger.Add(network)).To(Succeed())
		Expect(forger.SeenBy(ElsewhereV4)).To(Equal("192.0.2.9"))
	})
})
