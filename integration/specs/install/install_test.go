package install_test

import (
	"os"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("install", func(backend lab.Backend) {
	It("adopts a running container, and uninstall gives it back to ipMasq", func() {
		stock := NetworkBeforeInstall(`{"ipMasq": true}`)
		site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
		older := Must(site.RunContainer("older", stock))
		open := Must(older.Dial(lab.Flow{To: ExemptV4}))
		DeferCleanup(open.Close)
		before := Must(open.Ask())
		Expect(before.Source.Addr().String()).To(Equal(lab.NodeV4))

		Expect(site.MustInvoke("install")).To(ContainSubstring("Adopting 1 running container"))
		ExpectExempting(older)
		Expect(open.Ask()).To(Equal(before))
		installed := site.Network()
		newer := Must(site.RunContainer("newer", installed))
		ExpectExempting(newer)

		state := site.State()
		Expect(site.MustInvoke("install")).To(HaveSuffix("Nothing to change.\n"))
		Expect(site.State()).To(Equal(state))

		Expect(site.MustInvoke("uninstall")).To(ContainSubstring("Keeping " + site.Installed()))
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(open.Ask()).To(Equal(before))
		Expect(newer.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))

		By("stopping a container as podman does, with the conflist that started it")
		Expect(newer.Del(installed)).To(Succeed())
		site.MustInvoke("uninstall")
		Expect(site.Installed()).NotTo(BeAnExistingFile())
		Expect(older.Del(stock)).To(Succeed())
	})

	It("run again, puts back recorded containers' rules and removes a killed run's temporary files", func() {
		stock := NetworkBeforeInstall(`{}`)
		site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
		web := Must(site.RunContainer("web", stock))
		site.MustInvoke("install")
		Expect(site.Flush(backend)).To(Succeed())
		ExpectUntranslated(web)
		for _, path := range []string{site.BinDir + "/.ip-masq8674665223082153551", "/etc/cni/net.d/.10-pods.conflist6129484611666145821", "/etc/cni/net.d/.10-pods.conflist.1"} {
			Expect(site.WriteFile(path, "half")).To(Succeed())
		}

		Expect(site.MustInvoke("install")).To(HavePrefix("Putting back the rules of 1 running container\n"))
		ExpectExempting(web)
		Expect(site.Run("ls", "-A", site.BinDir)).To(Equal("ip-masq\n"))
		Expect(site.Glob("/etc/cni/net.d/.*")).To(ConsistOf(HaveSuffix(".conflist.1")))
	})
})

var _ = Describe("install", Label(lab.Legacy.Name), func() {
	It("killed between a record and its rules, finishes when run again", func() {
		stock := NetworkBeforeInstall(`{}`)
		site := NewInstallSite(lab.Legacy, "10-pods.conflist", stock.JSON())
		web, db := Must(site.RunContainer("web", stock)), Must(site.RunContainer("db", stock))
		undo := NewInterposer(site.Node)(`if ls `+lab.DataDir+`/attachments/*.json >/dev/null 2>&1; then kill -9 $PPID; exit 1; fi`, FirewallCommands()...)
		Expect(site.Invoke("install").Code).To(Equal(-1))
		undo()
		Expect(site.Records()).To(HaveLen(1))

		site.MustInvoke("install")
		ExpectExempting(web)
		ExpectExempting(db)
		Expect(site.MustInvoke("install")).To(HaveSuffix("Nothing to change.\n"))
	})
})

