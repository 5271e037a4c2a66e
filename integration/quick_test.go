package integration_test

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// readsAll matches a list of commands that has read every rule.
var readsAll = ContainElement(HaveSuffix("-save"))

func ownCall(node *lab.Node, verb string, c *lab.Container, network lab.Network) func() {
	return func() {
		GinkgoHelper()
		call := c.Call(verb, network)
		call.Input["runtimeConfig"] = c.Capabilities
		Expect(node.Plugin(call).Err()).To(Succeed())
	}
}

var _ = onBackends([]lab.Backend{lab.Nftables, lab.NFT}, "The quick paths", func(backend lab.Backend) {
	var node *lab.Node
	var callsOf func(func()) []string
	network := publishing(backend, "iptables", exempting)
	network.Plugins[0]["ipMasq"] = false
	BeforeEach(func() {
		node = newNode(backend)
		callsOf = recordCalls(node)
		// Its rules give a sweep a reason to run iptables-save, on either back end.
		serve(node, "first", 80, network)
	})

	It("serve a container with a policy of its own, and its successors", func() {
		own := pods(backend, `{"nonMasqueradeCIDRs": ["203.0.113.0/24", "2001:db8:113::/48"], "snat": [{"to": "192.0.2.9", "destinations": ["198.18.0.0/15"]}]}`)
		web, db := startWithout(node, "web", own), startWithout(node, "db", own)
		Expect(callsOf(ownCall(node, "ADD", web, own))).NotTo(readsAll)
		ownCall(node, "ADD", db, own)()
		Expect(callsOf(ownCall(node, "DEL", db, own))).To(BeEmpty())
		expectSources(web, map[string]string{elsewhereV4: web.V4(), elsewhereV6: web.V6(), exemptV4: lab.NodeV4, "198.18.0.1": "192.0.2.9"})
		expectUntranslated(db)
		ownCall(node, "CHECK", web, own)()

		ownCall(node, "DEL", web, own)()
		Expect(node.Rules()).NotTo(ContainSubstring("192.0.2.9"), "a policy goes with its last container")
	})

	It("serve host ports of each kind", func() {
		web := must(node.NewContainer("web")).Publish(lab.TCP, 443).Publish(lab.UDP, 443)
		web.Capabilities["portMappings"] = append(web.Capabilities["portMappings"].([]lab.Config),
			lab.Config{"hostPort": 444, "containerPort": 81, "protocol": "sctp", "hostIP": lab.NodeV4})
		Expect(web.Add(network.Without("ip-masq"))).To(Succeed())
		Expect(callsOf(ownCall(node, "ADD", web, network))).NotTo(readsAll)
		Expect(web.Listen(lab.Port)).To(Succeed())
		expectServes(node, "web", 443)
		expectExempting(web)
	})

	DescribeTable("find a port that leads to the newcomer's address, though nothing was ever recorded of it", func(otherChains int) {
		Expect(node.Exec(lab.Command{Args: []string{"iptables-restore", "--noflush"}, Stdin: crowdedTable(0, 10*otherChains)}).Err()).To(Succeed())
		dead := serve(node, "dead", 443, network.Without("ip-masq"))
		Expect(dead.Kill()).To(Succeed())
		removeLeases(node, dead)
		Expect(must(node.NewContainer("heir")).Pin(dead.V4(), dead.V6()).Publish(lab.TCP, 8080).Add(network)).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring(portmapChain("pods", "dead")))
	}, Entry("in a table that is mostly portmap's", 0), Entry("beside many other chains", 100))

	It("free a dead container's port under the wrapper, whose bridge is told of no port", func() {
		Expect(node.WriteFile(policyFile, exempting)).To(Succeed())
		Expect(node.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting)).To(Succeed())
		wrapPlugins(node)
		nomad := nomadBridge()
		delete(nomad.Plugins[1]["ipam"].(lab.Config), "dataDir")
		dead := serve(node, "dead", 443, nomad)
		serve(node, "bystander", 8080, nomad)
		Expect(callsOf(func() { serve(node, "quick", 8081, nomad) })).NotTo(readsAll)
		Expect(dead.Kill()).To(Succeed())
		serve(node, "live", 443, nomad)
		expectServes(node, "live", 443)
		Expect(node.Rules()).NotTo(ContainSubstring(portmapChain("pods", "dead")))
	})

	It("notice rules that were restored from before a DEL", func() {
		web, db := must(node.RunContainer("web", network)), must(node.RunContainer("db", network))
		restore := must(node.SaveRules(backend))
		Expect(callsOf(ownCall(node, "DEL", web, network))).To(BeEmpty())
		Expect(web.Kill()).To(Succeed())
		Expect(restore()).To(Succeed())
		must(node.RunContainer("next", network))
		Expect(node.Rules()).NotTo(MatchRegexp(regexp.QuoteMeta(web.V4()) + `\b`))
		expectExempting(db)
	})

	It("keep a witness when the newest container leaves", func() {
		older, newest := must(node.RunContainer("older", network)), must(node.RunContainer("newest", network))
		for _, c := range []*lab.Container{newest, older} {
			Expect(callsOf(ownCall(node, "DEL", c, network))).To(BeEmpty())
		}
		next := startWithout(node, "next", network)
		Expect(callsOf(ownCall(node, "ADD", next, network))).NotTo(readsAll)
		Expect(node.Tool("metrics").Stdout).To(MatchRegexp(`(?m)drift_repairs_total 0$`))
	})

	It("leave the hourly sweep to a DEL", func() {
		early, hourly := must(node.RunContainer("early", network)), startWithout(node, "hourly", network)
		Expect(node.LetTimePass(59 * time.Minute)).To(Succeed())
		Expect(callsOf(ownCall(node, "DEL", early, network))).NotTo(readsAll)
		Expect(node.LetTimePass(time.Hour)).To(Succeed())
		Expect(callsOf(ownCall(node, "ADD", hourly, network))).NotTo(readsAll)
		Expect(callsOf(ownCall(node, "DEL", hourly, network))).To(readsAll)
	})
})

