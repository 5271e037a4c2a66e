package install_test

import (
	"path/filepath"
	"slices"
	"syscall"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func pluginTypes(network lab.Network) (types []string) {
	for _, plugin := range network.Plugins {
		types = append(types, plugin["type"].(string))
	}
	return types
}

var _ = Describe("the agent's copy of a conflist", Label(lab.Nftables.Name), func() {
	const (
		folder   = "/etc/cni/net.d/"
		copyPath = folder + "10-pods-ip-masq.conflist"
	)
	var (
		stock, changed lab.Network
		site           InstallSite
	)
	BeforeEach(func() {
		stock, changed = NetworkBeforeInstall(`{"ipMasq": true}`), NetworkBeforeInstall(`{"ipMasq": true, "mtu": 1400}`)
		site = NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		Expect(site.WriteFile(site.Dir+"/configmap/config", Exempting)).To(Succeed())
		Expect(site.Sh("rm " + lab.PolicyDir + "/exempt.json")).To(Succeed())
	})
	read := func(path string) func() (string, error) {
		return func() (string, error) { return site.ReadFile(path) }
	}
	files := func() (string, error) { return site.Run("ls", "-A", folder) }
	// The agent is ready once it has synced, which follows its first install.
	startAgent := func() *lab.Process {
		GinkgoHelper()
		before := LastSync(site.Node)
		agent := Must(site.Start(lab.Command{Args: []string{site.Binary, "agent", "--policy-from", site.Dir + "/configmap", "--bin-dir", site.BinDir}}))
		Eventually(LastSync).WithArguments(site.Node).ShouldNot(Equal(before), agent.Output)
		return agent
	}
	stop := func(agent *lab.Process) {
		GinkgoHelper()
		Expect(agent.Signal(syscall.SIGTERM)).To(Succeed())
		Expect(agent.Wait().Err()).To(Succeed())
	}
	// rewrite is in place, as by cp.
	rewrite := func(text string) {
		GinkgoHelper()
		Expect(site.Exec(lab.Command{Args: []string{"tee", site.Conflist}, Stdin: text}).Err()).To(Succeed())
	}
	start := func(id string) *lab.Container {
		GinkgoHelper()
		return Must(site.RunContainer(id, site.FirstNetwork()))
	}
	// addToCopy sorts the keys and indents, as Istio does.
	addToCopy := func(pluginType string) {
		GinkgoHelper()
		list := lab.Config{}.With(Must(site.ReadFile(copyPath)))
		list["plugins"] = append(list["plugins"].([]any), lab.Config{"type": pluginType})
		Expect(site.WriteFile(copyPath, list.JSON())).To(Succeed())
	}
	uninstall := func() string {
		GinkgoHelper()
		result := site.Tool("uninstall", "--bin-dir", site.BinDir)
		Expect(result.Err()).To(Succeed())
		return result.Stdout
	}

	It("gives the policy to containers that start after a rewrite, with the agent away and at boot", func() {
		stop(startAgent())
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		rewrite(stock.JSON())
		ExpectExempting(start("rewritten"))

		Expect(site.Reboot()).To(Succeed())
		rewrite(changed.JSON())
		ExpectExempting(start("booted"))
		Expect(site.FirstNetwork().Plugins[0]).To(HaveKeyWithValue("mtu", 1400.0))
	})

	It("follows the original under the agent, and keeps what others have added", func() {
		startAgent()
		addToCopy("istio-cni")
		changed.Plugins[1] = lab.Config{"type": "firewall"}
		rewrite(changed.JSON())
		Eventually(read(copyPath)).Should(ContainSubstring("1400"))
		Expect(pluginTypes(site.FirstNetwork())).To(Equal([]string{"bridge", "firewall", "ip-masq", "istio-cni"}))
		Expect(site.ReadFile(site.Conflist)).To(Equal(changed.JSON()))

		Expect(site.Sh("rm " + copyPath)).To(Succeed())
		Eventually(read(copyPath)).Should(ContainSubstring("1400"))
		Expect(site.Sh("rm " + site.Conflist)).To(Succeed())
		Eventually(files).Should(BeEmpty())
	})

	It("is refreshed by a DEL, outlasts a half-written original, and goes with it", func() {
		stop(startAgent())
		network := site.FirstNetwork()
		web, db := start("web"), start("db")
		rewrite(`{"name": "po`)
		ExpectExempting(start("meanwhile"))
		Expect(site.FirstNetwork()).To(Equal(network))

		rewrite(changed.JSON())
		Expect(web.Del(network)).To(Succeed())
		Expect(site.ReadFile(copyPath)).To(ContainSubstring("1400"))
		ExpectExempting(start("later"))

		Expect(site.Sh("mv " + site.Conflist + " " + folder + "20-next.conflist")).To(Succeed())
		Expect(db.Del(network)).To(Succeed())
		Expect(files()).To(Equal("20-next.conflist\n"))
	})

	It("is one network with its original to install, validate and doctor, and goes before the binary", func() {
		stop(startAgent())
		web := start("web")
		Expect(site.MustInvoke("install")).NotTo(Or(ContainSubstring("Adding"), ContainSubstring("warning")))
		Expect(site.Tool("install", "--all", "--bin-dir", site.BinDir).Stdout).To(HaveSuffix("Nothing to change.\n"))
		Expect(site.Tool("validate", "--strict").Err()).To(Succeed())
		Expect(site.Tool("validate", "--strict", site.Conflist).Err()).To(Succeed())
		Expect(site.Tool("doctor").Stdout).To(And(ContainSubstring("lacks the entry"), Not(ContainSubstring("10-pods"))))
		Expect(web.Del(site.FirstNetwork())).To(Succeed())

		Expect(uninstall()).To(MatchRegexp(`(?s)Removing the copy .*Removing ` + site.Installed()))
		Expect(files()).To(Equal("10-pods.conflist\n"))
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		Expect(site.Glob(lab.DataDir + "/copied-conflists")).To(BeEmpty())
	})

	It("takes over an entry that the original has, and keeps it when the original loses it", func() {
		entry := lab.Config{"type": "ip-masq", "nonMasqueradeCIDRs": []any{"203.0.113.0/24"}}
		joined := lab.NewNetwork("pods", append(slices.Clone(stock.Plugins), entry)...)
		rewrite(joined.JSON())
		stop(startAgent())
		Expect(site.ReadFile(site.Conflist)).To(Equal(joined.JSON()))

		rewrite(changed.JSON())
		start("refreshing")
		Expect(site.FirstNetwork().Plugins).To(HaveExactElements(HaveKey("mtu"), Not(BeNil()), entry))
		web := start("web")
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(web.V4()))

		rewrite(joined.JSON())
		uninstall()
		Expect(files()).To(Equal("10-pods.conflist\n"))
		Expect(site.FirstNetwork().JSON()).To(Equal(stock.JSON()))
	})

	It("is a list for a lone plugin's file, which stays as it is", func() {
		Expect(site.Sh("rm " + site.Conflist)).To(Succeed())
		Expect(site.WriteFile(folder+"10-pods.conf", stock.Input("bridge").JSON())).To(Succeed())
		stop(startAgent())
		Expect(files()).To(Equal("10-pods-ip-masq.conflist\n10-pods.conf\n"))
		ExpectExempting(start("web"))
		uninstall()
		Expect(files()).To(Equal("10-pods.conf\n"))
	})

	It("leaves the original what others have added, at uninstall", func() {
		stop(startAgent())
		addToCopy("istio-cni")
		uninstall()
		Expect(files()).To(Equal("10-pods.conflist\n"))
		Expect(pluginTypes(site.FirstNetwork())).To(Equal([]string{"bridge", "portmap", "istio-cni"}))
	})

	It("goes on serving a Multus that came later and names it, also after uninstall", func() {
		stop(startAgent())
		Expect(site.WriteFile(folder+"00-multus.conf", `{"cniVersion": "1.0.0", "name": "multus", "type": "multus-shim", "clusterNetwork": "/host`+copyPath+`"}`)).To(Succeed())
		startAgent().Kill()
		Expect(site.ReadFile(copyPath)).To(ContainSubstring(`"type": "ip-masq"`))
		uninstall()
		rewrite(changed.JSON())
		Expect(site.ReadFile(copyPath)).To(Equal(changed.JSON()))
	})

	DescribeTable("is not made, and the files themselves get the entry", func(prepare func() (edited []string)) {
		edited := prepare()
		stop(startAgent())
		Expect(site.Glob(folder + "*ip-masq.conflist")).To(BeEmpty())
		for _, path := range edited {
			Expect(site.ReadFile(path)).To(ContainSubstring(`"type": "ip-masq"`), filepath.Base(path))
		}
		uninstall()
		Expect(site.Run("sh", "-c", "ls "+folder+"; cat "+folder+"*")).NotTo(ContainSubstring("ip-masq"))
	},
		Entry("under Multus", func() []string {
			multus := `{"cniVersion": "1.0.0", "name": "multus", "type": "multus", "delegates": [` + stock.JSON() + `]}`
			Expect(site.WriteFile(folder+"00-multus.conf", multus)).To(Succeed())
			return []string{folder + "00-multus.conf", site.Conflist}
		}),
		Entry("under Istio's own conflist", func() []string {
			meshed := lab.NewNetwork("pods", append(slices.Clone(stock.Plugins), lab.Config{"type": "istio-cni"})...)
			Expect(site.WriteFile(folder+"02-istio-cni.conflist", meshed.JSON())).To(Succeed())
			return []string{folder + "02-istio-cni.conflist", site.Conflist}
		}),
		Entry("beside a Cilium that has renamed another's file", func() []string {
			rewrite(lab.NewNetwork("cilium", lab.Config{"type": "cilium-cni"}).JSON())
			Expect(site.WriteFile(folder+"87-old.conflist.cilium_bak", stock.JSON())).To(Succeed())
			return []string{site.Conflist}
		}),
		Entry("again, once Cilium has renamed the first", func() []string {
			rewrite(lab.NewNetwork("cilium", lab.Config{"type": "cilium-cni"}).JSON())
			stop(startAgent())
			Expect(site.Sh("mv " + copyPath + " " + copyPath + ".cilium_bak")).To(Succeed())
			return []string{site.Conflist}
		}),
	)
})