var _ = Describe("install", Label(lab.Nftables.Name), func() {
	var (
		stock lab.Network
		site  InstallSite
	)
	BeforeEach(func() {
		stock = NetworkBeforeInstall(`{}`)
		site = NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
	})

	It("shows a diff in a dry run, and changes nothing", func() {
		Must(site.RunContainer("web", stock))
		state := site.State()
		Expect(site.MustInvoke("install", "--dry-run")).To(And(
			MatchRegexp(`(?m)^\+.*"type": "ip-masq"`), ContainSubstring("Adopting 1 running container")))
		Expect(site.State()).To(Equal(state))

		site.MustInvoke("install")
		state = site.State()
		Expect(site.MustInvoke("uninstall", "--dry-run", "--force")).To(MatchRegexp(`(?m)^-.*"type": "ip-masq"`))
		Expect(site.State()).To(Equal(state))
	})

	It("adopts the living, whether in libcni's cache or not, and none of the dead", func() {
		cached := Must(site.RunContainer("cached", stock))
		leased := Must(site.RunContainer("leased", stock))
		for _, id := range []string{"cached-dead", "leased-dead"} {
			Expect(Must(site.RunContainer(id, stock)).Kill()).To(Succeed())
		}
		Must(site.RunContainer("neighbour", lab.NewNetwork("pods-2", lab.PTP("10.245.0.0/24"))))
		Expect(site.Sh("rm /var/lib/cni/results/pods-leased*; echo '{\"ki' >/var/lib/cni/results/pods-torn-eth0")).To(Succeed())

		Expect(site.MustInvoke("install")).To(ContainSubstring("leased is known only by its lease"))
		Expect(site.Records()).To(HaveLen(2))
		for _, c := range []*lab.Container{cached, leased} {
			ExpectExempting(c)
			Expect(c.Del(site.Network())).To(Succeed())
		}
		Expect(site.Leftovers()).To(BeEmpty())
	})

	It("gives adopted containers their workload's policy and their allowed requests", func() {
		Expect(site.WriteFile(lab.PolicyDir+"/tenants.yaml", `
allowRequests: {nonMasqueradeCIDRs: [203.0.113.0/24]}
workloads: [{match: {K8S_POD_NAMESPACE: billing}, masqueradeCIDRs: [10.240.0.0/24]}]`)).To(Succeed())
		asking := func(id, ranges string) *lab.Container {
			c := Must(site.NewContainer(id)).Arg("K8S_POD_NAMESPACE", "billing")
			c.Capabilities = lab.Config{"io.kubernetes.cri.pod-annotations": lab.Config{"ip-masq/non-masquerade-cidrs": ranges}}
			Expect(c.Add(stock)).To(Succeed())
			return c
		}
		modest, greedy, garbled := asking("modest", "203.0.113.0/24"), asking("greedy", "0.0.0.0/0"), asking("garbled", "all")

		Expect(site.MustInvoke("install")).To(ContainSubstring("greedy gets the policy without its own request"))
		Expect(modest.SeenBy(ElsewhereV4)).To(Equal(modest.V4()))
		for _, c := range []*lab.Container{greedy, garbled} {
			Expect(c.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
			Expect(c.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))
		}
	})

	It("refuses while a policy file is bad, since no container could start", func() {
		Expect(site.WriteFile(lab.PolicyDir+"/bad.yaml", "nonMasqueradeCIDRs: [10.1.2/8]")).To(Succeed())
		result := site.Invoke("install")
		Expect(result.Code).To(Equal(1))
		Expect(result.Stderr).To(And(ContainSubstring("bad.yaml"), ContainSubstring("10.1.2/8")))
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		Expect(site.BinDir).NotTo(BeADirectory())
	})

	It("passes on the policy's warnings, and keeps it for a first container that comes after a bad edit", func() {
		Expect(site.WriteFile(lab.PolicyDir+"/odd.yaml", "favouriteColour: blue")).To(Succeed())
		Expect(site.MustInvoke("install")).To(MatchRegexp(`warning: .*odd.yaml.*favouriteColour`))
		Expect(site.WriteFile(lab.PolicyDir+"/exempt.json", "{")).To(Succeed())
		ExpectExempting(Must(site.RunContainer("first", site.Network())))
	})

	It("keeps the conflist's mode, owner and link, and upgrades an old plugin", func() {
		Expect(site.Sh(`cd /etc/cni; mv net.d/10-pods.conflist real; ln -s ../real net.d/10-pods.conflist
			chmod 640 real; chown 7:8 real`)).To(Succeed())
		Expect(site.WriteFile(site.Installed(), "#!/bin/sh\nexit 1\n")).To(Succeed())
		site.MustInvoke("install")
		Expect(site.Run("stat", "-c", "%a %u:%g", "/etc/cni/real")).To(Equal("640 7:8\n"))
		Expect(site.ReadFile("/etc/cni/real")).To(ContainSubstring("ip-masq"))
		ExpectExempting(Must(site.RunContainer("web", site.Network())))
	})

	It("keeps the records where --data-dir says, and uninstall finds them there", func() {
		web := Must(site.RunContainer("web", stock))
		site.MustInvoke("install", "--data-dir", site.Dir+"/records")
		ExpectExempting(web)
		Expect(site.Glob(site.Dir + "/records/attachments/*")).To(HaveLen(1))

		Expect(site.Invoke("uninstall", "--force", "--data-dir", "/elsewhere").Stderr).To(ContainSubstring("leave out --data-dir"))
		site.MustInvoke("uninstall", "--force")
		Expect(site.Glob(site.Dir + "/records/attachments/*")).To(BeEmpty())
		Expect(site.Leftovers()).To(BeEmpty())
	})

	Describe("then uninstall", func() {
		BeforeEach(func() { site.MustInvoke("install") })

		It("asks for --force when containers would lose their way out", func() {
			web := Must(site.RunContainer("web", site.Network()))
			By("turning ipMasq on, which does nothing for a container that runs already")
			edited := site.Network()
			edited.Plugins[0]["ipMasq"] = true
			Expect(site.WriteFile(site.Conflist, edited.JSON())).To(Succeed())

			state := site.State()
			result := site.Invoke("uninstall")
			Expect(result.Code).To(Equal(1))
			Expect(result.Stderr).To(And(ContainSubstring("1 running container (web)"), ContainSubstring("--force")))
			Expect(site.State()).To(Equal(state))

			site.MustInvoke("uninstall", "--force")
			Expect(web.SeenBy(ElsewhereV4)).To(Equal(web.V4()))
			Expect(site.ReadFile(site.Conflist)).To(Equal(edited.Without("ip-masq").JSON()))
			Expect(site.Leftovers()).To(BeEmpty())
		})

		It("does not ask on behalf of a container that is dead", func() {
			Expect(Must(site.RunContainer("web", site.Network())).Kill()).To(Succeed())
			Eventually(site.Run).WithArguments("ip", "link", "show", "master", "cni0").Should(BeEmpty())
			site.MustInvoke("uninstall")
			Expect(site.Leftovers()).To(BeEmpty())
			Expect(site.Installed()).NotTo(BeAnExistingFile())
		})

		It("leaves another network its rules and the plugin", func() {
			other := site
			other.Conflist = "/etc/cni/net.d/20-other.conflist"
			Expect(site.WriteFile(other.Conflist, lab.NewNetwork("other", lab.PTP("10.245.0.0/24")).JSON())).To(Succeed())
			other.MustInvoke("install")
			Expect(site.MustInvoke("uninstall")).To(ContainSubstring(other.Conflist + " uses it"))

			web := Must(site.RunContainer("web", other.Network()))
			site.MustInvoke("uninstall")
			ExpectExempting(web)
		})
	})
})

