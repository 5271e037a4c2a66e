package integration_test

import (
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = inEachMode("Hairpin and inbound traffic", func(backend lab.Backend) {
	// Everything is exempt, so only the yield step lets a hairpin through.
	const keepAll = `{"nonMasqueradeCIDRs": ["0.0.0.0/0", "::/0"]}`

	answeredBy := func(name, source string) OmegaMatcher {
		return And(HaveField("By", name), HaveField("Source.Addr()", netip.MustParseAddr(source)))
	}

	DescribeTable("a container reaches its own host port, and clients keep their address", func(main lab.Config, portmap string) {
		node := newNode(backend)
		network := lab.NewNetwork("pods", main, lab.Portmap().With(portmap), backend.Plugin(keepAll))
		web := must(node.NewContainer("web")).Publish(lab.TCP, 8080)
		Expect(web.Add(network)).To(Succeed())
		Expect(web.Listen(lab.Port)).To(Succeed())

		for _, f := range []struct{ port, gateway, client, pod string }{
			{lab.NodeV4 + ":8080", gatewayV4, elsewhereV4, podV4},
			{"[" + lab.NodeV6 + "]:8080", gatewayV6, elsewhereV6, podV6},
		} {
			Expect(web.Probe(lab.Flow{To: f.port})).To(answeredBy("web", f.gateway))
			Expect(node.Outside.Probe(lab.Flow{To: f.port, From: f.client})).To(answeredBy("web", f.client))
			Expect(node.Outside.Probe(lab.Flow{To: f.pod, From: f.client})).To(answeredBy("web", f.client))
		}
	},
		Entry("after bridge", lab.Bridge("cni0", subnetV4, subnetV6), `{"backend": "iptables"}`),
		Entry("after ptp, with portmap on nftables", lab.PTP(subnetV4, subnetV6), `{"backend": "nftables"}`),
	)

	// addService does what kube-proxy does for a Service with one endpoint.
	addService := func(node *lab.Node, mark string, service, endpoint [2]string) {
		inBothFamilies(node, `
			$iptables -t nat -A PREROUTING -d $service -j MARK --or-mark `+mark+`
			$iptables -t nat -A PREROUTING -d $service -j DNAT --to-destination $endpoint
			$iptables -t nat -A POSTROUTING -m mark --mark `+mark+`/`+mark+` -j MASQUERADE`,
			map[string][2]string{"service": service, "endpoint": endpoint})
	}

	It("a marked Service DNAT is masqueraded, to the container itself or to an exempt range", func() {
		node := newNode(backend)
		addService(node, "0x4000", [2]string{"10.96.0.10", "fd00:96::10"}, [2]string{podV4, podV6})
		addService(node, "0x4000", [2]string{"10.96.0.11", "fd00:96::11"}, [2]string{exemptV4, exemptV6})
		web := must(node.RunContainer("web", pods(backend, keepAll)))
		Expect(web.Listen(lab.Port)).To(Succeed())
		expectSources(web, map[string]string{
			"10.96.0.10": gatewayV4, "fd00:96::10": gatewayV6,
			"10.96.0.11": lab.NodeV4, "fd00:96::11": lab.NodeV6,
			exemptV4: podV4, exemptV6: podV6,
		})
	})

	It("an unmarked DNAT into the container's subnet is left to the node's rules", func() {
		node := newNode(backend)
		network := pods(backend, keepAll)
		web, db := must(node.RunContainer("web", network)), must(node.RunContainer("db", network))
		Expect(db.Listen(lab.Port)).To(Succeed())
		inBothFamilies(node, `
			$iptables -t nat -A PREROUTING -d $service -j DNAT --to-destination $endpoint
			$iptables -t nat -A POSTROUTING -j MASQUERADE`,
			map[string][2]string{"service": {"10.96.0.10", "fd00:96::10"}, "endpoint": {db.V4(), db.V6()}})
		expectSources(web, map[string]string{"10.96.0.10": gatewayV4, "fd00:96::10": gatewayV6, db.V4(): podV4, db.V6(): podV6})
	})

	It("yieldMark chooses the bits that yield", func() {
		node := newNode(backend)
		addService(node, "0x4000", [2]string{"10.96.0.10", "fd00:96::10"}, [2]string{exemptV4, exemptV6})
		addService(node, "0x10", [2]string{"10.96.0.11", "fd00:96::11"}, [2]string{exemptV4, exemptV6})
		web := must(node.RunContainer("web", pods(backend, lab.Config{"yieldMark": "0x30"}.With(keepAll).JSON())))
		expectSources(web, map[string]string{"10.96.0.10": podV4, "fd00:96::10": podV6, "10.96.0.11": lab.NodeV4, "fd00:96::11": lab.NodeV6})
	})
})
