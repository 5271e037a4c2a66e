package integration_test

import (
	"encoding/json"
	"os"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

const confDir = "/etc/cni/net.d/"

// hideMachinesConflists covers the usual folders of which a node has none of its own.
func (s installSite) hideMachinesConflists() {
	GinkgoHelper()
	Expect(s.Sh(`for dir in /opt/cni /var/lib/rancher; do [ ! -d $dir ] || mount -t tmpfs empty $dir; done`)).To(Succeed())
}

// inUsualFolders runs a command that searches for conflists.
func (s installSite) inUsualFolders(args ...string) lab.Result {
	GinkgoHelper()
	s.hideMachinesConflists()
	return s.Tool(append(args, "--bin-dir", s.binDir)...)
}

// conflists returns the name and text of every file in the runtime's folder.
func (s installSite) conflists() string {
	GinkgoHelper()
	return must(s.Run("sh", "-c", `find `+confDir+` -type f | sort | xargs tail -v -n+1`))
}

func (s installSite) at(name string) installSite {
	s.conflist = confDir + name
	return s
}

func expectExemptingV4(c *lab.Container) {
	GinkgoHelper()
	expectSources(c, map[string]string{exemptV4: c.V4(), elsewhereV4: lab.NodeV4})
}

var _ = Describe("install on a node with several networks", Label(lab.Nftables.Name), func() {
	var (
		stock, other lab.Network
		site         installSite
	)
	BeforeEach(func() {
		stock = networkBeforeInstall(`{"ipMasq": true}`)
		other = lab.NewNetwork("other", lab.Bridge("cni1", "10.245.1.0/24").With(`{"ipMasq": true}`))
		site = newInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
	})

	It("joins each --conflist, or none if one is bad", func() {
		const second = confDir + "20-other.conflist"
		web, db := must(site.RunContainer("web", stock)), must(site.RunContainer("db", other))
		Expect(site.WriteFile(second, strings.Replace(other.JSON(), "1.1.0", "0.2.0", 1))).To(Succeed())
		state := site.state()
		Expect(site.run("install", "--conflist", second)).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring(second))))
		Expect(site.state()).To(Equal(state))

		Expect(site.WriteFile(second, other.JSON())).To(Succeed())
		before := site.conflists()
		site.mustRun("install", "--conflist", second)
		expectExempting(web)
		expectExemptingV4(db)

		site.mustRun("uninstall", "--conflist", second)
		Expect(site.conflists()).To(Equal(before))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(site.plugin()).NotTo(BeAnExistingFile())
	})

	It("--all joins every network that it can, and says why it skips the others", func() {
		solo := lab.NewNetwork("solo", lab.PTP("10.246.0.0/24").With(`{"ipMasq": true}`))
		for name, text := range map[string]string{
			"default/nerdctl-other.conflist": other.JSON(),
			"20-solo.conf":                   solo.Input("ptp").JSON(),
			"30-lan.conflist":                `{"cniVersion": "1.0.0", "name": "lan", "plugins": [{"type": "macvlan"}]}`,
			"40-old.conf":                    `{"cniVersion": "0.2.0", "name": "old", "type": "bridge"}`,
			"50-torn.conflist":               `{"cniVersion": "1.0`,
			"99-loopback.conf":               `{"cniVersion": "1.0.0", "name": "lo", "type": "loopback"}`,
		} {
			Expect(site.WriteFile(confDir+name, text)).To(Succeed())
		}
		before := site.conflists()
		running := []*lab.Container{must(site.RunContainer("web", stock)), must(site.RunContainer("db", other)), must(site.RunContainer("job", solo))}

		result := site.inUsualFolders("install", "--all")
		Expect(result.Err()).To(Succeed())
		Expect(result.Stderr).To(And(MatchRegexp(`30-lan.*no effect`), MatchRegexp(`40-old.*cniVersion`),
			MatchRegexp(`50-torn.*not valid JSON`), MatchRegexp(`99-loopback.*an address`)))
		for _, c := range running {
			expectExemptingV4(c)
		}
		Expect(strings.Count(site.conflists(), `"ip-masq"`)).To(Equal(3))
		Expect(site.inUsualFolders("install", "--all").Stdout).To(HaveSuffix("Nothing to change.\n"))

		Expect(site.inUsualFolders("uninstall", "--all").Err()).To(Succeed())
		Expect(site.conflists()).To(Equal(before))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(site.plugin()).NotTo(BeAnExistingFile())
		for _, c := range running {
			Expect(c.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
		}
	})

	It("--all fails for a network that has our entry and cannot work, but joins the rest", func() {
		Expect(site.WriteFile(confDir+"05-first.conflist", `{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ip-masq"}, {"type": "ptp"}]}`)).To(Succeed())
		web := must(site.RunContainer("web", stock))
		Expect(site.inUsualFolders("install", "--all")).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring("05-first.conflist"))))
		expectExempting(web)
	})

	It("takes a drop-in for our entry, and uninstall sets it aside", func() {
		Expect(site.WriteFile(confDir+"pods/50-nat.conf", `{"type": "ip-masq", "nonMasqueradeCIDRs": ["10.128.0.0/16"]}`)).To(Succeed())
		web := must(site.RunContainer("web", stock))
		site.mustRun("install")
		Expect(site.ReadFile(site.conflist)).To(Equal(stock.JSON()))
		Expect(web.SeenBy("10.128.0.9")).To(Equal(web.V4()))

		site.mustRun("uninstall")
		Expect(site.Run("ls", confDir+"pods")).To(Equal("50-nat.conf.uninstalled\n"))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(site.plugin()).NotTo(BeAnExistingFile())
	})

	const withEntry = `{"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "ptp"}, {"type": "ip-masq"}]}`
	DescribeTable("uninstall keeps the binary for", func(user, text string) {
		Expect(site.WriteFile(confDir+"20-other.conflist", other.JSON())).To(Succeed())
		Expect(site.WriteFile(confDir+user, text)).To(Succeed())
		site.mustRun("install")
		Expect(site.mustRun("uninstall")).To(MatchRegexp(`Keeping .*` + user))
		Expect(site.plugin()).To(BeARegularFile())
	},
		Entry("a drop-in", "other/nat.conf", `{"type": "ip-masq"}`),
		Entry("a nerdctl network", "default/nerdctl-web.conflist", withEntry),
		Entry("a delegate", "30-multus.conf", `{"cniVersion": "1.0.0", "name": "meta", "type": "multus", "delegates": [`+withEntry+`]}`),
		Entry("a file that is being edited", "30-torn.conflist", strings.TrimSuffix(withEntry, "]}")),
	)

	It("leaves the rules of a network whose namesake keeps our entry", func() {
		namesake := site.at("team/nerdctl-pods.conflist")
		Expect(site.WriteFile(namesake.conflist, stock.JSON())).To(Succeed())
		site.mustRun("install", "--conflist", namesake.conflist)
		web := must(site.RunContainer("web", namesake.network()))
		Expect(site.mustRun("uninstall")).To(ContainSubstring("has that name too"))
		expectExempting(web)
	})

	It("warns where packets bypass the node", func() {
		Expect(site.WriteFile(site.conflist, `{"cniVersion": "1.0.0", "name": "lan", "plugins": [{"type": "macvlan"}]}`)).To(Succeed())
		Expect(site.mustRun("install")).To(MatchRegexp(`warning: .*macvlan.*no effect`))
	})

	It("adopts a container whose result names its own interface with no sandbox, as kindnet's does", func() {
		web := must(site.RunContainer("web", stock))
		Expect(site.WriteFile("/var/lib/cni/results/pods-web-eth0", `{"containerId": "web", "ifName": "eth0", "networkName": "pods", "config": "e30=",
			"result": {"cniVersion": "0.4.0", "interfaces": [{"name": "eth0"}], "ips": [{"version": "4", "interface": 0, "address": "`+web.V4()+`/24"}]}}`)).To(Succeed())
		Expect(site.WriteFile(site.conflist, `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "cni-kindnet", "ranges": ["10.244.1.0/24"]}]}`)).To(Succeed())
		Expect(site.mustRun("install")).To(ContainSubstring("Adopting 1 running container"))
		expectExemptingV4(web)
	})

	It("adopts a container that is known by its lease and does not answer ARP", func() {
		quiet := must(site.RunContainer("quiet", other))
		arpIgnore := func(value string) {
			Expect(quiet.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/conf/all/arp_ignore", []byte(value), 0) })).To(Succeed())
		}
		Expect(site.WriteFile(site.conflist, other.JSON())).To(Succeed())
		Expect(site.Sh("rm /var/lib/cni/results/*; ip neigh flush all")).To(Succeed())
		arpIgnore("8")
		site.mustRun("install")
		arpIgnore("0")
		expectExemptingV4(quiet)
	})

	It("does not take a lease that is left over for another network's container", func() {
		twin := stock
		twin.Name = "twin"
		Expect(must(site.RunContainer("gone", twin)).Kill()).To(Succeed())
		web := must(site.RunContainer("web", stock))
		Expect(site.WriteFile(confDir+"05-twin.conflist", twin.JSON())).To(Succeed())
		Expect(site.inUsualFolders("install", "--all").Err()).To(Succeed())
		Expect(site.Tool("list").Stdout).To(And(ContainSubstring("web"), Not(ContainSubstring("gone"))))
		expectExempting(web)
	})

	It("fails while a running container cannot be named, and adopts the others", func() {
		lost, web := must(site.RunContainer("lost", stock)), must(site.RunContainer("web", stock))
		must(site.RunContainer("neighbour", other))
		removeLeases(site.Node, lost)
		Expect(site.Sh("rm /var/lib/cni/results/*-lost-* /var/lib/cni/results/other-*")).To(Succeed())
		Expect(site.run("install")).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring("1 running container ("+lost.V4()+")"))))
		expectExempting(web)

		Expect(lost.Del(stock)).To(Succeed())
		site.mustRun("install")
	})

	Describe("under Multus", func() {
		const head, multusFile = `{"cniVersion": "1.0.0", "name": "meta", "type": "multus", `, "00-multus.conf"
		var web *lab.Container
		BeforeEach(func() {
			// The runtime knows the container under the meta-plugin's name.
			wrapped := stock
			wrapped.Name = "meta"
			web = must(site.RunContainer("web", wrapped))
		})
		inline := func() lab.Network {
			var multus struct{ Delegates []lab.Network }
			Expect(json.Unmarshal([]byte(must(site.ReadFile(confDir+multusFile))), &multus)).To(Succeed())
			return multus.Delegates[0]
		}
		joinAndLeave := func(multus string, args []string, check func()) {
			GinkgoHelper()
			Expect(site.WriteFile(confDir+multusFile, multus)).To(Succeed())
			before := site.conflists()
			Expect(site.inUsualFolders(append([]string{"install"}, args...)...).Err()).To(Succeed())
			expectExempting(web)
			Expect(site.Records()).To(HaveLen(1))
			Expect(site.Tool("validate", confDir+multusFile).Err()).To(Succeed())
			check()
			Expect(site.inUsualFolders(append([]string{"install"}, args...)...).Stdout).To(HaveSuffix("Nothing to change.\n"))
			Expect(site.inUsualFolders(append([]string{"uninstall"}, args...)...).Err()).To(Succeed())
			Expect(site.conflists()).To(Equal(before))
			Expect(site.Leftovers()).To(BeEmpty())
		}

		DescribeTable("joins the inline delegate and the file that it is copied from, given", func(args ...string) {
			joinAndLeave(head+`"delegates": [`+stock.JSON()+`]}`, args, func() {
				Expect(strings.Count(site.conflists(), `"ip-masq"`)).To(Equal(2))
				Expect(inline()).To(Equal(site.network()))
				db := must(site.NewContainer("db")).Pin("10.244.1.77", "fd00:244:1::77")
				Expect(db.Add(inline())).To(Succeed())
				expectExempting(db)
				Expect(db.Del(inline())).To(Succeed())
			})
		},
			Entry("no flag"),
			Entry("--all", "--all"),
			Entry("the meta-plugin", "--conflist", confDir+multusFile),
			Entry("the delegate", "--conflist", confDir+"10-pods.conflist"),
		)

		It("makes a list of each delegate that is a lone plugin", func() {
			Expect(site.Sh("rm " + site.conflist)).To(Succeed())
			joinAndLeave(head+`"delegates": [`+stock.Input("bridge").JSON()+",\n"+other.Input("bridge").JSON()+`]}`, []string{"--all"}, func() {
				Expect(strings.Count(site.conflists(), `"ip-masq"`)).To(Equal(2))
				Expect(inline().Plugins).To(HaveExactElements(HaveKeyWithValue("type", "bridge"), HaveKeyWithValue("type", "ip-masq")))
			})
		})

		It("joins the file that clusterNetwork names by its path in the pod", func() {
			multus := head + `"clusterNetwork": "/host` + site.conflist + `"}`
			joinAndLeave(multus, nil, func() {
				Expect(site.ReadFile(confDir + multusFile)).To(Equal(multus))
				Expect(site.ReadFile(site.conflist)).To(ContainSubstring(`"ip-masq"`))
			})
		})

		It("joins neither again if the meta-plugin's own list has our entry", func() {
			Expect(site.WriteFile(confDir+"00-multus.conflist", `{"cniVersion": "1.0.0", "name": "meta", "plugins": [
				{"type": "multus", "delegates": [`+stock.JSON()+`]}, {"type": "ip-masq"}]}`)).To(Succeed())
			before := site.conflists()
			Expect(site.inUsualFolders("install", "--all").Err()).To(Succeed())
			Expect(site.conflists()).To(Equal(before))
			expectExempting(web)
		})

		It("the agent joins the delegate again when Multus writes its file anew", func() {
			multus := head + `"delegates": [` + stock.JSON() + `]}`
			Expect(site.WriteFile(confDir+multusFile, multus)).To(Succeed())
			Expect(site.WriteFile(site.Dir+"/configmap/config", "{}")).To(Succeed())
			must(site.Start(lab.Command{Args: []string{
				site.Binary, "agent", "--policy-from", site.Dir + "/configmap", "--conflist", confDir + multusFile, "--bin-dir", site.binDir,
			}}))
			Eventually(web.SeenBy).WithArguments(exemptV4).Should(Equal(web.V4()))
			Expect(site.WriteFile(confDir+multusFile, multus)).To(Succeed())
			Eventually(inline).Should(Equal(site.network()))
			Expect(site.Run("ls", confDir)).To(Equal(multusFile + "\n10-pods.conflist\n"))
		})
	})
})