var _ = Describe("install into a lone plugin's .conf", Label(lab.Nftables.Name), func() {
	const list = "/etc/cni/net.d/10-pods.conflist"
	var (
		lone string
		site InstallSite
	)
	BeforeEach(func() {
		lone = NetworkBeforeInstall(`{"ipMasq": true}`).Input("bridge").JSON() + "\r\n"
		site = NewInstallSite(lab.Nftables, "10-pods.conf", lone)
	})
	loadable := func() []string {
		return append(Must(site.Glob("/etc/cni/net.d/*.conf")), Must(site.Glob("/etc/cni/net.d/*.conflist"))...)
	}

	It("makes a list of it, and uninstall brings the same file back", func() {
		site.MustInvoke("install")
		Expect(site.MustInvoke("install")).To(HaveSuffix("Nothing to change.\n"))
		Expect(loadable()).To(ConsistOf(list))
		ExpectExempting(Must(site.RunContainer("web", Must(lab.ParseNetwork([]byte(Must(site.ReadFile(list))))))))

		site.MustInvoke("uninstall")
		Expect(site.Run("ls", "-A", "/etc/cni/net.d")).To(Equal("10-pods.conf\n"))
		Expect(site.ReadFile(site.Conflist)).To(Equal(lone))
	})

	It("finishes an uninstall that was killed with both files there", func() {
		site.MustInvoke("install")
		Expect(site.Sh("cd /etc/cni/net.d; mv 10-pods.conf.before-ip-masq 10-pods.conf")).To(Succeed())
		site.MustInvoke("uninstall")
		Expect(loadable()).To(ConsistOf(site.Conflist))
	})

	It("follows an owner that writes the .conf again", func() {
		site.MustInvoke("install")
		Expect(site.WriteFile(site.Conflist, NetworkBeforeInstall(`{"mtu": 1234}`).Input("bridge").JSON())).To(Succeed())
		site.MustInvoke("install")
		Expect(loadable()).To(ConsistOf(list))
		Expect(site.ReadFile(list)).To(ContainSubstring("1234"))
	})

	It("keeps what someone has edited in the list since", func() {
		site.MustInvoke("install")
		Expect(site.Sh("sed -i s/cni0/cni7/ " + list)).To(Succeed())
		site.MustInvoke("uninstall")
		Expect(loadable()).To(ConsistOf(list))
		Expect(site.ReadFile(list)).To(And(ContainSubstring("cni7"), Not(ContainSubstring("ip-masq"))))
	})

	It("does not overwrite someone else's list of that name", func() {
		Expect(site.WriteFile(list, NetworkBeforeInstall(`{}`).JSON())).To(Succeed())
		state := site.State()
		Expect(site.Invoke("install").Stderr).To(ContainSubstring(list + ", which exists"))
		Expect(site.State()).To(Equal(state))
	})
})

