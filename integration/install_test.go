package integration_test

import (
	"os"
	"path/filepath"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// installSite is a node whose runtime has the reference plugins, a policy file
// and one conflist, but no ip-masq yet.
type installSite struct {
	*lab.Node
	conflist, binDir string
}

func newInstallSite(backend lab.Backend, fileName, content string) installSite {
	GinkgoHelper()
	node := newNode(backend)
	s := installSite{node, "/etc/cni/net.d/" + fileName, filepath.Join(node.Dir, "new/bin")}
	node.CNIPath = []string{s.binDir, filepath.Join(must(lab.Checkout()), "bin/plugins")}
	Expect(node.WriteFile(s.conflist, content)).To(Succeed())
	Expect(node.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting)).To(Succeed())
	Expect(node.WriteFile(lab.PolicyDir+"/exempt.json", exempting)).To(Succeed())
	return s
}

func (s installSite) run(command string, flags ...string) lab.Result {
	return s.Tool(append([]string{command, "--conflist", s.conflist, "--bin-dir", s.binDir}, flags...)...)
}

func (s installSite) mustRun(command string, flags ...string) string {
	GinkgoHelper()
	result := s.run(command, flags...)
	Expect(result.Err()).To(Succeed())
	return result.Stdout + result.Stderr
}

// network returns the conflist as the runtime would load it now.
func (s installSite) network() lab.Network {
	GinkgoHelper()
	return must(lab.ParseNetwork([]byte(must(s.ReadFile(s.conflist)))))
}

func (s installSite) plugin() string { return filepath.Join(s.binDir, "ip-masq") }

// state returns everything that install may change, but for the note in the lock.
func (s installSite) state() string {
	GinkgoHelper()
	const script = `find /etc/cni /var/lib/cni "$0/new" -type f ! -name lock -printf '%p %i %m %T@\n' 2>&1 | sort`
	return must(s.Run("sh", "-c", script, s.Dir)) + must(s.Rules())
}

func networkBeforeInstall(bridgeSettings string) lab.Network {
	return lab.NewNetwork("pods", lab.Bridge("cni0", subnetV4, subnetV6).With(bridgeSettings), lab.Portmap())
}

var _ = onEachBackend("install", func(backend lab.Backend) {
	It("adopts a running container, and uninstall gives it back to ipMasq", func() {
		stock := networkBeforeInstall(`{"ipMasq": true}`)
		site := newInstallSite(backend, "10-pods.conflist", stock.JSON())
		older := must(site.RunContainer("older", stock))
		open := must(older.Dial(lab.Flow{To: exemptV4}))
		DeferCleanup(open.Close)
		before := must(open.Ask())
		Expect(before.Source.Addr().String()).To(Equal(lab.NodeV4))

		Expect(site.mustRun("install")).To(ContainSubstring("Adopting 1 running container"))
		expectExempting(older)
		Expect(open.Ask()).To(Equal(before))
		installed := site.network()
		newer := must(site.RunContainer("newer", installed))
		expectExempting(newer)

		state := site.state()
		Expect(site.mustRun("install")).To(HaveSuffix("Nothing to change.\n"))
		Expect(site.state()).To(Equal(state))

		Expect(site.mustRun("uninstall")).To(ContainSubstring("Keeping " + site.plugin()))
		Expect(site.ReadFile(site.conflist)).To(Equal(stock.JSON()))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(open.Ask()).To(Equal(before))
		Expect(newer.SeenBy(exemptV4)).To(Equal(lab.NodeV4))

		By("stopping a container as podman does, with the conflist that started it")
		Expect(newer.Del(installed)).To(Succeed())
		site.mustRun("uninstall")
		Expect(site.plugin()).NotTo(BeAnExistingFile())
		Expect(older.Del(stock)).To(Succeed())
	})

	It("run again, puts back recorded containers' rules and removes a killed run's temporary files", func() {
		stock := networkBeforeInstall(`{}`)
		site := newInstallSite(backend, "10-pods.conflist", stock.JSON())
		web := must(site.RunContainer("web", stock))
		site.mustRun("install")
		Expect(site.Flush(backend)).To(Succeed())
		expectUntranslated(web)
		for _, path := range []string{site.binDir + "/.ip-masq8674665223082153551", "/etc/cni/net.d/.10-pods.conflist6129484611666145821", "/etc/cni/net.d/.10-pods.conflist.1"} {
			Expect(site.WriteFile(path, "half")).To(Succeed())
		}

		Expect(site.mustRun("install")).To(HavePrefix("Putting back the rules of 1 running container\n"))
		expectExempting(web)
		Expect(site.Run("ls", "-A", site.binDir)).To(Equal("ip-masq\n"))
		Expect(site.Glob("/etc/cni/net.d/.*")).To(ConsistOf(HaveSuffix(".conflist.1")))
	})
})

