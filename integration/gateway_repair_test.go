package integration_test

import (
	"net"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	"ip-masq/integration/lab"
	"ip-masq/integration/lab/generate"
	"ip-masq/pkg/policy"
)

var _ = Describe("A gateway's paths", onGateways, func() {
	var f *fleet
	BeforeEach(func() { f = newFleet() })

	damages := []string{
		deleteDevices, deleteRoutingRules, flushRoutes, "nft flush ruleset", "ip nexthop flush", "nft flush chain inet cni_ip_masq_egress route",
		`for d in /sys/class/net/ipmasq*; do ip link set "${d##*/}" down; done`,
		`for d in /sys/class/net/ipmasq*v; do ip link set "${d##*/}" nomaster; done`, "nft delete table bridge cni_ip_masq_egress",
		`for d in /sys/class/net/ipmasq*; do ip addr flush dev "${d##*/}"; done`,
		`for d in /sys/class/net/ipmasq*; do ip -6 neigh del fe80::1 dev "${d##*/}" || :; done`,
		`for d in /proc/sys/net/ipv4/conf/ipmasq*; do echo 0 >"$d/src_valid_mark"; done`,
	}

	// g3 is a gateway and a sender, so it has every kind of object.
	DescribeTable("are missed by CHECK, and put back", slow, func(mend func()) {
		job, sender := must(f.g3.RunContainer("job", jobs())), must(f.w1.RunContainer("job", jobs()))
		for _, damage := range damages {
			By(damage)
			onEach(damage, f.g3)
			Expect(job.Check(jobs())).To(MatchError(ContainSubstring("run ip-masq sync")))
			mend()
			Expect(job.Check(jobs())).To(Succeed())
			expectFleetPolicy(job, f.g3)
			Expect(exitTo(sender, lab.Flow{To: tlsV6})).To(Equal(3))
		}
	},
		Entry("by sync", func() { Expect(f.g3.Tool("sync").Stdout).To(ContainSubstring("Repaired gateway paths")) }),
		Entry("by an ADD", func() { must(f.g3.RunContainer(strings.ReplaceAll(time.Now().Format("n150405.000"), ".", ""), jobs())) }),
	)

	It("are put back by sync --watch, also on a node with no network", slow, func() {
		job := must(f.w1.RunContainer("job", jobs()))
		for _, n := range []*lab.Node{f.w1, f.g3} {
			state := must(n.ReadFile(lab.DataDir + "/state.json"))
			watcher := must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
			Eventually(n.ReadFile).WithArguments(lab.DataDir+"/state.json").ShouldNot(Equal(state), "its first sync")
			repairs := func() int { return strings.Count(watcher.Output(), `place="gateway paths"`) }
			for _, damage := range []string{deleteDevices, deleteRoutingRules, "nft flush ruleset"} {
				before := repairs()
				onEach(damage, n)
				Eventually(repairs).Should(BeNumerically(">", before), damage)
				Eventually(exitTo).WithArguments(job, lab.Flow{To: tlsV4, Timeout: noAnswer}).Should(Equal(3), damage)
			}
			Eventually(func() string { return n.Tool("sync", "--dry-run").Stdout }).ShouldNot(ContainSubstring("repair"))
			Consistently(repairs, time.Second).Should(BeNumerically("<=", repairs()+1), "it is idle again")
		}
	})

	It("come and go with the gateway's address under sync --watch", func() {
		late := f.node("10.2.4.2")
		writePolicy(late, fleetPolicy("{address: 10.2.4.9}"))
		must(late.Start(lab.Command{Args: []string{late.Binary, "sync", "--watch"}}))
		Eventually(late.ReadFile).WithArguments(lab.DataDir + "/state.json").Should(ContainSubstring("lastGoodSync"))
		f.apply(fleetPolicy("{address: 10.2.4.9}"), f.w1)
		job := must(f.w1.RunContainer("job", jobs()))
		Expect(late.IP("addr add 10.2.4.9/24 dev eth0")).To(Succeed())
		Eventually(job.SeenAs).WithArguments(lab.Flow{To: sshV4, Timeout: noAnswer}).Should(Equal("10.2.4.2"))
		Expect(late.IP("addr del 10.2.4.9/24 dev eth0")).To(Succeed())
		Eventually(late.Leftovers).Should(BeEmpty())
	})

	It("outlast an ADD and a DEL while the node's address is away", func() {
		job := must(f.g3.RunContainer("job", jobs()))
		onEach("ip addr del 10.2.3.2/24 dev eth0", f.g3)
		Expect(must(f.g3.RunContainer("passing", jobs())).Del(jobs())).To(Succeed())
		onEach("ip addr add 10.2.3.2/24 dev eth0; ip route replace default via 10.2.3.1", f.g3)
		Eventually(exitTo).WithArguments(job, lab.Flow{To: sshV4, Timeout: noAnswer}).Should(BeElementOf(1, 2))
		Expect(exitTo(must(f.w1.RunContainer("job", jobs())), lab.Flow{To: tlsV4})).To(Equal(3))
	})

	It("leave no device of a trial that was killed, after the next DEL", func() {
		f.apply("{}", f.w1)
		other := must(f.w1.RunContainer("other", jobs()))
		onEach("ip link add ipmasq0 type vxlan id 1 dstport 8479", f.w1)
		Expect(f.w1.Plugin(lab.Call{Verb: "DEL", ContainerID: "killed", IfName: "eth0", Input: jobs().Input("ip-masq")}).Err()).To(Succeed())
		Expect(f.w1.Paths()).To(BeEmpty())
		Expect(other.SeenBy(sshV4)).To(Equal("10.1.1.2"))
	})

	It("end the flows that left directly after a flush", func() {
		job := must(f.g3.RunContainer("job", jobs()))
		onEach("nft flush ruleset; iptables-legacy -t nat -A POSTROUTING -j MASQUERADE", f.g3)
		keepalive := must(job.Dial(lab.Flow{Protocol: lab.UDP, To: sshV4}))
		DeferCleanup(keepalive.Close)
		Expect(must(keepalive.Ask()).Source.Addr().String()).To(Equal("10.2.3.2"))
		Expect(f.g3.Tool("sync").Err()).To(Succeed())
		Expect(exitOf(must(keepalive.Ask()).Source.Addr())).To(BeElementOf(1, 2))
	})

	It("survive the loss of the state, and nft's saving and loading", func() {
		job := must(f.g3.RunContainer("job", jobs()))
		open := must(job.Dial(lab.Flow{To: sshV4}))
		DeferCleanup(open.Close)
		first := must(open.Ask())
		onEach("(echo flush ruleset; nft list ruleset) >/run/saved; nft -f /run/saved", f.g3)
		Expect(job.Check(jobs())).To(Succeed())
		onEach("rm "+lab.DataDir+"/state.json", f.g3)
		Expect(job.Check(jobs())).To(Succeed())
		expectFleetPolicy(must(f.g3.RunContainer("next", jobs())), f.g3)
		Expect(open.Ask()).To(Equal(first))
	})

	It("are saved as rules that load at boot, when there is no tunnel and no uplink yet", func() {
		onEach("ip link add later up type veth; ip addr add 10.9.9.2/24 dev later; ip route add default via 10.9.9.1 metric 9", f.g3)
		f.apply(fleetPolicy(fixedNodes)+"  - {to: 10.9.9.2, interface: later, destinations: [198.18.0.0/24]}\n", f.g3)
		must(f.g3.RunContainer("job", jobs()))
		saved := must(f.g3.Run("nft", "list", "ruleset"))
		// Recent kernels load a hook on a missing device. Most refuse the whole file.
		Expect(saved).To(And(ContainSubstring(`"later"`), Not(MatchRegexp(`hook \w+ device`))))
		booted := newNode(lab.Nftables)
		Expect(booted.NFT("table inet admin {}\n" + saved)).To(Succeed())
		Expect(booted.Run("nft", "list", "tables")).To(ContainSubstring("inet admin"))
	})

	It("stay as they are for a running container until sync", func() {
		old := must(f.w1.RunContainer("old", jobs()))
		keepalive := must(old.Dial(lab.Flow{Protocol: lab.UDP, To: sshV4}))
		DeferCleanup(keepalive.Close)
		must(keepalive.Ask())
		edited := fleetPolicy(thirdNode)
		f.apply(edited, f.g3)
		writePolicy(f.w1, edited)
		Expect(exitTo(must(f.w1.RunContainer("new", jobs())), lab.Flow{To: sshV4})).To(Equal(3))
		Expect(exitTo(old, lab.Flow{To: sshV4})).To(BeElementOf(1, 2))
		Expect(old.Check(jobs())).To(Succeed())

		Expect(f.w1.Tool("sync").Stdout).To(Equal("Moved 1 attachment to the current policy.\n"))
		Expect(exitTo(old, lab.Flow{To: sshV4})).To(Equal(3))
		Expect(exitOf(must(keepalive.Ask()).Source.Addr())).To(Equal(3), "a flow does not cling to a path that is gone")
	})

	It("move to another port and mark", func() {
		job := must(f.w1.RunContainer("job", jobs()))
		f.apply(fleetPolicy(fixedNodes) + "gatewayPort: 4790\ngatewayMark: 0x0f0f0000")
		expectFleetPolicy(job, f.w1)
		Expect(job.Check(jobs())).To(Succeed())
		Expect(f.w1.Run("sh", "-c", "ip -d link; ip rule")).To(And(ContainSubstring("dstport 4790"), Not(ContainSubstring("8479")), Not(ContainSubstring("0x103f"))))
	})

	DescribeTable("go with their last user, and take nothing of others'", func(leave func(*lab.Container)) {
		onEach(`ip link add ipmasq-mine type vxlan id 7 dstport 4789; ip link set ipmasq-mine name vx0 up
			ip rule add pref 103 iif eth0 lookup main; ip rule add pref 104 fwmark 0x100/0xf00 lookup 7 protocol kernel
			ip nexthop add id 7 dev vx0; ip route add default nhid 7 table 7`, f.w1)
		const everything = "ip -br link show type vxlan; ip -4 rule; ip -6 rule; ip nexthop; ip route show table all | grep 'table [0-9]'; cat /proc/sys/net/ipv4/conf/all/* /proc/sys/net/ipv4/conf/eth0/*"
		before := must(f.w1.Run("sh", "-c", everything))
		first, last := must(f.w1.RunContainer("first", jobs())), must(f.w1.RunContainer("last", jobs()))
		Expect(first.Del(jobs())).To(Succeed())
		expectFleetPolicy(last, f.w1)
		leave(last)
		Expect(f.w1.Run("sh", "-c", everything)).To(Equal(before))
		Expect(f.w1.Rules()).NotTo(ContainSubstring("egress"))
	},
		Entry("at its DEL", func(c *lab.Container) { Expect(c.Del(jobs())).To(Succeed()) }),
		Entry("at GC", func(*lab.Container) { Expect(f.w1.Plugin(lab.GC(jobs())).Err()).To(Succeed()) }),
		Entry("when it is swept", func(c *lab.Container) {
			Expect(c.Kill()).To(Succeed())
			Expect(f.w1.Tool("gc").Err()).To(Succeed())
		}),
		Entry("at its DEL after a flush and the loss of the state", func(c *lab.Container) {
			onEach("nft flush ruleset; rm "+lab.DataDir+"/state.json", f.w1)
			Expect(c.Del(jobs())).To(Succeed())
		}),
		Entry("when the policy has no gateway any more, and then no hook is left either", func(c *lab.Container) {
			f.apply("{}", f.w1)
			Expect(c.SeenBy(sshV4)).To(Equal("10.1.1.2"))
			f.apply("{}", f.g3)
			Expect(must(f.g3.RunContainer("job", jobs())).SeenBy(sshV6)).To(Equal("2001:db8:2:4::2"))
			Expect(f.g3.Paths()).To(BeEmpty())
			Expect(f.w1.Rules()).NotTo(Or(ContainSubstring("hook prerouting"), ContainSubstring("hook forward")))
		}),
	)

	It("go from a gateway with no conflist at uninstall, and when it is one no more", func() {
		Expect(f.g1.Tool("sync").Stdout).To(Equal("This node is a gateway of: fixed.\n"))
		Expect(f.g1.Tool("uninstall", "--dry-run").Stdout).To(ContainSubstring("gateway's devices"))
		Expect(f.g1.Paths()).NotTo(BeEmpty())
		Expect(f.g1.Tool("uninstall").Err()).To(Succeed())
		Expect(f.g1.Leftovers()).To(BeEmpty())

		f.apply(fleetPolicy(thirdNode), f.g2)
		Expect(f.g2.Leftovers()).To(BeEmpty())
	})

	It("come with the first sync on a gateway whose conflist has had no container", func() {
		g := f.node("10.2.4.2")
		Expect(g.WriteFile("/etc/cni/elsewhere/p.yaml", fleetPolicy("{address: 10.2.4.2}"))).To(Succeed())
		network := lab.NewNetwork("jobs", lab.Bridge("nomad", "172.26.64.0/20"), lab.Config{"type": "ip-masq", "configPaths": "/etc/cni/elsewhere"})
		Expect(g.WriteFile("/etc/cni/net.d/10-jobs.conflist", network.JSON())).To(Succeed())
		Expect(g.Tool("sync").Err()).To(Succeed())
		f.apply(fleetPolicy("{address: 10.2.4.2}"), f.w1)
		Expect(must(f.w1.RunContainer("job", jobs())).SeenBy(sshV4)).To(Equal("10.2.4.2"))
		Expect(g.Tool("uninstall").Err()).To(Succeed())
		Expect(g.Leftovers()).To(BeEmpty())
	})

	It("outlast a bad edit on a gateway", func() {
		job := must(f.w1.RunContainer("job", jobs()))
		onEach("nft flush ruleset", f.g3)
		writePolicy(f.g3, strings.Replace(fleetPolicy(fixedNodes), "gateway: other", "gateway: another", 1))
		Expect(f.g3.Tool("sync").Err()).To(MatchError(ContainSubstring(`site.yaml:8: snat names the unknown gateway "another"`)))
		Expect(exitTo(job, lab.Flow{To: tlsV4})).To(Equal(3))
	})

	It("belong to one dataDir", func() {
		job := must(f.w1.RunContainer("job", jobs()))
		second := lab.NewNetwork("second", lab.Bridge("cni1", subnetV4), lab.Config{"type": "ip-masq", "dataDir": "/var/lib/cni/second"})
		Expect(must(f.w1.NewContainer("other")).Add(second)).To(MatchError(ContainSubstring("another dataDir")))
		Expect(f.w1.Tool("sync", "--data-dir", "/var/lib/cni/second").Err()).To(Succeed())
		expectFleetPolicy(job, f.w1)
	})

	DescribeTable("are refused, with nothing changed, for", func(prepare func(), want string) {
		const byWorkload = "gateways: [{name: fixed, from: 10.1.0.0/16, nodes: [" + fixedNodes + "]}]\nworkloads: [{match: {USES: it}, snat: {gateway: fixed}}]\n"
		writePolicy(f.w1, byWorkload)
		prepare()
		user := must(f.w1.NewContainer("user")).Arg("USES", "it")
		before := must(f.w1.Paths())
		Expect(user.Add(jobs())).To(MatchError(ContainSubstring(want)))
		Expect(f.w1.Leftovers()).To(Equal(before))
		Expect(must(f.w1.RunContainer("bystander", jobs())).SeenBy(sshV4)).To(Equal("10.1.1.2"))
	},
		Entry("a port that a device has", func() { onEach("ip link add vx0 type vxlan id 7 dstport 8479", f.w1) }, "the device vx0 has that UDP port"),
		Entry("a port that a program has", func() { Expect(f.w1.Listen(8479)).To(Succeed()) }, "gatewayPort 8479 cannot work on this node: another program"),
		Entry("a mark that a routing rule has", func() { onEach("ip rule add fwmark 0x10/0xf0 lookup 7", f.w1) }, "fwmark 0x10/0xf0"),
		Entry("a node that is not in from", func() { onEach("sed -i s/10.1.0.0/10.7.0.0/ "+lab.PolicyDir+"/site.yaml", f.w1) }, "none of its addresses is in the gateway's from"),
		Entry("iptables", func() { onEach("echo 'backend: iptables' >>"+lab.PolicyDir+"/site.yaml", f.w1) }, "needs the nftables back end"),
	)

	It("stay on their port when an edit names one that is taken", func() {
		job := must(f.w1.RunContainer("job", jobs()))
		for _, n := range []*lab.Node{f.w1, f.g3} {
			Expect(n.Do(func() error {
				squatter, err := net.ListenPacket("udp4", ":4790")
				DeferCleanup(squatter.Close)
				return err
			})).To(Succeed())
			writePolicy(n, fleetPolicy(fixedNodes)+"gatewayPort: 4790")
			Expect(n.Tool("sync").Err()).To(MatchError(ContainSubstring("gatewayPort 4790 cannot work")))
		}
		expectFleetPolicy(job, f.w1)
	})
})

