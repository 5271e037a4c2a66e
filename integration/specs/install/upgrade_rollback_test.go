package install_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// These follow the steps in CHANGELOG.md.
var _ = OnEachBackend("A roll-back to the previous release", func(backend lab.Backend) {
	It("by uninstall and install gives running containers their policy, and leaves nothing of this one", func() {
		const conflist = "/etc/cni/net.d/10-pods.conflist"
		const fixed = "snat: [{to: " + lab.SpareV4 + ", protocol: tcp, ports: [22]}]\n"
		node := NewNode(backend)
		UseReleased(node)()
		install := func() lab.Network {
			GinkgoHelper()
			Expect(node.Tool("install", "--all").Err()).To(Succeed())
			return Must(lab.ParseNetwork([]byte(Must(node.ReadFile(conflist)))))
		}
		Must(node.Run("cp", node.CNIPath[1]+"/bridge", node.CNIPath[0]))
		Expect(node.WriteFile(conflist, Pods(backend, `{}`).Without("ip-masq").JSON())).To(Succeed())
		WriteBackendFile(node, backend)
		Expect(node.WriteFile(PolicyFile, ExemptingFile+"\n"+fixed+"guardAddresses: true\n")).To(Succeed())
		network := install()
		Expect(network.Input("ip-masq")).To(HaveKeyWithValue("masquerade", "auto"))
		web, leaving := Must(node.RunContainer("web", network)), Must(node.RunContainer("leaving", network))
		expectOpen := holdOpen(web, ExemptV4, ElsewhereV4, ElsewhereV6, ElsewhereV4+":22")

		Expect(node.Tool("uninstall", "--all", "--force").Err()).To(Succeed())
		Expect(node.WriteFile(PolicyFile, ExemptingFile+"\n"+fixed)).To(Succeed())
		UseReleased(node)
		network = install()

		expectOpen()
		Expect(leaving.Del(network)).To(Succeed())
		heir := Must(node.NewContainer("heir")).Pin(leaving.V4(), leaving.V6())
		Expect(heir.Add(network)).To(Succeed())
		Must(node.Run("ip", "neigh", "flush", "dev", "cni0"))
		for _, c := range []*lab.Container{web, heir} {
			ExpectExempting(c)
			Expect(c.SeenBy(ElsewhereV4 + ":22")).To(Equal(lab.SpareV4))
			Expect(c.Check(network)).To(Succeed())
			Expect(c.Del(network)).To(Succeed())
		}
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = It("A roll-back of a gateway, by uninstall and sync, serves its senders again", OnGateways, func() {
	f := newReleasedFleet()
	for _, n := range []*lab.Node{f.G1, f.G2} {
		f.upgrade[n]()
		Expect(n.Tool("sync").Err()).To(Succeed())
		Expect(n.Tool("uninstall").Err()).To(Succeed())
		Expect(n.Leftovers()).To(BeEmpty())
		UseReleased(n)
		Expect(n.Tool("sync").Err()).To(Succeed())
	}
	ExpectFleetPolicy(f.jobs[f.W1], f.W1)
})