var _ = Describe("install", Label(lab.Legacy.Name), func() {
	It("killed between a record and its rules, finishes when run again", func() {
		stock := networkBeforeInstall(`{}`)
		site := newInstallSite(lab.Legacy, "10-pods.conflist", stock.JSON())
		web, db := must(site.RunContainer("web", stock)), must(site.RunContainer("db", stock))
		undo := newInterposer(site.Node)(`if ls `+lab.DataDir+`/attachments/*.json >/dev/null 2>&1; then kill -9 $PPID; exit 1; fi`, firewallCommands()...)
		Expect(site.run("install").Code).To(Equal(-1))
		undo()
		Expect(site.Records()).To(HaveLen(1))

		site.mustRun("install")
		expectExempting(web)
		expectExempting(db)
		Expect(site.mustRun("install")).To(HaveSuffix("Nothing to change.\n"))
	})
})

var _ = Describe("install", Label(lab.Nftables.Name), func() {
	var (
		stock lab.Network
		site  installSite
	)
	BeforeEach(func() {
		stock = networkBeforeInstall(`{}`)
		site = newInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
	})

	It("shows a diff in a dry run, and changes nothing", func() {
		must(site.RunContainer("web", stock))
		state := site.state()
		Expect(site.mustRun("install", "--dry-run")).To(And(
			MatchRegexp(`(?m)^\+.*"type": "ip-masq"`), ContainSubstring("Adopting 1 running container")))
		Expect(site.state()).To(Equal(state))

		site.mustRun("install")
		state = site.state()
		Expect(site.mustRun("uninstall", "--dry-run", "--force")).To(MatchRegexp(`(?m)^-.*"type": "ip-masq"`))
		Expect(site.state()).To(Equal(state))
	})

	It("adopts the living, whether in libcni's cache or not, and none of the dead", func() {
		cached := must(site.RunContainer("cached", stock))
		leased := must(site.RunContainer("leased", stock))
		for _, id := range []string{"cached-dead", "leased-dead"} {
			Expect(must(site.RunContainer(id, stock)).Kill()).To(Succeed())
		}
		must(site.RunContainer("neighbour", lab.NewNetwork("pods-2", lab.PTP("10.245.0.0/24"))))
		Expect(site.Sh("rm /var/lib/cni/results/pods-leased*; echo '{\"ki' >/var/lib/cni/results/pods-torn-eth0")).To(Succeed())

		Expect(site.mustRun("install")).To(ContainSubstring("leased is known only by its lease"))
		Expect(site.Records()).To(HaveLen(2))
		for _, c := range []*lab.Container{cached, leased} {
			expectExempting(c)
			Expect(c.Del(site.network())).To(Succeed())
		}
		Expect(site.Leftovers()).To(BeEmpty())
	})

	It("gives adopted containers their workload's policy and their allowed requests", func() {
		Expect(site.WriteFile(lab.PolicyDir+"/tenants.yaml", `
allowRequests: {nonMasqueradeCIDRs: [203.0.113.0/24]}
workloads: [{match: {K8S_POD_NAMESPACE: billing}, masqueradeCIDRs: [10.240.0.0/24]}]`)).To(Succeed())
		asking := func(id, ranges string) *lab.Container {
			c := must(site.NewContainer(id)).Arg("K8S_POD_NAMESPACE", "billing")
			c.Capabilities = lab.Config{"io.kubernetes.cri.pod-annotations": lab.Config{"ip-masq/non-masquerade-cidrs": ranges}}
			Expect(c.Add(stock)).To(Succeed())
			return c
		}
		modest, greedy, garbled := asking("modest", "203.0.113.0/24"), asking("greedy", "0.0.0.0/0"), asking("garbled", "all")

		Expect(site.mustRun("install")).To(ContainSubstring("greedy gets the policy without its own request"))
		Expect(modest.SeenBy(elsewhereV4)).To(Equal(modest.V4()))
		for _, c := range []*lab.Container{greedy, garbled} {
			Expect(c.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
			Expect(c.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
		}
	})

	It("refuses while a policy file is bad, since no container could start", func() {
		Expect(site.WriteFile(lab.PolicyDir+"/bad.yaml", "nonMasqueradeCIDRs: [10.1.2/8]")).To(Succeed())
		result := site.run("install")
		Expect(result.Code).To(Equal(1))
		Expect(result.Stderr).To(And(ContainSubstring("bad.yaml"), ContainSubstring("10.1.2/8")))
		Expect(site.ReadFile(site.conflist)).To(Equal(stock.JSON()))
		Expect(site.binDir).NotTo(BeADirectory())
	})

	It("passes on the policy's warnings, and keeps it for a first container that comes after a bad edit", func() {
		Expect(site.WriteFile(lab.PolicyDir+"/odd.yaml", "favouriteColour: blue")).To(Succeed())
		Expect(site.mustRun("install")).To(MatchRegexp(`warning: .*odd.yaml.*favouriteColour`))
		Expect(site.WriteFile(lab.PolicyDir+"/exempt.json", "{")).To(Succeed())
		expectExempting(must(site.RunContainer("first", site.network())))
	})

	It("keeps the conflist's mode, owner and link, and upgrades an old plugin", func() {
		Expect(site.Sh(`cd /etc/cni; mv net.d/10-pods.conflist real; ln -s ../real net.d/10-pods.conflist
			chmod 640 real; chown 7:8 real`)).To(Succeed())
		Expect(site.WriteFile(site.plugin(), "#!/bin/sh\nexit 1\n")).To(Succeed())
		site.mustRun("install")
		Expect(site.Run("stat", "-c", "%a %u:%g", "/etc/cni/real")).To(Equal("640 7:8\n"))
		Expect(site.ReadFile("/etc/cni/real")).To(ContainSubstring("ip-masq"))
		expectExempting(must(site.RunContainer("web", site.network())))
	})

	It("keeps the records where --data-dir says, and uninstall finds them there", func() {
		web := must(site.RunContainer("web", stock))
		site.mustRun("install", "--data-dir", site.Dir+"/records")
		expectExempting(web)
		Expect(site.Glob(site.Dir + "/records/attachments/*")).To(HaveLen(1))

		Expect(site.run("uninstall", "--force", "--data-dir", "/elsewhere").Stderr).To(ContainSubstring("leave out --data-dir"))
		site.mustRun("uninstall", "--force")
		Expect(site.Glob(site.Dir + "/records/attachments/*")).To(BeEmpty())
		Expect(site.Leftovers()).To(BeEmpty())
	})

	Describe("then uninstall", func() {
		BeforeEach(func() { site.mustRun("install") })

		It("asks for --force when containers would lose their way out", func() {
			web := must(site.RunContainer("web", site.network()))
			By("turning ipMasq on, which does nothing for a container that runs already")
			edited := site.network()
			edited.Plugins[0]["ipMasq"] = true
			Expect(site.WriteFile(site.conflist, edited.JSON())).To(Succeed())

			state := site.state()
			result := site.run("uninstall")
			Expect(result.Code).To(Equal(1))
			Expect(result.Stderr).To(And(ContainSubstring("1 running container (web)"), ContainSubstring("--force")))
			Expect(site.state()).To(Equal(state))

			site.mustRun("uninstall", "--force")
			Expect(web.SeenBy(elsewhereV4)).To(Equal(web.V4()))
			Expect(site.ReadFile(site.conflist)).To(Equal(edited.Without("ip-masq").JSON()))
			Expect(site.Leftovers()).To(BeEmpty())
		})

		It("does not ask on behalf of a container that is dead", func() {
			Expect(must(site.RunContainer("web", site.network())).Kill()).To(Succeed())
			Eventually(site.Run).WithArguments("ip", "link", "show", "master", "cni0").Should(BeEmpty())
			site.mustRun("uninstall")
			Expect(site.Leftovers()).To(BeEmpty())
			Expect(site.plugin()).NotTo(BeAnExistingFile())
		})

		It("leaves another network its rules and the plugin", func() {
			other := site
			other.conflist = "/etc/cni/net.d/20-other.conflist"
			Expect(site.WriteFile(other.conflist, lab.NewNetwork("other", lab.PTP("10.245.0.0/24")).JSON())).To(Succeed())
			other.mustRun("install")
			Expect(site.mustRun("uninstall")).To(ContainSubstring(other.conflist + " uses it"))

			web := must(site.RunContainer("web", other.network()))
			site.mustRun("uninstall")
			expectExempting(web)
		})
	})
})

var _ = Describe("install into a lone plugin's .conf", Label(lab.Nftables.Name), func() {
	const list = "/etc/cni/net.d/10-pods.conflist"
	var (
		lone string
		site installSite
	)
	BeforeEach(func() {
		lone = networkBeforeInstall(`{"ipMasq": true}`).Input("bridge").JSON() + "\r\n"
		site = newInstallSite(lab.Nftables, "10-pods.conf", lone)
	})
	loadable := func() []string {
		return append(must(site.Glob("/etc/cni/net.d/*.conf")), must(site.Glob("/etc/cni/net.d/*.conflist"))...)
	}

	It("makes a list of it, and uninstall brings the same file back", func() {
		site.mustRun("install")
		Expect(site.mustRun("install")).To(HaveSuffix("Nothing to change.\n"))
		Expect(loadable()).To(ConsistOf(list))
		expectExempting(must(site.RunContainer("web", must(lab.ParseNetwork([]byte(must(site.ReadFile(list))))))))

		site.mustRun("uninstall")
		Expect(site.Run("ls", "-A", "/etc/cni/net.d")).To(Equal("10-pods.conf\n"))
		Expect(site.ReadFile(site.conflist)).To(Equal(lone))
	})

	It("finishes an uninstall that was killed with both files there", func() {
		site.mustRun("install")
		Expect(site.Sh("cd /etc/cni/net.d; mv 10-pods.conf.before-ip-masq 10-pods.conf")).To(Succeed())
		site.mustRun("uninstall")
		Expect(loadable()).To(ConsistOf(site.conflist))
	})

	It("follows an owner that writes the .conf again", func() {
		site.mustRun("install")
		Expect(site.WriteFile(site.conflist, networkBeforeInstall(`{"mtu": 1234}`).Input("bridge").JSON())).To(Succeed())
		site.mustRun("install")
		Expect(loadable()).To(ConsistOf(list))
		Expect(site.ReadFile(list)).To(ContainSubstring("1234"))
	})

	It("keeps what someone has edited in the list since", func() {
		site.mustRun("install")
		Expect(site.Sh("sed -i s/cni0/cni7/ " + list)).To(Succeed())
		site.mustRun("uninstall")
		Expect(loadable()).To(ConsistOf(list))
		Expect(site.ReadFile(list)).To(And(ContainSubstring("cni7"), Not(ContainSubstring("ip-masq"))))
	})

	It("does not overwrite someone else's list of that name", func() {
		Expect(site.WriteFile(list, networkBeforeInstall(`{}`).JSON())).To(Succeed())
		state := site.state()
		Expect(site.run("install").Stderr).To(ContainSubstring(list + ", which exists"))
		Expect(site.state()).To(Equal(state))
	})
})

var _ = Describe("uninstall from a network that shares Nomad's name", Label(lab.Nftables.Name), func() {
	It("leaves the wrapper's allocations their rules", func() {
		nomad := lab.NewNetwork("nomad", lab.Bridge("nomad", subnetV4).With(`{"ipMasq": true}`))
		site := newInstallSite(lab.Nftables, "nomad.conflist", nomad.JSON())
		wrapperDir := site.Dir + "/wrapper"
		Expect(site.Tool("install", "--nomad", "--bin-dir", wrapperDir).Err()).To(Succeed())
		site.CNIPath = append([]string{wrapperDir}, site.CNIPath...)
		allocation := must(site.RunContainer("bridge-mode", nomad))

		site.mustRun("install")
		site.mustRun("uninstall")
		expectExempting(allocation)
	})
})

var _ = onEachBackend("install --nomad", func(backend lab.Backend) {
	It("wraps bridge, and uninstall leaves each allocation its way out", func() {
		nomad := lab.NewNetwork("nomad", lab.Bridge("nomad", subnetV4).With(`{"ipMasq": true}`), lab.Portmap())
		nomad.Version = "0.4.0"
		site := newInstallSite(backend, "unused", "")
		wrapper := func(command string) string {
			GinkgoHelper()
			result := site.Tool(command, "--nomad", "--bin-dir", site.binDir)
			Expect(result.Err()).To(Succeed())
			return result.Stdout
		}
		older := must(site.RunContainer("older", nomad))
		early := must(older.Dial(lab.Flow{To: exemptV4}))
		DeferCleanup(early.Close)
		first := must(early.Ask())

		Expect(wrapper("install")).To(ContainSubstring(`cni_path = "` + site.binDir + ":"))
		Expect(wrapper("install")).To(HaveSuffix("Nothing to change.\n"))
		Expect(older.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
		Expect(older.Check(nomad)).To(Succeed(), "Nomad checks each allocation as it restarts")
		newer := must(site.RunContainer("newer", nomad))
		expectExempting(older)
		expectExempting(newer)
		Expect(early.Ask()).To(Equal(first))
		open := must(newer.Dial(lab.Flow{To: elsewhereV4}))
		DeferCleanup(open.Close)
		before := must(open.Ask())

		wrapper("uninstall")
		Expect(site.Run("find", site.binDir, "-mindepth", "1", "-printf", "%f %M")).To(HavePrefix("README -rw-"),
			"Nomad 1.9 finds no plugin after an empty folder")
		Expect(os.ReadDir(site.binDir)).To(HaveLen(1))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(open.Ask()).To(Equal(before))
		for _, c := range []*lab.Container{older, newer} {
			Expect(c.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
			Expect(c.Del(nomad)).To(Succeed())
		}
		Expect(site.Rules()).NotTo(ContainSubstring("10.244.1."))
	})
})
