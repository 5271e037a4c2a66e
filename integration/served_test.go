package integration_test

import (
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	"ip-masq/integration/lab"
)

// masquerader is another program's NAT. It takes what comes from a range, but spares some destinations.
type masquerader struct {
	// table is "legacy", "nft" or "native".
	table string
	// priority is a native table's.
	priority int
	from     [2]string
	spared   []netip.Prefix
}

const (
	otherPodV4, otherPodV6 = "10.244.7.7", "fd00:244:7::7"
	linkLocalV4            = "169.254.20.10"
	auto                   = `{"masquerade": "auto"}`
)

// sparingPods is of the shape that Calico's, kindnet's and flannel's have.
func sparingPods(table string) masquerader {
	pool := [2]string{"10.244.0.0/16", "fd00:244::/32"}
	return masquerader{table, 110, pool, []netip.Prefix{netip.MustParsePrefix(pool[0]), netip.MustParsePrefix(pool[1])}}
}

func (m masquerader) start(node *lab.Node) error {
	var script strings.Builder
	for i, family := range []string{"ip", "ip6"} {
		add := func(match, nftMatch, target string) {
			if m.table == "native" {
				fmt.Fprintf(&script, "nft add rule inet other nat %s %s %s\n", family, nftMatch, strings.ToLower(target))
			} else {
				fmt.Fprintf(&script, "%stables-%s -w -t nat -A OTHER %s -j %s\n", family, m.table, match, target)
			}
		}
		if m.table == "native" {
			fmt.Fprintf(&script, "nft 'table inet other { chain nat { type nat hook postrouting priority %d; }; }'\n", m.priority)
		} else {
			fmt.Fprintf(&script, "%stables-%s -w -t nat -N OTHER; %[1]stables-%[2]s -w -t nat -A POSTROUTING -j OTHER\n", family, m.table)
		}
		for _, prefix := range m.spared {
			if prefix.Addr().Is4() == (i == 0) {
				add("-d "+prefix.String(), "daddr "+prefix.String(), "RETURN")
			}
		}
		add("-s "+m.from[i], "saddr "+m.from[i], "MASQUERADE")
	}
	return node.Sh(script.String())
}

func (m masquerader) stop(node *lab.Node) error {
	if m.table == "native" {
		return node.Sh("nft delete table inet other")
	}
	return node.Sh(fmt.Sprintf("for t in iptables-%s ip6tables-%[1]s; do $t -w -t nat -D POSTROUTING -j OTHER; $t -w -t nat -F OTHER; $t -w -t nat -X OTHER; done", m.table))
}

func drawAround(t *rapid.T) netip.Addr {
	addr := netip.MustParseAddr(rapid.SampledFrom([]string{
		"10.244.7.0", "10.9.0.0", "172.31.0.0", "192.168.50.0", "169.254.20.0", "100.64.0.0", "203.0.113.0", "fd00:244:7::", "fd00:9::", "2001:db8:113::",
	}).Draw(t, "area"))
	for range rapid.IntRange(1, 15).Draw(t, "offset") {
		addr = addr.Next()
	}
	return addr
}

func drawMasquerader(t *rapid.T, table string) masquerader {
	m := masquerader{table: table, from: rapid.SampledFrom([][2]string{{subnetV4, subnetV6}, sparingPods("").from, {"0.0.0.0/0", "::/0"}}).Draw(t, "from")}
	m.priority = rapid.SampledFrom([]int{90, 100, 110}).Draw(t, "priority")
	for range rapid.IntRange(0, 6).Draw(t, "spared ranges") {
		addr := drawAround(t)
		m.spared = append(m.spared, netip.PrefixFrom(addr, rapid.SampledFrom([]int{12, 16, addr.BitLen() - 3, addr.BitLen() - 1}).Draw(t, "bits")).Masked())
	}
	return m
}