var _ = onEachBackend("The first DEL of an hour", func(backend lab.Backend) {
	network := publishing(backend, "iptables", exempting)
	DescribeTable("clears away", func(rulesIn string, start func(*lab.Node, lab.Network) *lab.Container) {
		node, network := newNode(backend), publishing(backend, rulesIn, exempting)
		serve(node, "bystander", 80, network)
		dead := start(node, network)
		Expect(dead.Kill()).To(Succeed())
		Expect(node.Rules()).To(MatchRegexp(tracesOf(dead)))
		Expect(node.LetTimePass(time.Hour)).To(Succeed())
		Expect(must(node.RunContainer("next", network)).Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(dead)))
		expectServes(node, "bystander", 80)
	},
		Entry("a container that had no DEL", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			return must(node.RunContainer("dead", pods(backend, exempting)))
		}),
		Entry("one whose record was deleted", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			c := must(node.RunContainer("dead", pods(backend, exempting)))
			Expect(node.Sh("rm $(readlink -f " + lab.DataDir + "/addresses/" + c.V4() + ")")).To(Succeed())
			return c
		}),
		Entry("one that a sweep has found alive with no record", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			c := must(node.RunContainer("dead", pods(backend, exempting)))
			Expect(node.Sh("rm $(readlink -f " + lab.DataDir + "/addresses/" + c.V4() + ")")).To(Succeed())
			Expect(node.Tool("gc").Err()).To(Succeed())
			return c
		}),
		Entry("bridge's rules of one that we never saw", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			return startWithout(node, "dead", network)
		}),
		Entry("the same in nftables", needsRealIptables, "nftables", func(node *lab.Node, network lab.Network) *lab.Container {
			return startWithout(node, "dead", network)
		}),
		Entry("portmap's rules of one that had our DEL alone", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			portsOnly := publishing(backend, "iptables", exempting)
			portsOnly.Plugins[0]["ipMasq"] = false
			c := serve(node, "dead", 443, portsOnly)
			ownCall(node, "DEL", c, portsOnly)()
			return c
		}),
	)
})

