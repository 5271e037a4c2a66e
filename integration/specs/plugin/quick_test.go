package plugin_test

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

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// readsAll matches a list of commands that has read every rule.
var readsAll = ContainElement(HaveSuffix("-save"))

var _ = OnBackends([]lab.Backend{lab.Nftables, lab.NFT}, "The quick paths", func(backend lab.Backend) {
	var node *lab.Node
	var callsOf func(func()) []string
	network := Publishing(backend, "iptables", Exempting)
	network.Plugins[0]["ipMasq"] = false
	BeforeEach(func() {
		node = NewNode(backend)
		callsOf = recordCalls(node)
		// Its rules give a sweep a reason to run iptables-save, on either back end.
		Serve(node, "first", 80, network)
	})

	It("serve a container with a policy of its own, and its successors", func() {
		own := Pods(backend, `{"nonMasqueradeCIDRs": ["203.0.113.0/24", "2001:db8:113::/48"], "snat": [{"to": "192.0.2.9", "destinations": ["198.18.0.0/15"]}]}`)
		web, db := StartWithout(node, "web", own), StartWithout(node, "db", own)
		Expect(callsOf(OwnCall(node, "ADD", web, own))).NotTo(readsAll)
		OwnCall(node, "ADD", db, own)()
		Expect(callsOf(OwnCall(node, "DEL", db, own))).To(BeEmpty())
		ExpectSources(web, map[string]string{ElsewhereV4: web.V4(), ElsewhereV6: web.V6(), ExemptV4: lab.NodeV4, "198.18.0.1": "192.0.2.9"})
		ExpectUntranslated(db)
		OwnCall(node, "CHECK", web, own)()

		OwnCall(node, "DEL", web, own)()
		Expect(node.Rules()).NotTo(ContainSubstring("192.0.2.9"), "a policy goes with its last container")
	})

	It("serve host ports of each kind", func() {
		web := Must(node.NewContainer("web")).Publish(lab.TCP, 443).Publish(lab.UDP, 443)
		web.Capabilities["portMappings"] = append(web.Capabilities["portMappings"].([]lab.Config),
			lab.Config{"hostPort": 444, "containerPort": 81, "protocol": "sctp", "hostIP": lab.NodeV4})
		Expect(web.Add(network.Without("ip-masq"))).To(Succeed())
		Expect(callsOf(OwnCall(node, "ADD", web, network))).NotTo(readsAll)
		Expect(web.Listen(lab.Port)).To(Succeed())
		ExpectServes(node, "web", 443)
		ExpectExempting(web)
	})

	DescribeTable("find a port that leads to the newcomer's address, though nothing was ever recorded of it", func(otherChains int) {
		Expect(node.Exec(lab.Command{Args: []string{"iptables-restore", "--noflush"}, Stdin: crowdedTable(0, 10*otherChains)}).Err()).To(Succeed())
		dead := Serve(node, "dead", 443, network.Without("ip-masq"))
		Expect(dead.Kill()).To(Succeed())
		RemoveLeases(node, dead)
		Expect(Must(node.NewContainer("heir")).Pin(dead.V4(), dead.V6()).Publish(lab.TCP, 8080).Add(network)).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring(PortmapChain("pods", "dead")))
	}, Entry("in a table that is mostly portmap's", 0), Entry("beside many other chains", 100))

	It("free a dead container's port under the wrapper, whose bridge is told of no port", func() {
		Expect(node.WriteFile(PolicyFile, Exempting)).To(Succeed())
		Expect(node.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting)).To(Succeed())
		WrapPlugins(node)
		nomad := NomadBridge()
		delete(nomad.Plugins[1]["ipam"].(lab.Config), "dataDir")
		dead := Serve(node, "dead", 443, nomad)
		Serve(node, "bystander", 8080, nomad)
		Expect(callsOf(func() { Serve(node, "quick", 8081, nomad) })).NotTo(readsAll)
		Expect(dead.Kill()).To(Succeed())
		Serve(node, "live", 443, nomad)
		ExpectServes(node, "live", 443)
		Expect(node.Rules()).NotTo(ContainSubstring(PortmapChain("pods", "dead")))
	})

	It("notice rules that were restored from before a DEL", func() {
		web, db := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
		restore := Must(node.SaveRules(backend))
		Expect(callsOf(OwnCall(node, "DEL", web, network))).To(BeEmpty())
		Expect(web.Kill()).To(Succeed())
		Expect(restore()).To(Succeed())
		Must(node.RunContainer("next", network))
		Expect(node.Rules()).NotTo(MatchRegexp(regexp.QuoteMeta(web.V4()) + `\b`))
		ExpectExempting(db)
	})

	Context("with the address guard", func() {
		var web, db *lab.Container
		var guard string
		BeforeEach(func() {
			Expect(node.WriteFile(PolicyFile, "guardAddresses: true")).To(Succeed())
			web, db = Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
			guard = regexp.MustCompile(`cni_ip_masq_guard_\w+`).FindString(Must(node.Rules()))
			Expect(guard).NotTo(BeEmpty())
		})

		It("take a container out of it and of both families in one transaction", func() {
			before := Must(node.Transactions())
			OwnCall(node, "DEL", web, network)()
			Expect(Must(node.Transactions()) - before).To(BeEquivalentTo(1))
			Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(web)))
			ExpectExempting(db)
		})

		It("finish a DEL whose transaction the kernel refuses for the guard's part", func() {
			Must(node.Run("nft", "delete", "element", "inet", guard, "guarded4", "{", web.V4(), "}"))
			OwnCall(node, "DEL", web, network)()
			Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(web)))
			ExpectExempting(db)
			OwnCall(node, "CHECK", db, network)()
		})
	})

	It("keep a witness when the newest container leaves", func() {
		older, newest := Must(node.RunContainer("older", network)), Must(node.RunContainer("newest", network))
		for _, c := range []*lab.Container{newest, older} {
			Expect(callsOf(OwnCall(node, "DEL", c, network))).To(BeEmpty())
		}
		next := StartWithout(node, "next", network)
		Expect(callsOf(OwnCall(node, "ADD", next, network))).NotTo(readsAll)
		Expect(node.Tool("metrics").Stdout).To(MatchRegexp(`(?m)drift_repairs_total 0$`))
	})

	It("leave the hourly sweep to a DEL", func() {
		early, hourly := Must(node.RunContainer("early", network)), StartWithout(node, "hourly", network)
		Expect(node.LetTimePass(59 * time.Minute)).To(Succeed())
		Expect(callsOf(OwnCall(node, "DEL", early, network))).NotTo(readsAll)
		Expect(node.LetTimePass(time.Hour)).To(Succeed())
		Expect(callsOf(OwnCall(node, "ADD", hourly, network))).NotTo(readsAll)
		Expect(callsOf(OwnCall(node, "DEL", hourly, network))).To(readsAll)
	})
})

