package gateways_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// reload is a firewall's, which masquerades all and knows nothing of us.
const reload = `nft 'flush ruleset; table inet admin { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }'`

// writeConflist lets ADD see which plugins come after it.
func writeConflist(n *lab.Node, network lab.Network) {
	GinkgoHelper()
	Expect(n.WriteFile("/etc/cni/net.d/10-jobs.conflist", network.JSON())).To(Succeed())
}

var _ = Describe("While netfilter has lost our rules,", OnGateways, func() {
	var p *pair
	BeforeEach(func() { p = newPair() })

	DescribeTable("chosen connections wait for the repair, and the others go on", func(damage string) {
		writeConflist(p.sender, Jobs())
		job, own := p.start(onePolicy(firstNode, ""))
		leaks := p.countLeaks()
		for n, c := range map[*lab.Node]*lab.Container{p.sender: job, p.gateway: own} {
			streams, datagrams := hold(c, lab.TCP), hold(c, lab.UDP)
			Expect(c.Listen(22)).To(Succeed())
			OnEach(damage, n)
			for _, conn := range datagrams {
				Must(conn.Write([]byte("?")))
			}
			expectNoWay(c.Host, SSHV4, SSHV6)
			Expect(c.SeenBy(ServerV4)).To(Equal(n.Name))
			Expect(c.SeenBy(ServerV6)).To(HavePrefix("2001:db8:2:"))
			Expect(n.Probe(lab.Flow{To: c.V4() + ":22"})).To(HaveField("By", c.Name))

			Expect(n.Tool("sync").Err()).To(Succeed())
			expectSeenAs(c, exitV4, exitV6)
			for _, conn := range append(streams, datagrams...) {
				Expect(ExitOf(Must(conn.Ask()).Source.Addr())).To(Equal(1))
			}
		}
		Expect(leaks()).To(BeZero())
	},
		Entry("after a firewall's reload", reload),
		Entry("with the containers' table deleted", strings.Replace(reload, "flush ruleset", "delete table inet cni_ip_masq", 1)),
		Entry("with the paths' table deleted", "nft delete table inet cni_ip_masq_egress"),
	)

	It("a container that saved rules know nothing of is held too", func() {
		job, _ := p.start(onePolicy(firstNode, ""))
		OnEach("(echo flush ruleset; nft list ruleset) >/run/saved", p.sender)
		later, leaks := Must(p.sender.RunContainer("later", Jobs())), p.countLeaks()
		OnEach("nft -f /run/saved; "+strings.Replace(reload, "flush ruleset; ", "", 1), p.sender)
		expectNoWay(later.Host, SSHV4, SSHV6)
		expectSeenAs(job, exitV4, exitV6)
		Expect(leaks()).To(BeZero())
	})

	It("each container is held by its own policy, exemptions and uplinks too", func() {
		p.addSecondLink(p.sender)
		OnEach("ip route add default via 10.9.1.1 metric 2000", p.sender)
		WritePolicy(p.sender, `nonMasqueradeCIDRs: [10.244.9.0/24]
workloads:
- {match: {USES: all}, snat: {interface: eth1}}
- {match: {USES: some}, snat: {interface: eth1, destinations: 198.51.100.0/28}}`)
		containers := map[string]*lab.Container{}
		for _, uses := range []string{"all", "some", "none"} {
			containers[uses] = Must(p.sender.NewContainer(uses)).Arg("USES", uses)
			Expect(containers[uses].Add(Jobs())).To(Succeed())
		}
		OnEach(reload, p.sender)
		const near, far, exempt = SSHV4, "198.51.100.77:22", "10.244.9.9:22"
		expectNoWay(containers["all"].Host, near, far, SSHV6)
		expectNoWay(containers["some"].Host, near)
		for uses, to := range map[string]string{"all": exempt, "some": far, "none": near} {
			Expect(containers[uses].SeenBy(to)).To(Equal("10.1.1.2"), uses)
		}
	})

	It("a gateway forwards nothing of its senders', whatever its rp_filter", func() {
		job, _ := p.start(onePolicy(firstNode, ""))
		arrived := Count(p.Router, "th dport 22")
		OnEach("sysctl -w net.ipv4.conf.all.rp_filter=2; "+reload, p.gateway)
		expectNoWay(job.Host, SSHV4, SSHV6)
		Expect(arrived()).To(BeZero())
	})

	DescribeTable("a container is held beside the bandwidth plugin", func(order ...int) {
		plugins := []lab.Config{lab.Bridge("nomad", "172.26.64.0/20", "fd00:a::/64"), {"type": "ip-masq"}, {"type": "bandwidth", "egressRate": 1e9, "egressBurst": 1e7}}
		network := lab.NewNetwork("jobs", plugins[0], plugins[order[0]], plugins[order[1]])
		writeConflist(p.sender, network)
		WritePolicy(p.sender, onePolicy(firstNode, ""))
		WritePolicy(p.gateway, onePolicy(firstNode, ""))
		Expect(p.gateway.Tool("sync").Err()).To(Succeed())
		job, leaks := Must(p.sender.RunContainer("job", network)), p.countLeaks()
		expectSeenAs(job, exitV4, exitV6)
		OnEach(reload, p.sender)
		expectNoWay(job.Host, SSHV4, SSHV6)
		Expect(leaks()).To(BeZero())
	}, Entry("that comes before us", 2, 1), Entry("that comes after us", 1, 2))

	It("what leaves directly for want of a kill switch is ended by the repair, which brings that back too", func() {
		writeConflist(p.sender, Jobs())
		job, _ := p.start(onePolicy(firstNode, ""))
		OnEach(reload+`; for veth in /sys/class/net/veth*; do tc qdisc del dev "${veth##*/}" clsact; done`, p.sender)
		keepalive := Must(job.Dial(lab.Flow{Protocol: lab.UDP, To: SSHV4}))
		DeferCleanup(keepalive.Close)
		Expect(Must(keepalive.Ask()).Source.Addr().String()).To(Equal("10.1.1.2"))
		Expect(p.sender.Tool("sync").Err()).To(Succeed())
		Expect(ExitOf(Must(keepalive.Ask()).Source.Addr())).To(Equal(1))
		OnEach(reload, p.sender)
		expectNoWay(job.Host, SSHV4, SSHV6)
	})
})