// secondDefaults gives a lab node a default route by its second uplink, which it does not prefer.
const secondDefaults = `ip route add default via 198.51.100.254 dev ens1 onlink metric 2000
	ip -6 route add default via fe80::1 dev ens1 metric 2000`

var _ = Describe("An snat entry's interface", onGateways, func() {
	const settings = `{"snat": [{"to": "` + lab.SecondV4 + `", "interface": "ens1", "protocol": "tcp", "ports": 22},
		{"to": "` + lab.SecondV6 + `", "interface": "ens1", "protocol": "tcp", "ports": 22}]}`
	var node *lab.Node
	var web *lab.Container
	var byFirst func() int
	BeforeEach(func() {
		node = newNode(lab.Nftables)
		onEach(secondDefaults, node)
		web, byFirst = must(node.RunContainer("web", pods(lab.Nftables, settings))), count(node.Outside, "iifname wan0 tcp dport 22")
	})
	expectSecond := func() {
		GinkgoHelper()
		Expect(web.SeenBy(sshV4)).To(Equal(lab.SecondV4))
		Expect(web.SeenBy(sshV6)).To(Equal(lab.SecondV6))
		Expect(web.SeenBy(serverV4)).To(Equal(lab.NodeV4))
		Expect(byFirst()).To(BeZero())
	}

	It("sends its connections by that uplink, whichever table or form its default route has", func() {
		expectSecond()
		for _, routes := range []string{
			"ip route del default dev ens1; ip route add default via 198.51.100.254 dev ens1 onlink table 7",
			"ip route flush table 7; ip route add default metric 9 nexthop via 192.0.2.254 dev eth0 onlink nexthop via 198.51.100.254 dev ens1 onlink",
		} {
			onEach(routes, node)
			Expect(node.Tool("sync").Err()).To(Succeed())
			expectSecond()
		}
		Expect(web.Del(pods(lab.Nftables, settings))).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("refuses them while the link is down, and sync brings the way back", func() {
		onEach("ip link set ens1 down", node)
		Expect(web.Check(pods(lab.Nftables, settings))).To(Succeed(), "the container is not at fault")
		Expect(web.SeenBy(sshV4)).Error().To(HaveOccurred())
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("ens1 has no IPv4 default route"))
		onEach(`ip link set ens1 up; ip addr add `+lab.SecondV6+` dev ens1
			for via in 198.51.100.254 fe80::1; do ip neigh replace $via lladdr 02:00:00:00:00:04 dev ens1; done
			`+secondDefaults, node)
		Expect(node.Tool("sync").Stdout).To(ContainSubstring("Repaired gateway paths"))
		expectSecond()
	})

	It("passes strict rp_filter with doctor's remedy", func() {
		Expect(node.Sysctl("ipv4/conf/all/rp_filter", "1")).To(Succeed())
		Expect(web.SeenAs(lab.Flow{To: sshV4, Timeout: noAnswer})).Error().To(HaveOccurred())
		applyRemedies(node, "gateways")
		expectSecond()
	})

	It("must exist", func() {
		Expect(must(node.NewContainer("other")).Add(otherPods(lab.Nftables, strings.ReplaceAll(settings, "ens1", "ens9")))).
			To(MatchError(ContainSubstring("interface ens9 cannot work on this node: there is no such interface")))
	})
})

var _ = It("Random policies with gateways and interfaces: packets agree with policy.Decide", onGateways, slow, func() {
	node, gateway := newNode(lab.Nftables), newNode(lab.Nftables)
	Expect(node.Join("lan0", gateway.Host, "lan0")).To(Succeed())
	onEach(generate.MarkScript()+"; ip addr add "+generate.SenderAddress+"/24 dev lan0; "+secondDefaults, node)
	onEach("ip addr add "+generate.GatewayAddress+"/24 dev lan0; sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1", gateway)
	for _, port := range generate.Ports {
		Expect(gateway.Outside.Listen(port)).To(Succeed())
	}
	verdicts, bySecond := map[string]int{}, count(node.Outside, "iifname wan1 meta l4proto { tcp, udp }")
	rapid.Check(GinkgoTB(), func(t *rapid.T) {
		g := NewWithT(t)
		c := generate.DrawDiverting(t)
		writePolicy(gateway, c.Settings.JSON())
		g.Expect(gateway.Tool("sync").Err()).To(Succeed(), "%s", c)
		web, network, err := c.Run(node, lab.Nftables, "web")
		defer func() { g.Expect(web.Del(network)).To(Succeed()) }()
		g.Expect(err).NotTo(HaveOccurred(), "%s", c)
		g.Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed(), "%s", c)
		for range 40 {
			trip := c.DrawTrip(t, web)
			var before int
			if trip.Decision.Interface != "" {
				verdicts["interface"]++
				before = bySecond()
			}
			g.Expect(web.SeenAs(trip.Flow)).To(Equal(trip.Source), "%+v with %s", trip, c)
			if trip.Decision.Interface != "" {
				g.Expect(bySecond()).To(BeNumerically(">", before), "%+v with %s", trip, c)
			}
			verdicts[string(trip.Decision.Verdict)]++
		}
	})
	Expect(verdicts).To(And(HaveKeyWithValue(string(policy.Gateway), BeNumerically(">", 50)), HaveKeyWithValue("interface", BeNumerically(">", 5))))
	Expect(node.Leftovers()).To(BeEmpty())
})