var _ = OnEachBackend("The first DEL of an hour", func(backend lab.Backend) {
	network := Publishing(backend, "iptables", Exempting)
	DescribeTable("clears away", func(rulesIn string, start func(*lab.Node, lab.Network) *lab.Container) {
		node, network := NewNode(backend), Publishing(backend, rulesIn, Exempting)
		Serve(node, "bystander", 80, network)
		dead := start(node, network)
		Expect(dead.Kill()).To(Succeed())
		Expect(node.Rules()).To(MatchRegexp(TracesOf(dead)))
		Expect(node.LetTimePass(time.Hour)).To(Succeed())
		Expect(Must(node.RunContainer("next", network)).Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(dead)))
		ExpectServes(node, "bystander", 80)
	},
		Entry("a container that had no DEL", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			return Must(node.RunContainer("dead", Pods(backend, Exempting)))
		}),
		Entry("one whose record was deleted", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			c := Must(node.RunContainer("dead", Pods(backend, Exempting)))
			Expect(node.Sh("rm $(readlink -f " + lab.DataDir + "/addresses/" + c.V4() + ")")).To(Succeed())
			return c
		}),
		Entry("one that a sweep has found alive with no record", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			c := Must(node.RunContainer("dead", Pods(backend, Exempting)))
			Expect(node.Sh("rm $(readlink -f " + lab.DataDir + "/addresses/" + c.V4() + ")")).To(Succeed())
			Expect(node.Tool("gc").Err()).To(Succeed())
			return c
		}),
		Entry("bridge's rules of one that we never saw", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			return StartWithout(node, "dead", network)
		}),
		Entry("the same in nftables", NeedsRealIptables, "nftables", func(node *lab.Node, network lab.Network) *lab.Container {
			return StartWithout(node, "dead", network)
		}),
		Entry("portmap's rules of one that had our DEL alone", "iptables", func(node *lab.Node, _ lab.Network) *lab.Container {
			portsOnly := Publishing(backend, "iptables", Exempting)
			portsOnly.Plugins[0]["ipMasq"] = false
			c := Serve(node, "dead", 443, portsOnly)
			OwnCall(node, "DEL", c, portsOnly)()
			return c
		}),
	)
})

