package repair_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnBackends([]lab.Backend{lab.NFT, lab.Legacy}, "The chain of a killed probe", func(backend lab.Backend) {
	DescribeTable("goes with the next", func(verb string) {
		node, network := NewNode(backend), Pods(backend, Exempting)
		Expect(node.Sh("iptables -t nat -N CNI-IPM-PROBE; iptables -t nat -A CNI-IPM-PROBE -j MASQUERADE")).To(Succeed())
		call := lab.GC(network)
		if verb == "DEL" {
			call = Must(node.NewContainer("web")).Call(verb, network)
		}
		Expect(node.Plugin(call).Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	}, Entry("DEL", "DEL"), Entry("GC", "GC"))
})

var _ = OnEachBackend("A UDP flow through a dead host port", func(backend lab.Backend) {
	It("leaves the new owner of the dead container's address", func() {
		node, network := NewNode(backend), Publishing(backend, "iptables", Exempting)
		older := network.Without("ip-masq")
		// Only a store that a conflist names can prove that the address is the heir's.
		Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", older.JSON())).To(Succeed())
		dead := Serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		RemoveLeases(node, dead)
		heir := Must(node.NewContainer("heir")).Pin(dead.V4(), dead.V6())
		Expect(heir.Add(older)).To(Succeed())
		Expect(heir.Listen(lab.Port)).To(Succeed())
		Serve(node, "live", 443, older)

		client := lab.Flow{Protocol: lab.UDP, To: lab.NodeV4 + ":443", From: ElsewhereV4 + ":40000"}
		Eventually(func() (lab.Answer, error) { return node.Outside.Probe(client) }).Should(HaveField("By", "heir"))
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Outside.Probe(client)).To(HaveField("By", "live"))
	})
})