var _ = onEachBackend("A crowded node", func(backend lab.Backend) {
	It("gives each container its policy as it fills, after a flush, and as it empties", slow, needsRealIptables, func() {
		var many []string
		for i := range 5000 {
			many = append(many, fmt.Sprintf("100.%d.%d.0/25", 64+i>>8, i&255))
		}
		// This has the longest way through the chains that any policy can have.
		deepest := pods(backend, lab.Config{
			"masqueradeCIDRs": many, "snat": []lab.Config{{"to": "192.0.2.9", "destinations": many}},
			"toPorts": "2000-2999", "masqueradeInterfaces": []string{"eth*"}, "dropInvalid": true,
		}.JSON())
		node, network := newNode(backend), pods(backend, exempting)
		var all []*lab.Container
		for i := range 70 {
			all = append(all, must(node.RunContainer(fmt.Sprint("c", i), network)))
		}
		if backend != lab.Nftables {
			Expect(strings.Count(must(node.Run("iptables", "-t", "nat", "-S", "CNI-IPMASQ")), "-A")).To(Equal(2))
		}
		// Each is the first of its block of addresses.
		deep, alone := must(node.NewContainer("deep")).Pin("10.244.1.130", "fd00:244:1::1:1"), must(node.NewContainer("alone")).Pin("10.244.1.200", "fd00:244:1::2:1")
		Expect(deep.Add(deepest)).To(Succeed())
		Expect(alone.Add(network)).To(Succeed())
		expectWhole := func(some ...*lab.Container) {
			GinkgoHelper()
			for _, c := range some {
				expectExempting(c)
				ownCall(node, "CHECK", c, network)()
			}
			Expect(node.Tool("sync").Stdout).NotTo(MatchRegexp("(?i)repaired"))
		}
		expectWhole(all[0], all[69], alone)
		Expect(deep.SeenBy("100.70.0.9")).To(Equal("192.0.2.9"))
		Expect(deep.Del(deepest)).To(Succeed())
		Expect(alone.Del(network)).To(Succeed())
		expectWhole(all[0], all[69])

		if backend == lab.Nftables {
			Expect(node.Flush(backend)).To(Succeed())
		} else {
			Expect(node.Sh("iptables -t nat -F CNI-IPMASQ")).To(Succeed())
		}
		all = append(all, must(node.RunContainer("after", network)))
		expectWhole(all[0], all[69], all[70])
		for i, c := range slices.Backward(all) {
			Expect(c.Del(network)).To(Succeed())
			if i == 60 || i == 20 {
				expectWhole(all[0], all[i-1])
			}
		}
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = Describe("DEL beside a crowded conntrack table", func() {
	DescribeTable("ends the flows from and to its container in both families, and no others", slow, func(proven string) {
		node, network := newNode(lab.Nftables), pods(lab.Nftables, exempting)
		web, db, busy := must(node.RunContainer("web", network)), must(node.RunContainer("db", network)), must(node.RunContainer("busy", network))
		// The entry of a connection that was reset would last only 10 s.
		for _, timeout := range []string{"udp_timeout", "tcp_timeout_close"} {
			Expect(node.Sysctl("netfilter/nf_conntrack_"+timeout, "300")).To(Succeed())
		}
		Expect(busy.Do(func() error {
			conn, err := net.ListenUDP("udp4", nil)
			for port := 1; port <= 21000 && err == nil; port++ {
				_, err = conn.WriteToUDP([]byte{0}, &net.UDPAddr{IP: net.ParseIP(elsewhereV4), Port: port})
			}
			return errors.Join(err, conn.Close())
		})).To(Succeed())
		flowsOf := func(c *lab.Container) (counts []int) {
			for _, address := range []string{c.V4(), c.V6()} {
				for _, end := range []string{"--orig-src", "--reply-src"} {
					counts = append(counts, strings.Count(must(node.Run("conntrack", "--dump", end, address)), "\n"))
				}
			}
			return counts
		}
		for _, c := range []*lab.Container{web, db} {
			expectExempting(c)
			Expect(c.Listen(lab.Port)).To(Succeed())
			must(node.Outside.SeenBy(c.V4()))
			must(node.Outside.SeenBy(c.V6()))
			Expect(flowsOf(c)).To(HaveEach(BeNumerically(">", 0)))
		}
		dbFlows, busyFlows := flowsOf(db), flowsOf(busy)
		Expect(busyFlows[0]).To(BeNumerically(">", 20000))

		state := must(node.ReadFile(lab.DataDir + "/state.json"))
		Expect(node.WriteFile(lab.DataDir+"/state.json", "{"+proven+state[1:])).To(Succeed())

		Expect(web.Del(network)).To(Succeed())
		Expect(flowsOf(web)).To(HaveEach(0))
		Expect(flowsOf(busy)).To(Equal(busyFlows))
		Expect(busy.Del(network)).To(Succeed())
		Expect(flowsOf(busy)).To(HaveEach(0))
		Expect(flowsOf(db)).To(Equal(dbFlows))
	},
		Entry("with the filters that this kernel proves to have", ""),
		Entry("with those of Linux 6.1, which can only list by one, and only IPv4", `"flowFilters": {"ipv4": 1, "ipv6": 0},`),
		Entry("with none", `"flowFilters": {},`),
	)
})
