package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = Describe("agent", Label(lab.Nftables.Name), func() {
	var (
		stock     lab.Network
		site      installSite
		configMap string
	)
	BeforeEach(func() {
		stock = networkBeforeInstall(`{"ipMasq": true}`)
		site = newInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		configMap = site.Dir + "/configmap"
		Expect(site.Sh("rm -r " + lab.PolicyDir + "/*")).To(Succeed())
		Expect(site.WriteFile(configMap+"/config", exempting)).To(Succeed())
	})
	start := func() *lab.Process {
		return must(site.Start(lab.Command{Args: []string{
			site.Binary, "agent", "--policy-from", configMap, "--conflist", site.conflist, "--bin-dir", site.binDir,
		}}))
	}
	awaitEntry := func() {
		GinkgoHelper()
		Eventually(site.Run).WithArguments("sh", "-c", "cat /etc/cni/net.d/*").Should(ContainSubstring("ip-masq"))
	}

	It("waits for a new node's conflist and for a good policy, and leaves all in place when it stops", func() {
		Expect(site.Sh("rm " + site.conflist)).To(Succeed())
		Expect(site.WriteFile(configMap+"/more", "masqueradeCIDRs: [nowhere]")).To(Succeed())
		agent := start()
		Eventually(agent.Output).Should(ContainSubstring("no such file"))
		Expect(site.WriteFile(site.conflist, stock.JSON())).To(Succeed())
		Eventually(agent.Output).Should(ContainSubstring("nowhere"))
		Expect(site.ReadFile(site.conflist)).To(Equal(stock.JSON()))

		Expect(site.Sh("rm " + configMap + "/more")).To(Succeed())
		awaitEntry()
		web := must(site.RunContainer("web", site.firstNetwork()))
		stopAgent(agent)
		expectExempting(web)
		expectExempting(must(site.RunContainer("later", site.firstNetwork())))
	})

	It("restores the conflist's copy and the binary, and adopts a container that started without them", func() {
		start()
		awaitEntry()
		Expect(site.Sh("rm " + site.firstConflist())).To(Succeed())
		awaitEntry()
		Expect(site.Sh("rm -r " + site.binDir)).To(Succeed())
		Eventually(site.plugin).Should(BeARegularFile())

		By("an ADD that the runtime began with the original")
		late := must(site.RunContainer("late", stock))
		Eventually(late.SeenBy).WithArguments(exemptV4).Should(Equal(late.V4()))
	})

	It("reads a ConfigMap named ip-masq-agent as that agent did", func() {
		configMap = site.Dir + "/ip-masq-agent"
		Expect(site.WriteFile(configMap+"/config", "masqLinkLocal: false")).To(Succeed())
		Expect(site.WriteFile(configMap+"/config-next", "nonMasqueradeCIDRs: [0.0.0.0/0]")).To(Succeed())
		agent := start()
		awaitEntry()
		Expect(agent.Output()).To(MatchRegexp(`config-next.* is left out`))
		web := must(site.RunContainer("web", site.firstNetwork()))
		expectSources(web, map[string]string{"10.128.0.9": web.V4(), elsewhereV4: lab.NodeV4})

		Expect(site.WriteFile(configMap+"/config", exempting)).To(Succeed())
		Eventually(web.SeenBy).WithArguments("10.128.0.9").Should(Equal(lab.NodeV4))
		expectExempting(web)
	})

	It("reports a bad edit on a node with no containers, and lets the first one start", func() {
		agent := start()
		awaitEntry()
		Expect(site.WriteFile(configMap+"/config", "nonMasqueradeCIDRs: [nowhere]")).To(Succeed())
		Eventually(agent.Output).Should(ContainSubstring("nowhere"))
		expectExempting(must(site.RunContainer("first", site.firstNetwork())))
	})
})
