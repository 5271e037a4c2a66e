package kubernetes_test

import (
	"path/filepath"
	"syscall"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// agentSite is a node with the folders that the DaemonSet's pod has.
type agentSite struct {
	InstallSite
	stock                lab.Network
	theirs, ours, status string
}

func newAgentSite(bridgeSettings string) agentSite {
	GinkgoHelper()
	stock := NetworkBeforeInstall(bridgeSettings)
	site := NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
	s := agentSite{site, stock, site.Dir + "/ip-masq-agent", site.Dir + "/ip-masq", site.Dir + "/status"}
	Expect(s.Sh("rm -r " + lab.PolicyDir + "/*; mkdir " + s.theirs + " " + s.ours + " " + s.status)).To(Succeed())
	return s
}

func (s agentSite) launch(binary string, flags ...string) *lab.Process {
	GinkgoHelper()
	Expect(s.Sh("rm -f " + s.status + "/status.json")).To(Succeed())
	return Must(s.Start(lab.Command{Args: append([]string{
		binary, "agent", "--policy-from", s.theirs, "--policy-from", s.ours, "--status-dir", s.status, "--bin-dir", s.BinDir,
	}, flags...)}))
}

// startAgent returns once the policy is in force.
func (s agentSite) startAgent(binary string, flags ...string) *lab.Process {
	GinkgoHelper()
	agent := s.launch(binary, flags...)
	Eventually(s.told, "30s").WithArguments("inForce").Should(Equal("true"), agent.Output)
	return agent
}

// told returns a part of what the agent tells ip-masq-kube, which makes Events of the troubles.
func (s agentSite) told(path string) string {
	status, _ := s.ReadFile(s.status + "/status.json") // absent at first
	return gjson.Get(status, path).String()
}

func (s agentSite) trouble(reason string) string {
	return s.told(`troubles.#(reason=="` + reason + `").message`)
}

func stopAgent(agent *lab.Process) {
	GinkgoHelper()
	Expect(agent.Signal(syscall.SIGTERM)).To(Succeed())
	Expect(agent.Wait().Err()).To(Succeed())
}

var _ = Describe("an agent's policy", Label(lab.Nftables.Name), func() {
	const privateV4, farPodV4, farPodV6 = "10.128.0.9", "10.244.2.9", "fd00:244:2::9"
	var site agentSite
	BeforeEach(func() { site = newAgentSite(`{}`) })
	knowRanges := func() {
		GinkgoHelper()
		NewClusterView(site.Node).SetRanges([]string{SubnetV4, "10.244.2.0/24", "fd00:244:2::/64"}, []string{lab.NodeV4 + "/32"})
	}

	It("is both ConfigMaps together", func() {
		Expect(site.WriteFile(site.theirs+"/config", Exempting)).To(Succeed())
		Expect(site.WriteFile(site.ours+"/config", "snat: [{to: "+exportSource+"}]")).To(Succeed())
		web := Must(site.RunContainer("web", site.stock))
		site.startAgent(site.Binary)
		ExpectSources(web, map[string]string{ExemptV4: web.V4(), ElsewhereV4: exportSource})
		Expect(site.trouble("ConfigMapIgnored")).To(BeEmpty())

		Expect(site.Sh("rm " + site.theirs + "/config")).To(Succeed())
		Eventually(web.SeenBy).WithArguments(ExemptV4).Should(Equal(exportSource))
	})

	It("is not widened by the default that the first release shipped", func() {
		Expect(site.WriteFile(site.theirs+"/config", Exempting)).To(Succeed())
		Expect(site.WriteFile(site.ours+"/policy.yaml", "# to it. All others see the node's.\nnonMasqueradeCIDRs:\n  - rfc1918\n")).To(Succeed())
		web := Must(site.RunContainer("web", site.stock))
		site.startAgent(site.Binary)
		ExpectSources(web, map[string]string{ExemptV4: web.V4(), privateV4: lab.NodeV4})
		Expect(site.trouble("ConfigMapIgnored")).To(ContainSubstring("only the default of 0.1.0"))
	})

	It("may be empty, and then no pod is adopted before the pods' ranges are known", Slow, func() {
		pod := payPod.Start(site.Node, site.stock)
		agent := site.launch(site.Binary)
		Eventually(agent.Output, "30s").Should(ContainSubstring("not every running container has the policy"))
		Expect(site.Glob(RangesWanted)).To(HaveLen(1))
		ExpectSources(pod, map[string]string{farPodV4: pod.V4(), farPodV6: pod.V6()})

		knowRanges()
		Eventually(pod.SeenBy).WithArguments(ElsewhereV4).Should(Equal(lab.NodeV4))
		ExpectSources(pod, map[string]string{farPodV4: pod.V4(), farPodV6: pod.V6(), privateV4: lab.NodeV4})
		Expect(site.trouble("MasqueradeUnset")).To(BeEmpty())
	})

	It("is not in force on a new node while it names a gateway that does not exist", func() {
		Expect(site.WriteFile(site.ours+"/config", "snat: [{gateway: partnre}]")).To(Succeed())
		site.launch(site.Binary)
		Eventually(site.trouble).WithArguments("BadPolicy").Should(ContainSubstring("partnre"))
		Consistently(site.told, "1500ms").WithArguments("inForce").Should(Equal("false"))
	})

	It("gives an Event for a workload that an earlier one shadows", func() {
		const wide, narrow = "- {match: {K8S_POD_NAMESPACE: 'shop*'}, snat: {to: 192.0.2.9}}\n", "- {match: {K8S_POD_NAMESPACE: shop-eu}, snat: {to: 192.0.2.10}}\n"
		Expect(site.WriteFile(site.ours+"/config", "workloads:\n"+wide+narrow)).To(Succeed())
		site.startAgent(site.Binary)
		Expect(site.trouble("IneffectivePolicy")).To(ContainSubstring("configmap-config:3: this workload has no effect"))

		Expect(site.WriteFile(site.ours+"/config", "workloads:\n"+narrow+wide)).To(Succeed())
		Eventually(site.trouble).WithArguments("IneffectivePolicy").Should(BeEmpty())
	})

	It("gives an Event for a conflist that is rewritten again and again, only if it has no copy", Slow, func() {
		// A copy would make the runtime prefer the second network.
		const second = "/etc/cni/net.d/20-other.conflist"
		other := lab.NewNetwork("other", lab.Bridge("cni1", "10.245.1.0/24")).JSON()
		Expect(site.WriteFile(second, other)).To(Succeed())
		site.startAgent(site.Binary, "--conflist", site.Conflist, "--conflist", second)
		for range 3 {
			Expect(site.trouble("ConflistRewritten")).To(BeEmpty())
			Expect(site.WriteFile(second, other)).To(Succeed())
			Expect(site.WriteFile(site.Conflist, site.stock.JSON())).To(Succeed())
			Eventually(site.ReadFile).WithArguments(second).Should(ContainSubstring("ip-masq"))
		}
		Eventually(site.trouble).WithArguments("ConflistRewritten").Should(ContainSubstring(second))
		Expect(site.ReadFile(site.Conflist)).To(Equal(site.stock.JSON()))
	})

	Describe("on a node that 0.2.0's agent installed", func() {
		const linkLocal = "169.254.7.7"
		var older *lab.Container
		sources := func(c *lab.Container) map[string]string {
			return map[string]string{privateV4: c.V4(), farPodV6: c.V6(), linkLocal: c.V4(), ElsewhereV4: lab.NodeV4, ExemptV6: lab.NodeV6}
		}
		// startAfterRewrite starts a container once the agent has dealt with a new conflist.
		startAfterRewrite := func(id string) *lab.Container {
			GinkgoHelper()
			Expect(site.WriteFile(site.Conflist, site.stock.JSON()+"\n")).To(Succeed())
			site.startAgent(site.Binary)
			Expect(site.ReadFile(site.FirstConflist())).To(And(ContainSubstring("ip-masq"), Not(ContainSubstring("auto"))))
			return Must(site.RunContainer(id, site.FirstNetwork()))
		}
		BeforeEach(func() {
			site = newAgentSite(`{"ipMasq": true}`)
			knowRanges()
			released := filepath.Join(Must(lab.ReleaseDir("0.2.0")), "ip-masq")
			agent := site.startAgent(released, "--default-policy=nonMasqueradeCIDRs: [rfc1918, kubernetes-pods, kubernetes-nodes]")
			older = payPod.Start(site.Node, site.FirstNetwork())
			ExpectSources(older, sources(older))
			stopAgent(agent)
		})

		It("keeps the old entry and the old default until it has a masquerade key", func() {
			stopAgent(site.startAgent(site.Binary))
			newer := startAfterRewrite("newer")
			ExpectSources(older, sources(older))
			ExpectSources(newer, sources(newer))
			Expect(site.trouble("MasqueradeUnset")).To(ContainSubstring("Write masquerade: true or masquerade: auto"))

			Expect(site.WriteFile(lab.PolicyDir+"/own.yaml", "masquerade: auto")).To(Succeed())
			Eventually(older.SeenBy).WithArguments(privateV4).Should(Equal(lab.NodeV4))
			Expect(older.SeenBy(farPodV6)).To(Equal(older.V6()))
			Eventually(site.trouble).WithArguments("MasqueradeUnset").Should(BeEmpty())
		})

		It("keeps them though /etc/cni is lost", func() {
			Expect(site.Sh("rm -r " + lab.PolicyDir + "/*")).To(Succeed())
			newer := startAfterRewrite("newer")
			ExpectSources(newer, sources(newer))
		})

		It("changes no source under what helm upgrade writes", func() {
			Expect(site.WriteFile(site.ours+"/00-upgrade.yaml", "masquerade: true")).To(Succeed())
			Expect(site.WriteFile(site.ours+"/policy.yaml", "nonMasqueradeCIDRs: [rfc1918, kubernetes-pods, kubernetes-nodes]")).To(Succeed())
			newer := startAfterRewrite("newer")
			ExpectSources(older, sources(older))
			ExpectSources(newer, sources(newer))
			Expect(site.trouble("MasqueradeUnset")).To(BeEmpty())
		})
	})
})