var _ = DescribeTable("A kill switch's tag comes and goes with a running container's policy, and no other program sees it", OnGateways, func(hasConflist bool) {
	p := newPair()
	if hasConflist {
		writeConflist(p.sender, Jobs())
	}
	job, _ := p.start("{}")
	apply := func(policy string) {
		GinkgoHelper()
		for _, n := range []*lab.Node{p.gateway, p.sender} {
			WritePolicy(n, policy)
			Expect(n.Tool("sync").Err()).To(Succeed())
		}
	}
	apply(onePolicy(firstNode, ""))
	OnEach(`nft 'table inet other { chain pre { type filter hook prerouting priority raw; iifname nomad meta mark != 0 drop; }; }'`, p.sender)
	expectSeenAs(job, exitV4, exitV6)

	apply(strings.ReplaceAll(onePolicy(firstNode, ""), "[22]", "[443]"))
	OnEach(reload, p.sender)
	expectNoWay(job.Host, TLSV4, TLSV6)
	Expect(job.SeenBy(SSHV4)).To(Equal("10.1.1.2"))

	apply("{}")
	tagged := Count(p.sender.Host, "meta mark != 0")
	Expect(job.SeenBy(TLSV4)).To(Equal("10.1.1.2"))
	Expect(tagged()).To(BeZero())
}, Entry("in a qdisc, where the conflist shows that no plugin follows", true), Entry("by tcx, where nothing does", false))

var _ = It("sync --dry-run lists the open connections that a change must end", OnGateways, func() {
	f := NewFleet()
	job := Must(f.W1.RunContainer("job", Jobs()))
	Eventually(exitsInUse).WithArguments(job, NoAnswer).Should(HaveLen(4))
	byExit := map[int][]*lab.Conn{}
	for _, to := range servers(48) {
		conn := Must(job.Dial(lab.Flow{To: to}))
		DeferCleanup(conn.Close)
		exit := ExitOf(Must(conn.Ask()).Source.Addr())
		byExit[exit] = append(byExit[exit], conn)
	}
	Expect(f.W1.Tool("sync", "--dry-run").Stdout).NotTo(ContainSubstring("Would end"))

	for _, n := range []*lab.Node{f.W1, f.G2} {
		WritePolicy(n, FleetPolicy(firstNode))
		Expect(strings.Count(n.Tool("sync", "--dry-run").Stdout, "\n  tcp ")).To(Equal(len(byExit[2])), n.Name)
	}
	listed := f.W1.Tool("sync", "--dry-run").Stdout
	for _, conn := range byExit[2] {
		Expect(listed).To(ContainSubstring("tcp %s to %s\n", conn.LocalAddr(), conn.RemoteAddr()))
		Must(conn.Ask())
	}
	Expect(f.W1.Tool("sync").Err()).To(Succeed())
	for _, conn := range byExit[1] {
		Must(conn.Ask())
	}
})
