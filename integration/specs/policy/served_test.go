package policy_test

import (
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func drawAround(t *rapid.T) netip.Addr {
	addr := netip.MustParseAddr(rapid.SampledFrom([]string{
		"10.244.7.0", "10.9.0.0", "172.31.0.0", "192.168.50.0", "169.254.20.0", "100.64.0.0", "203.0.113.0", "fd00:244:7::", "fd00:9::", "2001:db8:113::",
	}).Draw(t, "area"))
	for range rapid.IntRange(1, 15).Draw(t, "offset") {
		addr = addr.Next()
	}
	return addr
}

func drawMasquerader(t *rapid.T, table string) Masquerader {
	m := Masquerader{Table: table, From: rapid.SampledFrom([][2]string{{SubnetV4, SubnetV6}, SparingPods("").From, {"0.0.0.0/0", "::/0"}}).Draw(t, "from")}
	m.Priority = rapid.SampledFrom([]int{90, 100, 110}).Draw(t, "priority")
	for range rapid.IntRange(0, 6).Draw(t, "spared ranges") {
		addr := drawAround(t)
		m.Spared = append(m.Spared, netip.PrefixFrom(addr, rapid.SampledFrom([]int{12, 16, addr.BitLen() - 3, addr.BitLen() - 1}).Draw(t, "bits")).Masked())
	}
	return m
}

var _ = OnEachBackend("Beside another masquerader", func(backend lab.Backend) {
	DescribeTable("install with an empty policy changes no source", NeedsRealIptables, Slow, func(table string) {
		for i, main := range slices.Repeat([]lab.Config{lab.Bridge("cni0", SubnetV4, SubnetV6), lab.PTP(SubnetV4, SubnetV6)}, 2) {
			seed := 100*slices.Index(lab.Backends, backend) + 10*len(table) + i
			other := rapid.Custom(func(t *rapid.T) Masquerader { return drawMasquerader(t, table) }).Example(seed)
			destinations := rapid.SliceOfN(rapid.Custom(drawAround), 20, 20).Example(seed)
			stock := lab.NewNetwork("pods", main)
			site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
			Expect(site.Sh("rm " + lab.PolicyDir + "/exempt.json")).To(Succeed())
			Expect(other.Start(site.Node)).To(Succeed())
			older, neighbour := Must(site.RunContainer("older", stock)), Must(site.RunContainer("neighbour", stock))
			Expect(neighbour.Listen(lab.Port + 1)).To(Succeed())
			to := []string{neighbour.V4() + ":9001", "[" + neighbour.V6() + "]:9001"}
			for _, addr := range destinations {
				to = append(to, addr.String())
			}
			seen := func(c *lab.Container) (sources []string) {
				for _, destination := range to {
					source := Must(c.SeenBy(destination))
					sources = append(sources, destination+" sees "+strings.NewReplacer(c.V4(), "its own", c.V6(), "its own").Replace(source))
				}
				return sources
			}
			before := seen(older)
			Expect(site.MustInvoke("install")).To(ContainSubstring("is served"))
			Expect(seen(older)).To(Equal(before), "%+v", other)
			Expect(seen(Must(site.RunContainer("newer", site.Network())))).To(Equal(before), "%+v", other)
		}
	},
		Entry("in iptables-legacy", "legacy"), Entry("in iptables-nft", "nft"), Entry("in a native table", "native"),
	)

	var node *lab.Node
	other := SparingPods("native")
	asBefore := func(c *lab.Container) {
		GinkgoHelper()
		ExpectSources(c, map[string]string{OtherPodV4: c.V4(), OtherPodV6: c.V6(), LinkLocalV4: lab.NodeV4, ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
	}
	asAlone := func(c *lab.Container) {
		GinkgoHelper()
		ExpectSources(c, map[string]string{OtherPodV4: lab.NodeV4, OtherPodV6: lab.NodeV6, LinkLocalV4: c.V4(), ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
	}
	// In these specs the other program's rules are in no table that is ours too.
	Context("under auto", NeedsRealIptables, func() {
		BeforeEach(func() {
			node = NewNode(backend)
			Expect(other.Start(node)).To(Succeed())
		})

		It("the first container is left to it, and the commands say why", func() {
			network := Pods(backend, `{"masquerade": "auto", "toPorts": "2000-2999", "randomFully": true, "masqueradeInterfaces": ["ens*"]}`)
			web := Must(node.RunContainer("web", network))
			asBefore(web)
			Expect(KeepsSourcePorts(web, ElsewhereV4, 40000)).To(BeTrue())
			Expect(web.Check(network)).To(Succeed())
			const why = "network pods is served (another program masqueraded a test packet)"
			Expect(node.Tool("policy").Stdout).To(ContainSubstring(why))
			Expect(node.Tool("explain", "web", ElsewhereV4).Stdout).To(And(ContainSubstring(why), ContainSubstring("yield")))
			Expect(Diagnose(node)).To(ContainElement(BeFinding("ok", "served", why)))
			Expect(Complaints(node)).NotTo(ContainElement(HaveField("Check", "masqueraders")))
		})

		It("the lists and snat apply, and snat leaves the built-in layer alone", func() {
			web := Must(node.RunContainer("web", Pods(backend, `{"masquerade": "auto", "nonMasqueradeCIDRs": ["10.240.0.0/16"], "masqueradeCIDRs": ["10.244.7.7"],
				"snat": [{"to": "2001:db8:1::9", "destinations": ["2001:db8:113::/48"]}, {"to": "192.0.2.9", "protocol": "udp"}]}`)))
			ExpectSources(web, map[string]string{ExemptV4: PodV4, ElsewhereV6: lab.SpareV6, OtherPodV6: PodV6, LinkLocalV4: lab.NodeV4})
			Expect(web.SeenBy(OtherPodV4)).To(Equal(lab.NodeV4))
			Expect(web.SeenAs(lab.Flow{Protocol: lab.UDP, To: ElsewhereV4})).To(Equal(lab.SpareV4))
			ExpectComplaint(node, "warning", "served", "the pods' range is unknown")
		})

		It("sync takes over when it has gone, and stands back when it returns", func() {
			network := Pods(backend, Auto)
			web := Must(node.RunContainer("web", network))
			Expect(other.Stop(node)).To(Succeed())
			Expect(node.Tool("sync", "--dry-run").Err()).To(Succeed())
			Expect(web.SeenBy(ElsewhereV4)).To(Equal(PodV4))
			Expect(node.Tool("sync").Err()).To(Succeed())
			asAlone(web)
			Expect(web.Check(network)).To(Succeed())

			Expect(other.Start(node)).To(Succeed())
			Expect(node.Tool("sync").Err()).To(Succeed())
			asBefore(web)
			Expect(web.Check(network)).To(Succeed())
		})

		It("the ADD that repairs a flush takes over for the running containers too", func() {
			network := Pods(backend, Auto)
			web := Must(node.RunContainer("web", network))
			Expect(other.Stop(node)).To(Succeed())
			Expect(node.Flush(backend)).To(Succeed())
			asAlone(Must(node.RunContainer("next", network)))
			asAlone(web)
		})

		It("the watcher sits out its reload, and takes over once it stays away", Slow, func() {
			web := Must(node.RunContainer("web", Pods(backend, `{"masquerade": "auto", "resyncInterval": "300ms"}`)))
			StartWatching(node)
			Expect(other.Stop(node)).To(Succeed())
			stopped := time.Now()
			for range 2 {
				Eventually(LastSync).WithArguments(node).ShouldNot(Equal(LastSync(node)))
			}
			// A busy machine may be late, and then nothing can be told.
			if source := Must(web.SeenBy(OtherPodV4)); time.Since(stopped) < 5*time.Second {
				Expect(source).To(Equal(PodV4))
			}
			Eventually(web.SeenBy).WithArguments(OtherPodV4).WithTimeout(20 * time.Second).Should(Equal(lab.NodeV4))
			Eventually(web.SeenBy).WithArguments(OtherPodV6).Should(Equal(lab.NodeV6))
			asAlone(web)
		})

		It("the watcher asks as soon as there is a container, if its ADD could not", func() {
			network := Pods(backend, `{"masquerade": "auto", "resyncInterval": "1h"}`)
			Expect(node.Sh("nft 'table inet wall { chain c { type filter hook forward priority 0; tcp dport 443 drop; }; }'")).To(Succeed())
			Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", network.JSON())).To(Succeed())
			Expect(Must(node.RunContainer("gone", network)).Del(network)).To(Succeed())
			Expect(node.Sh("nft delete table inet wall")).To(Succeed())
			StartWatching(node)
			// The watcher's first round changes files that it watches.
			time.Sleep(time.Second)
			web := Must(node.RunContainer("web", network))
			Eventually(web.SeenBy).WithArguments(OtherPodV4).Should(Equal(web.V4()))
		})

		It("the answer outlasts a reboot, and holds while test packets are dropped", func() {
			network := Pods(backend, Auto)
			Must(node.RunContainer("old", network))
			Expect(node.Reboot()).To(Succeed())
			Expect(other.Start(node)).To(Succeed())
			Expect(node.Sh("nft 'table inet wall { chain c { type filter hook forward priority 0; tcp dport 443 drop; }; }'")).To(Succeed())
			web := Must(node.RunContainer("web", network))
			Expect(node.Tool("sync").Err()).To(Succeed())
			asBefore(web)
		})

		It("with no answer ever the network is masqueraded, and doctor says so", func() {
			Expect(node.Sh("nft 'table inet wall { chain c { type filter hook forward priority 0; tcp dport 443 drop; }; }'")).To(Succeed())
			Expect(Must(node.RunContainer("web", Pods(backend, Auto))).SeenBy(OtherPodV4)).To(Equal(lab.NodeV4))
			ExpectComplaint(node, "warning", "served", "the test for another masquerader gave no result")
		})

		It("an IPv6-only network is asked over IPv6", func() {
			web := Must(node.RunContainer("web", lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV6), backend.Plugin(Auto))))
			ExpectSources(web, map[string]string{OtherPodV6: PodV6, ElsewhereV6: lab.NodeV6})
		})

		It("no test packet leaves the node or stays in conntrack", func() {
			Expect(node.Outside.NFT("table inet count { chain c { type filter hook prerouting priority -400; tcp dport 443 counter; }; }")).To(Succeed())
			asBefore(Must(node.RunContainer("web", Pods(backend, Auto))))
			Expect(node.Tool("sync").Err()).To(Succeed())
			Expect(node.Run("conntrack", "-L")).NotTo(ContainSubstring("192.31.196.1"))
			Expect(node.Run("nft", "list", "tables")).NotTo(ContainSubstring("trace"))
			Expect(listRules(node.Outside)).To(ContainSubstring("packets 0 "))
		})
	})

	DescribeTable("a network is not served", func(bridgeSettings, script string) {
		node := NewNode(backend)
		Expect(node.Sh(script)).To(Succeed())
		network := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4, SubnetV6).With(bridgeSettings), backend.Plugin(Auto))
		web := Must(node.RunContainer("web", network))
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.Tool("policy").Stdout).To(ContainSubstring("is not served (no other program masqueraded a test packet)"))
		asAlone(web)
	},
		Entry("by our own rules", `{}`, "true"),
		Entry("by a rule for another range", `{}`, "iptables -w -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE"),
		Entry("by a rule for the container's address alone", `{}`, "iptables -w -t nat -A POSTROUTING -s "+PodV4+" -j MASQUERADE"),
		Entry("by bridge's ipMasq", `{"ipMasq": true}`, "true"),
	)

	It("a network with another main plugin is left alone, until the policy has exemptions", func() {
		node := NewNode(backend)
		network := Pods(backend, Auto)
		Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", lab.NewNetwork("pods", lab.Config{"type": "calico"}, network.Plugins[1]).JSON())).To(Succeed())
		web := Must(node.RunContainer("web", network))
		ExpectUntranslated(web)
		Expect(node.Tool("policy").Stdout).To(ContainSubstring("its main plugin, calico, may be meant to keep the containers' addresses"))

		Expect(node.WriteFile(lab.PolicyDir+"/site.json", Exempting)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectExempting(web)
	})
})

func listRules(host *lab.Host) (rules string, err error) {
	err = host.Do(func() error {
		out, err := exec.Command("nft", "list", "ruleset").CombinedOutput()
		rules = string(out)
		return err
	})
	return rules, err
}