var _ = OnEachBackend("A crowded node", func(backend lab.Backend) {
	It("gives each container its policy as it fills, after a flush, and as it empties", Slow, NeedsRealIptables, func() {
		var many []string
		for i := range 5000 {
			many = append(many, fmt.Sprintf("100.%d.%d.0/25", 64+i>>8, i&255))
		}
		// This has the longest way through the chains that any policy can have.
		deepest := Pods(backend, lab.Config{
			"masqueradeCIDRs": many, "snat": []lab.Config{{"to": "192.0.2.9", "destinations": many}},
			"toPorts": "2000-2999", "masqueradeInterfaces": []string{"eth*"}, "dropInvalid": true,
		}.JSON())
		node, network := NewNode(backend), Pods(backend, Exempting)
		var all []*lab.Container
		for i := range 70 {
			all = append(all, Must(node.RunContainer(fmt.Sprint("c", i), network)))
		}
		if backend != lab.Nftables {
			Expect(strings.Count(Must(node.Run("iptables", "-t", "nat", "-S", "CNI-IPMASQ")), "-A")).To(Equal(2))
		}
		// Each is the first of its block of addresses.
		deep, alone := Must(node.NewContainer("deep")).Pin("10.244.1.130", "fd00:244:1::1:1"), Must(node.NewContainer("alone")).Pin("10.244.1.200", "fd00:244:1::2:1")
		Expect(deep.Add(deepest)).To(Succeed())
		Expect(alone.Add(network)).To(Succeed())
		expectWhole := func(some ...*lab.Container) {
			GinkgoHelper()
			for _, c := range some {
				ExpectExempting(c)
				OwnCall(node, "CHECK", c, network)()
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
		all = append(all, Must(node.RunContainer("after", network)))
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
	DescribeTable("ends the flows from and to its container in both families, and no others", Slow, func(proven string) {
		node, network := NewNode(lab.Nftables), Pods(lab.Nftables, Exempting)
		web, db, busy := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network)), Must(node.RunContainer("busy", network))
		// The entry of a connection that was reset would last only 10 s.
		for _, timeout := range []string{"udp_timeout", "tcp_timeout_close"} {
			Expect(node.Sysctl("netfilter/nf_conntrack_"+timeout, "300")).To(Succeed())
		}
		Expect(busy.Do(func() error {
			conn, err := net.ListenUDP("udp4", nil)
			for port := 1; port <= 21000 && err == nil; port++ {
				_, err = conn.WriteToUDP([]byte{0}, &net.UDPAddr{IP: net.ParseIP(ElsewhereV4), Port: port})
			}
			return errors.Join(err, conn.Close())
		})).To(Succeed())
		flowsOf := func(c *lab.Container) (counts []int) {
			for _, address := range []string{c.V4(), c.V6()} {
				for _, end := range []string{"--orig-src", "--reply-src"} {
					counts = append(counts, strings.Count(Must(node.Run("conntrack", "--dump", end, address)), "\n"))
				}
			}
			return counts
		}
		for _, c := range []*lab.Container{web, db} {
			ExpectExempting(c)
			Expect(c.Listen(lab.Port)).To(Succeed())
			Must(node.Outside.SeenBy(c.V4()))
			Must(node.Outside.SeenBy(c.V6()))
			Expect(flowsOf(c)).To(HaveEach(BeNumerically(">", 0)))
		}
		dbFlows, busyFlows := flowsOf(db), flowsOf(busy)
		Expect(busyFlows[0]).To(BeNumerically(">", 20000))

		state := Must(node.ReadFile(lab.DataDir + "/state.json"))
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

// A full reading of our rules ends by removing the chains that nothing uses, so one that stays shows that there was none.
var _ = It("The quick ADD and DEL do not read the nftables table", Label(lab.Nftables.Name), func() {
	node, network := NewNode(lab.Nftables), Pods(lab.Nftables, Exempting)
	first := Must(node.RunContainer("first", network))
	Expect(node.Sh("nft 'add chain inet cni_ip_masq unused; add rule inet cni_ip_masq unused counter'")).To(Succeed())
	web := Must(node.RunContainer("web", network))
	ExpectExempting(web)
	Expect(web.Del(network)).To(Succeed())
	Expect(node.Rules()).To(And(ContainSubstring("chain unused"), Not(ContainSubstring("web net=pods"))))

	By("a repeated ADD, which does read it")
	Expect(node.Plugin(first.Call("ADD", network)).Err()).To(Succeed())
	Expect(node.Rules()).NotTo(ContainSubstring("chain unused"))
})
