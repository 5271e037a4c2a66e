package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// These follow the steps in CHANGELOG.md.
var _ = onEachBackend("A roll-back to the previous release", func(backend lab.Backend) {
	It("by uninstall and install gives running containers their policy, and leaves nothing of this one", func() {
		const conflist = "/etc/cni/net.d/10-pods.conflist"
		const fixed = "snat: [{to: " + lab.SpareV4 + ", protocol: tcp, ports: [22]}]\n"
		node := newNode(backend)
		useReleased(node)()
		install := func() lab.Network {
			GinkgoHelper()
			Expect(node.Tool("install", "--all").Err()).To(Succeed())
			return must(lab.ParseNetwork([]byte(must(node.ReadFile(conflist)))))
		}
		must(node.Run("cp", node.CNIPath[1]+"/bridge", node.CNIPath[0]))
		Expect(node.WriteFile(conflist, pods(backend, `{}`).Without("ip-masq").JSON())).To(Succeed())
		writeBackendFile(node, backend)
		Expect(node.WriteFile(policyFile, exemptingFile+"\n"+fixed+"guardAddresses: true\n")).To(Succeed())
		network := install()
		Expect(network.Input("ip-masq")).To(HaveKeyWithValue("masquerade", "auto"))
		web, leaving := must(node.RunContainer("web", network)), must(node.RunContainer("leaving", network))
		expectOpen := holdOpen(web, exemptV4, elsewhereV4, elsewhereV6, elsewhereV4+":22")

		Expect(node.Tool("uninstall", "--all", "--force").Err()).To(Succeed())
		Expect(node.WriteFile(policyFile, exemptingFile+"\n"+fixed)).To(Succeed())
		useReleased(node)
		network = install()

		expectOpen()
		Expect(leaving.Del(network)).To(Succeed())
		heir := must(node.NewContainer("heir")).Pin(leaving.V4(), leaving.V6())
		Expect(heir.Add(network)).To(Succeed())
		must(node.Run("ip", "neigh", "flush", "dev", "cni0"))
		for _, c := range []*lab.Container{web, heir} {
			expectExempting(c)
			Expect(c.SeenBy(elsewhereV4 + ":22")).To(Equal(lab.SpareV4))
			Expect(c.Check(network)).To(Succeed())
			Expect(c.Del(network)).To(Succeed())
		}
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = It("A roll-back of a gateway, by uninstall and sync, serves its senders again", onGateways, func() {
	f := newReleasedFleet()
	for _, n := range []*lab.Node{f.g1, f.g2} {
		f.upgrade[n]()
		Expect(n.Tool("sync").Err()).To(Succeed())
		Expect(n.Tool("uninstall").Err()).To(Succeed())
		Expect(n.Leftovers()).To(BeEmpty())
		useReleased(n)
		Expect(n.Tool("sync").Err()).To(Succeed())
	}
	expectFleetPolicy(f.jobs[f.w1], f.w1)
})