var _ = Describe("uninstall from a network that shares Nomad's name", Label(lab.Nftables.Name), func() {
	It("leaves the wrapper's allocations their rules", func() {
		nomad := lab.NewNetwork("nomad", lab.Bridge("nomad", SubnetV4).With(`{"ipMasq": true}`))
		site := NewInstallSite(lab.Nftables, "nomad.conflist", nomad.JSON())
		wrapperDir := site.Dir + "/wrapper"
		Expect(site.Tool("install", "--nomad", "--bin-dir", wrapperDir).Err()).To(Succeed())
		site.CNIPath = append([]string{wrapperDir}, site.CNIPath...)
		allocation := Must(site.RunContainer("bridge-mode", nomad))

		site.MustInvoke("install")
		site.MustInvoke("uninstall")
		ExpectExempting(allocation)
	})
})

var _ = OnEachBackend("install --nomad", func(backend lab.Backend) {
	It("wraps bridge, and uninstall leaves each allocation its way out", func() {
		nomad := lab.NewNetwork("nomad", lab.Bridge("nomad", SubnetV4).With(`{"ipMasq": true}`), lab.Portmap())
		nomad.Version = "0.4.0"
		site := NewInstallSite(backend, "unused", "")
		wrapper := func(command string) string {
			GinkgoHelper()
			result := site.Tool(command, "--nomad", "--bin-dir", site.BinDir)
			Expect(result.Err()).To(Succeed())
			return result.Stdout
		}
		older := Must(site.RunContainer("older", nomad))
		early := Must(older.Dial(lab.Flow{To: ExemptV4}))
		DeferCleanup(early.Close)
		first := Must(early.Ask())

		Expect(wrapper("install")).To(ContainSubstring(`cni_path = "` + site.BinDir + ":"))
		Expect(wrapper("install")).To(HaveSuffix("Nothing to change.\n"))
		Expect(older.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))
		Expect(older.Check(nomad)).To(Succeed(), "Nomad checks each allocation as it restarts")
		newer := Must(site.RunContainer("newer", nomad))
		ExpectExempting(older)
		ExpectExempting(newer)
		Expect(early.Ask()).To(Equal(first))
		open := Must(newer.Dial(lab.Flow{To: ElsewhereV4}))
		DeferCleanup(open.Close)
		before := Must(open.Ask())

		wrapper("uninstall")
		Expect(site.Run("find", site.BinDir, "-mindepth", "1", "-printf", "%f %M")).To(HavePrefix("README -rw-"),
			"Nomad 1.9 finds no plugin after an empty folder")
		Expect(os.ReadDir(site.BinDir)).To(HaveLen(1))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(open.Ask()).To(Equal(before))
		for _, c := range []*lab.Container{older, newer} {
			Expect(c.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))
			Expect(c.Del(nomad)).To(Succeed())
		}
		Expect(site.Rules()).NotTo(ContainSubstring("10.244.1."))
	})
})
