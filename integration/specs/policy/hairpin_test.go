package policy_test

import (
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("Hairpin and inbound traffic", func(backend lab.Backend) {
	// Everything is exempt, so only the yield step lets a hairpin through.
	const keepAll = `{"nonMasqueradeCIDRs": ["0.0.0.0/0", "::/0"]}`

	answeredBy := func(name, source string) OmegaMatcher {
		return And(HaveField("By", name), HaveField("Source.Addr()", netip.MustParseAddr(source)))
	}

	DescribeTable("a container reaches its own host port, and clients keep their address", func(main lab.Config, portmap string) {
		node := NewNode(backend)
		network := lab.NewNetwork("pods", main, lab.Portmap().With(portmap), backend.Plugin(keepAll))
		web := Must(node.NewContainer("web")).Publish(lab.TCP, 8080)
		Expect(web.Add(network)).To(Succeed())
		Expect(web.Listen(lab.Port)).To(Succeed())

		for _, f := range []struct{ port, gateway, client, pod string }{
			{lab.NodeV4 + ":8080", GatewayV4, ElsewhereV4, PodV4},
			{"[" + lab.NodeV6 + "]:8080", GatewayV6, ElsewhereV6, PodV6},
		} {
			Expect(web.Probe(lab.Flow{To: f.port})).To(answeredBy("web", f.gateway))
			Expect(node.Outside.Probe(lab.Flow{To: f.port, From: f.client})).To(answeredBy("web", f.client))
			Expect(node.Outside.Probe(lab.Flow{To: f.pod, From: f.client})).To(answeredBy("web", f.client))
		}
	},
		Entry("after bridge", lab.Bridge("cni0", SubnetV4, SubnetV6), `{"backend": "iptables"}`),
		Entry("after ptp, with portmap on nftables", lab.PTP(SubnetV4, SubnetV6), `{"backend": "nftables"}`),
	)

	// addService does what kube-proxy does for a Service with one endpoint.
	addService := func(node *lab.Node, mark string, service, endpoint [2]string) {
		InBothFamilies(node, `
			$iptables -t nat -A PREROUTING -d $service -j MARK --or-mark `+mark+`
			$iptables -t nat -A PREROUTING -d $service -j DNAT --to-destination $endpoint
			$iptables -t nat -A POSTROUTING -m mark --mark `+mark+`/`+mark+` -j MASQUERADE`,
			map[string][2]string{"service": service, "endpoint": endpoint})
	}

	It("a marked Service DNAT is masqueraded, to the container itself or to an exempt range", func() {
		node := NewNode(backend)
		addService(node, "0x4000", [2]string{"10.96.0.10", "fd00:96::10"}, [2]string{PodV4, PodV6})
		addService(node, "0x4000", [2]string{"10.96.0.11", "fd00:96::11"}, [2]string{ExemptV4, ExemptV6})
		web := Must(node.RunContainer("web", Pods(backend, keepAll)))
		Expect(web.Listen(lab.Port)).To(Succeed())
		ExpectSources(web, map[string]string{
			"10.96.0.10": GatewayV4, "fd00:96::10": GatewayV6,
			"10.96.0.11": lab.NodeV4, "fd00:96::11": lab.NodeV6,
			ExemptV4: PodV4, ExemptV6: PodV6,
		})
	})

	It("an unmarked DNAT into the container's subnet is left to the node's rules", func() {
		node := NewNode(backend)
		network := Pods(backend, keepAll)
		web, db := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
		Expect(db.Listen(lab.Port)).To(Succeed())
		InBothFamilies(node, `
			$iptables -t nat -A PREROUTING -d $service -j DNAT --to-destination $endpoint
			$iptables -t nat -A POSTROUTING -j MASQUERADE`,
			map[string][2]string{"service": {"10.96.0.10", "fd00:96::10"}, "endpoint": {db.V4(), db.V6()}})
		ExpectSources(web, map[string]string{"10.96.0.10": GatewayV4, "fd00:96::10": GatewayV6, db.V4(): PodV4, db.V6(): PodV6})
	})

	It("yieldMark chooses the bits that yield", func() {
		node := NewNode(backend)
		addService(node, "0x4000", [2]string{"10.96.0.10", "fd00:96::10"}, [2]string{ExemptV4, ExemptV6})
		addService(node, "0x10", [2]string{"10.96.0.11", "fd00:96::11"}, [2]string{ExemptV4, ExemptV6})
		web := Must(node.RunContainer("web", Pods(backend, lab.Config{"yieldMark": "0x30"}.With(keepAll).JSON())))
		ExpectSources(web, map[string]string{"10.96.0.10": PodV4, "fd00:96::10": PodV6, "10.96.0.11": lab.NodeV4, "fd00:96::11": lab.NodeV6})
	})
})
