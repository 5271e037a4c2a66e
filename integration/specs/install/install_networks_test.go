package install_test

import (
	"encoding/json"
	"os"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func expectExemptingV4(c *lab.Container) {
	GinkgoHelper()
	ExpectSources(c, map[string]string{ExemptV4: c.V4(), ElsewhereV4: lab.NodeV4})
}

var _ = Describe("install on a node with several networks", Label(lab.Nftables.Name), func() {
	var (
		stock, other lab.Network
		site         InstallSite
	)
	BeforeEach(func() {
		stock = NetworkBeforeInstall(`{"ipMasq": true}`)
		other = lab.NewNetwork("other", lab.Bridge("cni1", "10.245.1.0/24").With(`{"ipMasq": true}`))
		site = NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
	})

	It("joins each --conflist, or none if one is bad", func() {
		const second = ConfDir + "20-other.conflist"
		web, db := Must(site.RunContainer("web", stock)), Must(site.RunContainer("db", other))
		Expect(site.WriteFile(second, strings.Replace(other.JSON(), "1.1.0", "0.2.0", 1))).To(Succeed())
		state := site.State()
		Expect(site.Invoke("install", "--conflist", second)).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring(second))))
		Expect(site.State()).To(Equal(state))

		Expect(site.WriteFile(second, other.JSON())).To(Succeed())
		before := site.Conflists()
		site.MustInvoke("install", "--conflist", second)
		ExpectExempting(web)
		expectExemptingV4(db)

		site.MustInvoke("uninstall", "--conflist", second)
		Expect(site.Conflists()).To(Equal(before))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(site.Installed()).NotTo(BeAnExistingFile())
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
			Expect(site.WriteFile(ConfDir+name, text)).To(Succeed())
		}
		before := site.Conflists()
		running := []*lab.Container{Must(site.RunContainer("web", stock)), Must(site.RunContainer("db", other)), Must(site.RunContainer("job", solo))}

		result := site.InUsualFolders("install", "--all")
		Expect(result.Err()).To(Succeed())
		Expect(result.Stderr).To(And(MatchRegexp(`30-lan.*no effect`), MatchRegexp(`40-old.*cniVersion`),
			MatchRegexp(`50-torn.*not valid JSON`), MatchRegexp(`99-loopback.*an address`)))
		for _, c := range running {
			expectExemptingV4(c)
		}
		Expect(strings.Count(site.Conflists(), `"ip-masq"`)).To(Equal(3))
		Expect(site.InUsualFolders("install", "--all").Stdout).To(HaveSuffix("Nothing to change.\n"))

		Expect(site.InUsualFolders("uninstall", "--all").Err()).To(Succeed())
		Expect(site.Conflists()).To(Equal(before))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(site.Installed()).NotTo(BeAnExistingFile())
		for _, c := range running {
			Expect(c.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))
		}
	})

	It("--all fails for a network that has our entry and cannot work, but joins the rest", func() {
		Expect(site.WriteFile(ConfDir+"05-first.conflist", `{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ip-masq"}, {"type": "ptp"}]}`)).To(Succeed())
		web := Must(site.RunContainer("web", stock))
		Expect(site.InUsualFolders("install", "--all")).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring("05-first.conflist"))))
		ExpectExempting(web)
	})

	It("takes a drop-in for our entry, and uninstall sets it aside", func() {
		Expect(site.WriteFile(ConfDir+"pods/50-nat.conf", `{"type": "ip-masq", "nonMasqueradeCIDRs": ["10.128.0.0/16"]}`)).To(Succeed())
		web := Must(site.RunContainer("web", stock))
		site.MustInvoke("install")
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		Expect(web.SeenBy("10.128.0.9")).To(Equal(web.V4()))

		site.MustInvoke("uninstall")
		Expect(site.Run("ls", ConfDir+"pods")).To(Equal("50-nat.conf.uninstalled\n"))
		Expect(site.Leftovers()).To(BeEmpty())
		Expect(site.Installed()).NotTo(BeAnExistingFile())
	})

	const withEntry = `{"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "ptp"}, {"type": "ip-masq"}]}`
	DescribeTable("uninstall keeps the binary for", func(user, text string) {
		Expect(site.WriteFile(ConfDir+"20-other.conflist", other.JSON())).To(Succeed())
		Expect(site.WriteFile(ConfDir+user, text)).To(Succeed())
		site.MustInvoke("install")
		Expect(site.MustInvoke("uninstall")).To(MatchRegexp(`Keeping .*` + user))
		Expect(site.Installed()).To(BeARegularFile())
	},
		Entry("a drop-in", "other/nat.conf", `{"type": "ip-masq"}`),
		Entry("a nerdctl network", "default/nerdctl-web.conflist", withEntry),
		Entry("a delegate", "30-multus.conf", `{"cniVersion": "1.0.0", "name": "meta", "type": "multus", "delegates": [`+withEntry+`]}`),
		Entry("a file that is being edited", "30-torn.conflist", strings.TrimSuffix(withEntry, "]}")),
	)

	It("leaves the rules of a network whose namesake keeps our entry", func() {
		namesake := site.At("team/nerdctl-pods.conflist")
		Expect(site.WriteFile(namesake.Conflist, stock.JSON())).To(Succeed())
		site.MustInvoke("install", "--conflist", namesake.Conflist)
		web := Must(site.RunContainer("web", namesake.Network()))
		Expect(site.MustInvoke("uninstall")).To(ContainSubstring("has that name too"))
		ExpectExempting(web)
	})

	It("warns where packets bypass the node", func() {
		Expect(site.WriteFile(site.Conflist, `{"cniVersion": "1.0.0", "name": "lan", "plugins": [{"type": "macvlan"}]}`)).To(Succeed())
		Expect(site.MustInvoke("install")).To(MatchRegexp(`warning: .*macvlan.*no effect`))
	})

	It("adopts a container whose result names its own interface with no sandbox, as kindnet's does", func() {
		web := Must(site.RunContainer("web", stock))
		Expect(site.WriteFile("/var/lib/cni/results/pods-web-eth0", `{"containerId": "web", "ifName": "eth0", "networkName": "pods", "config": "e30=",
			"result": {"cniVersion": "0.4.0", "interfaces": [{"name": "eth0"}], "ips": [{"version": "4", "interface": 0, "address": "`+web.V4()+`/24"}]}}`)).To(Succeed())
		Expect(site.WriteFile(site.Conflist, `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "cni-kindnet", "ranges": ["10.244.1.0/24"]}]}`)).To(Succeed())
		Expect(site.MustInvoke("install")).To(ContainSubstring("Adopting 1 running container"))
		expectExemptingV4(web)
	})

	It("adopts a container that is known by its lease and does not answer ARP", func() {
		quiet := Must(site.RunContainer("quiet", other))
		arpIgnore := func(value string) {
			Expect(quiet.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/conf/all/arp_ignore", []byte(value), 0) })).To(Succeed())
		}
		Expect(site.WriteFile(site.Conflist, other.JSON())).To(Succeed())
		Expect(site.Sh("rm /var/lib/cni/results/*; ip neigh flush all")).To(Succeed())
		arpIgnore("8")
		site.MustInvoke("install")
		arpIgnore("0")
		expectExemptingV4(quiet)
	})

	It("does not take a lease that is left over for another network's container", func() {
		twin := stock
		twin.Name = "twin"
		Expect(Must(site.RunContainer("gone", twin)).Kill()).To(Succeed())
		web := Must(site.RunContainer("web", stock))
		Expect(site.WriteFile(ConfDir+"05-twin.conflist", twin.JSON())).To(Succeed())
		Expect(site.InUsualFolders("install", "--all").Err()).To(Succeed())
		Expect(site.Tool("list").Stdout).To(And(ContainSubstring("web"), Not(ContainSubstring("gone"))))
		ExpectExempting(web)
	})

	It("fails while a running container cannot be named, and adopts the others", func() {
		lost, web := Must(site.RunContainer("lost", stock)), Must(site.RunContainer("web", stock))
		Must(site.RunContainer("neighbour", other))
		RemoveLeases(site.Node, lost)
		Expect(site.Sh("rm /var/lib/cni/results/*-lost-* /var/lib/cni/results/other-*")).To(Succeed())
		Expect(site.Invoke("install")).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring("1 running container ("+lost.V4()+")"))))
		ExpectExempting(web)

		Expect(lost.Del(stock)).To(Succeed())
		site.MustInvoke("install")
	})

	Describe("under Multus", func() {
		const head, multusFile = `{"cniVersion": "1.0.0", "name": "meta", "type": "multus", `, "00-multus.conf"
		var web *lab.Container
		BeforeEach(func() {
			// The runtime knows the container under the meta-plugin's name.
			wrapped := stock
			wrapped.Name = "meta"
			web = Must(site.RunContainer("web", wrapped))
		})
		inline := func() lab.Network {
			var multus struct{ Delegates []lab.Network }
			Expect(json.Unmarshal([]byte(Must(site.ReadFile(ConfDir+multusFile))), &multus)).To(Succeed())
			return multus.Delegates[0]
		}
		joinAndLeave := func(multus string, args []string, check func()) {
			GinkgoHelper()
			Expect(site.WriteFile(ConfDir+multusFile, multus)).To(Succeed())
			before := site.Conflists()
			Expect(site.InUsualFolders(append([]string{"install"}, args...)...).Err()).To(Succeed())
			ExpectExempting(web)
			Expect(site.Records()).To(HaveLen(1))
			Expect(site.Tool("validate", ConfDir+multusFile).Err()).To(Succeed())
			check()
			Expect(site.InUsualFolders(append([]string{"install"}, args...)...).Stdout).To(HaveSuffix("Nothing to change.\n"))
			Expect(site.InUsualFolders(append([]string{"uninstall"}, args...)...).Err()).To(Succeed())
			Expect(site.Conflists()).To(Equal(before))
			Expect(site.Leftovers()).To(BeEmpty())
		}

		DescribeTable("joins the inline delegate and the file that it is copied from, given", func(args ...string) {
			joinAndLeave(head+`"delegates": [`+stock.JSON()+`]}`, args, func() {
				Expect(strings.Count(site.Conflists(), `"ip-masq"`)).To(Equal(2))
				Expect(inline()).To(Equal(site.Network()))
				db := Must(site.NewContainer("db")).Pin("10.244.1.77", "fd00:244:1::77")
				Expect(db.Add(inline())).To(Succeed())
				ExpectExempting(db)
				Expect(db.Del(inline())).To(Succeed())
			})
		},
			Entry("no flag"),
			Entry("--all", "--all"),
			Entry("the meta-plugin", "--conflist", ConfDir+multusFile),
			Entry("the delegate", "--conflist", ConfDir+"10-pods.conflist"),
		)

		It("makes a list of each delegate that is a lone plugin", func() {
			Expect(site.Sh("rm " + site.Conflist)).To(Succeed())
			joinAndLeave(head+`"delegates": [`+stock.Input("bridge").JSON()+",\n"+other.Input("bridge").JSON()+`]}`, []string{"--all"}, func() {
				Expect(strings.Count(site.Conflists(), `"ip-masq"`)).To(Equal(2))
				Expect(inline().Plugins).To(HaveExactElements(HaveKeyWithValue("type", "bridge"), HaveKeyWithValue("type", "ip-masq")))
			})
		})

		It("joins the file that clusterNetwork names by its path in the pod", func() {
			multus := head + `"clusterNetwork": "/host` + site.Conflist + `"}`
			joinAndLeave(multus, nil, func() {
				Expect(site.ReadFile(ConfDir + multusFile)).To(Equal(multus))
				Expect(site.ReadFile(site.Conflist)).To(ContainSubstring(`"ip-masq"`))
			})
		})

		It("joins neither again if the meta-plugin's own list has our entry", func() {
			Expect(site.WriteFile(ConfDir+"00-multus.conflist", `{"cniVersion": "1.0.0", "name": "meta", "plugins": [
				{"type": "multus", "delegates": [`+stock.JSON()+`]}, {"type": "ip-masq"}]}`)).To(Succeed())
			before := site.Conflists()
			Expect(site.InUsualFolders("install", "--all").Err()).To(Succeed())
			Expect(site.Conflists()).To(Equal(before))
			ExpectExempting(web)
		})

		It("the agent joins the delegate again when Multus writes its file anew", func() {
			multus := head + `"delegates": [` + stock.JSON() + `]}`
			Expect(site.WriteFile(ConfDir+multusFile, multus)).To(Succeed())
			Expect(site.WriteFile(site.Dir+"/configmap/config", "{}")).To(Succeed())
			Must(site.Start(lab.Command{Args: []string{
				site.Binary, "agent", "--policy-from", site.Dir + "/configmap", "--conflist", ConfDir + multusFile, "--bin-dir", site.BinDir,
			}}))
			Eventually(web.SeenBy).WithArguments(ExemptV4).Should(Equal(web.V4()))
			Expect(site.WriteFile(ConfDir+multusFile, multus)).To(Succeed())
			Eventually(inline).Should(Equal(site.Network()))
			Expect(site.Run("ls", ConfDir)).To(Equal(multusFile + "\n10-pods.conflist\n"))
		})
	})
})
