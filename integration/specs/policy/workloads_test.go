package policy_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("Workloads", func(backend lab.Backend) {
	inNamespace := func(node *lab.Node, network lab.Network, namespace, name string) *lab.Container {
		GinkgoHelper()
		c := Must(node.NewContainer(namespace+"-"+name)).Arg("K8S_POD_NAMESPACE", namespace).Arg("K8S_POD_NAME", name)
		Expect(c.Add(network)).To(Succeed())
		return c
	}

	It("the first entry whose keys all match overrules the network's lists and snat", func() {
		node, network := NewNode(backend), Pods(backend, `{
			"nonMasqueradeCIDRs": ["10.240.0.0/24"], "masqueradeCIDRs": ["10.128.0.0/24"],
			"snat": [{"to": "192.0.2.9", "destinations": ["203.0.113.0/24"]}],
			"workloads": [
				{"match": {"K8S_POD_NAMESPACE": "billing", "K8S_POD_NAME": "api-*"},
				 "masqueradeCIDRs": ["10.240.0.0/16"], "snat": [{"to": "192.0.2.10", "destinations": ["203.0.113.0/25"]}]},
				{"match": {"K8S_POD_NAMESPACE": "bill*"}, "nonMasqueradeCIDRs": ["10.128.0.0/9"]}]}`)

		ExpectSources(inNamespace(node, network, "billing", "api-1"), map[string]string{
			"10.240.0.9": lab.NodeV4, "10.128.0.9": lab.NodeV4, "203.0.113.9": "192.0.2.10", "203.0.113.200": "192.0.2.9",
		})
		ExpectSources(inNamespace(node, network, "billing", "db"), map[string]string{
			"10.240.0.9": "10.244.1.3", "10.128.0.9": "10.244.1.3", "203.0.113.9": "192.0.2.9",
		})
		ExpectSources(inNamespace(node, network, "shop", "api-1"), map[string]string{
			"10.240.0.9": "10.244.1.4", "10.128.0.9": lab.NodeV4, "203.0.113.9": "192.0.2.9",
		})
	})

	It("one workload keeps its source ports while the others' are random", NeedsRandomFully, func() {
		node, network := NewNode(backend), Pods(backend, `{"workloads": [{"match": {"K8S_POD_NAMESPACE": "voice"}, "randomFully": false}]}`)
		Expect(KeepsSourcePorts(inNamespace(node, network, "voice", "sip"), ElsewhereV4, 40000)).To(BeTrue())
		Expect(KeepsSourcePorts(inNamespace(node, network, "shop", "web"), ElsewhereV4, 41000)).To(BeFalse())
	})

	It("containers with equal policies share their ranges, and the last one out removes them", func() {
		node, network := NewNode(backend), Pods(backend,
			`{"workloads": [{"match": {"K8S_POD_NAMESPACE": "billing"}, "nonMasqueradeCIDRs": ["10.77.0.0/16"]}]}`)
		mentions := func() int { return strings.Count(Must(node.Rules()), "10.77.0.0") }
		inNamespace(node, network, "shop", "web")
		first := inNamespace(node, network, "billing", "first")
		forOne := mentions()
		Expect(forOne).To(BeNumerically(">", 0))

		second := inNamespace(node, network, "billing", "second")
		Expect(mentions()).To(Equal(forOne))
		Expect(first.Del(network)).To(Succeed())
		Expect(second.SeenBy("10.77.0.9")).To(Equal(second.V4()))
		Expect(second.Del(network)).To(Succeed())
		Expect(mentions()).To(BeZero())
	})
})

var _ = OnEachBackend("Requests", func(backend lab.Backend) {
	const annotations = "io.kubernetes.cri.pod-annotations"
	allowing := func(more string) lab.Network {
		return Pods(backend, lab.Config{"capabilities": lab.Config{annotations: true}}.With(more).With(`{
			"nonMasqueradeCIDRs": ["10.240.0.0/24"],
			"workloads": [{"match": {"TEAM": "*"}, "masqueradeCIDRs": ["10.50.0.0/24"], "snat": [{"to": "192.0.2.10"}]}],
			"allowRequests": {"nonMasqueradeCIDRs": ["10.0.0.0/9", "fd00::/8"], "masqueradeCIDRs": ["10.240.0.0/12"], "snatTo": ["192.0.2.8/30"]}}`).JSON())
	}

	DescribeTable("overrule the workload and the network, for that container alone", func(ask func(*lab.Container), entry string) {
		node := NewNode(backend)
		web := Must(node.NewContainer("web")).Arg("TEAM", "blue")
		ask(web)
		Expect(web.Add(allowing(entry))).To(Succeed())
		db := Must(node.RunContainer("db", allowing(`{}`)))

		ExpectSources(web, map[string]string{"10.50.0.9": PodV4, "fd00:50::9": PodV6, "10.240.0.9": "192.0.2.9", ElsewhereV4: "192.0.2.9", ElsewhereV6: lab.NodeV6})
		ExpectSources(db, map[string]string{"10.50.0.9": lab.NodeV4, "10.240.0.9": db.V4(), ElsewhereV4: lab.NodeV4})
	},
		Entry("by pod annotation", func(c *lab.Container) {
			c.Capabilities[annotations] = lab.Config{
				"ip-masq/non-masquerade-cidrs": "10.50.0.0/16, fd00:50::/32", "ip-masq/masquerade-cidrs": "10.240.0.0/16", "ip-masq/snat-to": "192.0.2.9",
			}
		}, `{}`),
		Entry("by CNI_ARGS", func(c *lab.Container) {
			c.Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "10.50.0.0/16,fd00:50::/32").Arg("IP_MASQ_MASQUERADE_CIDRS", "10.240.0.0/16").Arg("IP_MASQ_SNAT_TO", "192.0.2.9")
		}, `{}`),
		Entry("by args.cni", func(*lab.Container) {},
			`{"args": {"cni": {"nonMasqueradeCIDRs": ["10.50.0.0/16", "fd00:50::/32"], "masqueradeCIDRs": "10.240.0.0/16", "snatTo": "192.0.2.9"}}}`),
	)

	It("that are not allowed or not ranges fail that ADD alone, and change nothing", func() {
		node, network := NewNode(backend), allowing(`{}`)
		db := Must(node.RunContainer("db", network))
		web := StartWithout(node, "web", network)
		before := Must(node.Leftovers())

		for _, bad := range []struct{ key, value, word string }{
			{"ip-masq/non-masquerade-cidrs", "10.0.0.0/8", "allowRequests"},
			{"ip-masq/masquerade-cidrs", "10.50.0.0/16", "allowRequests"},
			{"ip-masq/snat-to", "192.0.2.12", "allowRequests"},
			{"ip-masq/non-masquerade-cidrs", "10.50.0.0/16 -j ACCEPT\n-F", "ip-masq/non-masquerade-cidrs"},
			{"ip-masq/non-masquerade-cidrs", strings.Repeat("10.50.0.0/16,", 1001), "1000"},
		} {
			call := web.Call("ADD", network)
			call.Input["runtimeConfig"] = lab.Config{annotations: lab.Config{bad.key: bad.value}}
			Expect(node.Plugin(call)).To(FailWith(7, bad.word), bad.key)
		}
		Expect(node.Leftovers()).To(Equal(before))
		Expect(db.SeenBy("10.240.0.9")).To(Equal(db.V4()))
	})
})