var _ = onEachBackend("Beside another masquerader", func(backend lab.Backend) {
	DescribeTable("install with an empty policy changes no source", needsRealIptables, slow, func(table string) {
		for i, main := range slices.Repeat([]lab.Config{lab.Bridge("cni0", subnetV4, subnetV6), lab.PTP(subnetV4, subnetV6)}, 2) {
			seed := 100*slices.Index(lab.Backends, backend) + 10*len(table) + i
			other := rapid.Custom(func(t *rapid.T) masquerader { return drawMasquerader(t, table) }).Example(seed)
			destinations := rapid.SliceOfN(rapid.Custom(drawAround), 20, 20).Example(seed)
			stock := lab.NewNetwork("pods", main)
			site := newInstallSite(backend, "10-pods.conflist", stock.JSON())
			Expect(site.Sh("rm " + lab.PolicyDir + "/exempt.json")).To(Succeed())
			Expect(other.start(site.Node)).To(Succeed())
			older, neighbour := must(site.RunContainer("older", stock)), must(site.RunContainer("neighbour", stock))
			Expect(neighbour.Listen(lab.Port + 1)).To(Succeed())
			to := []string{neighbour.V4() + ":9001", "[" + neighbour.V6() + "]:9001"}
			for _, addr := range destinations {
				to = append(to, addr.String())
			}
			seen := func(c *lab.Container) (sources []string) {
				for _, destination := range to {
					source := must(c.SeenBy(destination))
					sources = append(sources, destination+" sees "+strings.NewReplacer(c.V4(), "its own", c.V6(), "its own").Replace(source))
				}
				return sources
			}
			before := seen(older)
			Expect(site.mustRun("install")).To(ContainSubstring("is served"))
			Expect(seen(older)).To(Equal(before), "%+v", other)
			Expect(seen(must(site.RunContainer("newer", site.network())))).To(Equal(before), "%+v", other)
		}
	},
		Entry("in iptables-legacy", "legacy"), Entry("in iptables-nft", "nft"), Entry("in a native table", "native"),
	)

	var node *lab.Node
	other := sparingPods("native")
	asBefore := func(c *lab.Container) {
		GinkgoHelper()
		expectSources(c, map[string]string{otherPodV4: c.V4(), otherPodV6: c.V6(), linkLocalV4: lab.NodeV4, elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6})
	}
	asAlone := func(c *lab.Container) {
		GinkgoHelper()
		expectSources(c, map[string]string{otherPodV4: lab.NodeV4, otherPodV6: lab.NodeV6, linkLocalV4: c.V4(), elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6})
	}
	// In these specs the other program's rules are in no table that is ours too.
	Context("under auto", needsRealIptables, func() {
		BeforeEach(func() {
			node = newNode(backend)
			Expect(other.start(node)).To(Succeed())
		})

		It("the first container is left to it, and the commands say why", func() {
			network := pods(backend, `{"masquerade": "auto", "toPorts": "2000-2999", "randomFully": true, "masqueradeInterfaces": ["ens*"]}`)
			web := must(node.RunContainer("web", network))
			asBefore(web)
			Expect(keepsSourcePorts(web, elsewhereV4, 40000)).To(BeTrue())
			Expect(web.Check(network)).To(Succeed())
			const why = "network pods is served (another program masqueraded a test packet)"
			Expect(node.Tool("policy").Stdout).To(ContainSubstring(why))
			Expect(node.Tool("explain", "web", elsewhereV4).Stdout).To(And(ContainSubstring(why), ContainSubstring("yield")))
			Expect(diagnose(node)).To(ContainElement(beFinding("ok", "served", why)))
			Expect(complaints(node)).NotTo(ContainElement(HaveField("Check", "masqueraders")))
		})

		It("the lists and snat apply, and snat leaves the built-in layer alone", func() {
			web := must(node.RunContainer("web", pods(backend, `{"masquerade": "auto", "nonMasqueradeCIDRs": ["10.240.0.0/16"], "masqueradeCIDRs": ["10.244.7.7"],
				"snat": [{"to": "2001:db8:1::9", "destinations": ["2001:db8:113::/48"]}, {"to": "192.0.2.9", "protocol": "udp"}]}`)))
			expectSources(web, map[string]string{exemptV4: podV4, elsewhereV6: lab.SpareV6, otherPodV6: podV6, linkLocalV4: lab.NodeV4})
			Expect(web.SeenBy(otherPodV4)).To(Equal(lab.NodeV4))
			Expect(web.SeenAs(lab.Flow{Protocol: lab.UDP, To: elsewhereV4})).To(Equal(lab.SpareV4))
			expectComplaint(node, "warning", "served", "the pods' range is unknown")
		})

		It("sync takes over when it has gone, and stands back when it returns", func() {
			network := pods(backend, auto)
			web := must(node.RunContainer("web", network))
			Expect(other.stop(node)).To(Succeed())
			Expect(node.Tool("sync", "--dry-run").Err()).To(Succeed())
			Expect(web.SeenBy(elsewhereV4)).To(Equal(podV4))
			Expect(node.Tool("sync").Err()).To(Succeed())
			asAlone(web)
			Expect(web.Check(network)).To(Succeed())

			Expect(other.start(node)).To(Succeed())
			Expect(node.Tool("sync").Err()).To(Succeed())
			asBefore(web)
			Expect(web.Check(network)).To(Succeed())
		})

		It("the ADD that repairs a flush takes over for the running containers too", func() {
			network := pods(backend, auto)
			web := must(node.RunContainer("web", network))
			Expect(other.stop(node)).To(Succeed())
			Expect(node.Flush(backend)).To(Succeed())
			asAlone(must(node.RunContainer("next", network)))
			asAlone(web)
		})

		It("the watcher sits out its reload, and takes over once it stays away", slow, func() {
			web := must(node.RunContainer("web", pods(backend, `{"masquerade": "auto", "resyncInterval": "300ms"}`)))
			startWatching(node)
			Expect(other.stop(node)).To(Succeed())
			stopped := time.Now()
			for range 2 {
				Eventually(lastSync).WithArguments(node).ShouldNot(Equal(lastSync(node)))
			}
			// A busy machine may be late, and then nothing can be told.
			if source := must(web.SeenBy(otherPodV4)); time.Since(stopped) < 5*time.Second {
				Expect(source).To(Equal(podV4))
			}
			Eventually(web.SeenBy).WithArguments(otherPodV4).WithTimeout(20 * time.Second).Should(Equal(lab.NodeV4))
			Eventually(web.SeenBy).WithArguments(otherPodV6).Should(Equal(lab.NodeV6))
			asAlone(web)
		})

		It("the watcher asks as soon as there is a container, if its ADD could not", func() {
			network := pods(backend, `{"masquerade": "auto", "resyncInterval": "1h"}`)
			Expect(node.Sh("nft 'table inet wall { chain c { type filter hook forward priority 0; tcp dport 443 drop; }; }'")).To(Succeed())
			Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", network.JSON())).To(Succeed())
			Expect(must(node.RunContainer("gone", network)).Del(network)).To(Succeed())
			Expect(node.Sh("nft delete table inet wall")).To(Succeed())
			startWatching(node)
			// The watcher's first round changes files that it watches.
			time.Sleep(time.Second)
			web := must(node.RunContainer("web", network))
			Eventually(web.SeenBy).WithArguments(otherPodV4).Should(Equal(web.V4()))
		})

		It("the answer outlasts a reboot, and holds while test packets are dropped", func() {
			network := pods(backend, auto)
			must(node.RunContainer("old", network))
			Expect(node.Reboot()).To(Succeed())
			Expect(other.start(node)).To(Succeed())
			Expect(node.Sh("nft 'table inet wall { chain c { type filter hook forward priority 0; tcp dport 443 drop; }; }'")).To(Succeed())
			web := must(node.RunContainer("web", network))
			Expect(node.Tool("sync").Err()).To(Succeed())
			asBefore(web)
		})

		It("with no answer ever the network is masqueraded, and doctor says so", func() {
			Expect(node.Sh("nft 'table inet wall { chain c { type filter hook forward priority 0; tcp dport 443 drop; }; }'")).To(Succeed())
			Expect(must(node.RunContainer("web", pods(backend, auto))).SeenBy(otherPodV4)).To(Equal(lab.NodeV4))
			expectComplaint(node, "warning", "served", "no test packet has had an answer")
		})

		It("an IPv6-only network is asked over IPv6", func() {
			web := must(node.RunContainer("web", lab.NewNetwork("pods", lab.Bridge("cni0", subnetV6), backend.Plugin(auto))))
			expectSources(web, map[string]string{otherPodV6: podV6, elsewhereV6: lab.NodeV6})
		})

		It("no test packet leaves the node or stays in conntrack", func() {
			Expect(node.Outside.NFT("table inet count { chain c { type filter hook prerouting priority -400; tcp dport 443 counter; }; }")).To(Succeed())
			asBefore(must(node.RunContainer("web", pods(backend, auto))))
			Expect(node.Tool("sync").Err()).To(Succeed())
			Expect(node.Run("conntrack", "-L")).NotTo(ContainSubstring("192.31.196.1"))
			Expect(node.Run("nft", "list", "tables")).NotTo(ContainSubstring("trace"))
			Expect(listRules(node.Outside)).To(ContainSubstring("packets 0 "))
		})
	})

	DescribeTable("a network is not served", func(bridgeSettings, script string) {
		node := newNode(backend)
		Expect(node.Sh(script)).To(Succeed())
		network := lab.NewNetwork("pods", lab.Bridge("cni0", subnetV4, subnetV6).With(bridgeSettings), backend.Plugin(auto))
		web := must(node.RunContainer("web", network))
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.Tool("policy").Stdout).To(ContainSubstring("is not served (no other program masqueraded a test packet)"))
		asAlone(web)
	},
		Entry("by our own rules", `{}`, "true"),
		Entry("by a rule for another range", `{}`, "iptables -w -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE"),
		Entry("by a rule for the container's address alone", `{}`, "iptables -w -t nat -A POSTROUTING -s "+podV4+" -j MASQUERADE"),
		Entry("by bridge's ipMasq", `{"ipMasq": true}`, "true"),
	)

	It("a network with another main plugin is left alone, until the policy has exemptions", func() {
		node := newNode(backend)
		network := pods(backend, auto)
		Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", lab.NewNetwork("pods", lab.Config{"type": "calico"}, network.Plugins[1]).JSON())).To(Succeed())
		web := must(node.RunContainer("web", network))
		expectUntranslated(web)
		Expect(node.Tool("policy").Stdout).To(ContainSubstring("its main plugin, calico, may be routed on purpose"))

		Expect(node.WriteFile(lab.PolicyDir+"/site.json", exempting)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectExempting(web)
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
