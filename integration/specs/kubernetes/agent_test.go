package kubernetes_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("agent", Label(lab.Nftables.Name), func() {
	var (
		stock     lab.Network
		site      InstallSite
		configMap string
	)
	BeforeEach(func() {
		stock = NetworkBeforeInstall(`{"ipMasq": true}`)
		site = NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		configMap = site.Dir + "/configmap"
		Expect(site.Sh("rm -r " + lab.PolicyDir + "/*")).To(Succeed())
		Expect(site.WriteFile(configMap+"/config", Exempting)).To(Succeed())
	})
	start := func() *lab.Process {
		return Must(site.Start(lab.Command{Args: []string{
			site.Binary, "agent", "--policy-from", configMap, "--conflist", site.Conflist, "--bin-dir", site.BinDir,
		}}))
	}
	awaitEntry := func() {
		GinkgoHelper()
		Eventually(site.Run).WithArguments("sh", "-c", "cat /etc/cni/net.d/*").Should(ContainSubstring("ip-masq"))
	}

	It("waits for a new node's conflist and for a good policy, and leaves all in place when it stops", func() {
		Expect(site.Sh("rm " + site.Conflist)).To(Succeed())
		Expect(site.WriteFile(configMap+"/more", "masqueradeCIDRs: [nowhere]")).To(Succeed())
		agent := start()
		Eventually(agent.Output).Should(ContainSubstring("no such file"))
		Expect(site.WriteFile(site.Conflist, stock.JSON())).To(Succeed())
		Eventually(agent.Output).Should(ContainSubstring("nowhere"))
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))

		Expect(site.Sh("rm " + configMap + "/more")).To(Succeed())
		awaitEntry()
		web := Must(site.RunContainer("web", site.FirstNetwork()))
		stopAgent(agent)
		ExpectExempting(web)
		ExpectExempting(Must(site.RunContainer("later", site.FirstNetwork())))
	})

	It("restores the conflist's copy and the binary, and adopts a container that started without them", func() {
		start()
		awaitEntry()
		Expect(site.Sh("rm " + site.FirstConflist())).To(Succeed())
		awaitEntry()
		Expect(site.Sh("rm -r " + site.BinDir)).To(Succeed())
		Eventually(site.Binary).Should(BeARegularFile())

		By("an ADD that the runtime began with the original")
		late := Must(site.RunContainer("late", stock))
		Eventually(late.SeenBy).WithArguments(ExemptV4).Should(Equal(late.V4()))
	})

	It("reads a ConfigMap named ip-masq-agent as that agent did", func() {
		configMap = site.Dir + "/ip-masq-agent"
		Expect(site.WriteFile(configMap+"/config", "masqLinkLocal: false")).To(Succeed())
		Expect(site.WriteFile(configMap+"/config-next", "nonMasqueradeCIDRs: [0.0.0.0/0]")).To(Succeed())
		agent := start()
		awaitEntry()
		Expect(agent.Output()).To(MatchRegexp(`config-next.* is left out`))
		web := Must(site.RunContainer("web", site.FirstNetwork()))
		ExpectSources(web, map[string]string{"10.128.0.9": web.V4(), ElsewhereV4: lab.NodeV4})

		Expect(site.WriteFile(configMap+"/config", Exempting)).To(Succeed())
		Eventually(web.SeenBy).WithArguments("10.128.0.9").Should(Equal(lab.NodeV4))
		ExpectExempting(web)
	})

	It("reports a bad edit on a node with no containers, and lets the first one start", func() {
		agent := start()
		awaitEntry()
		Expect(site.WriteFile(configMap+"/config", "nonMasqueradeCIDRs: [nowhere]")).To(Succeed())
		Eventually(agent.Output).Should(ContainSubstring("nowhere"))
		ExpectExempting(Must(site.RunContainer("first", site.FirstNetwork())))
	})
})
