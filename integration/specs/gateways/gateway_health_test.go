package gateways_test

import (
	"fmt"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func otherChain(hook, rules string) string {
	return fmt.Sprintf(`nft 'table inet wall { chain c { type filter hook %s priority 10; %s; }; }'`, hook, rules)
}

const removeWall = "nft delete table inet wall"

var _ = Describe("A gateway's health:", OnGateways, func() {
	var f *Fleet
	var job *lab.Container
	awaitExits := func(exits ...string) {
		GinkgoHelper()
		Eventually(exitsInUse, 2*time.Minute).WithArguments(job, NoAnswer).Should(ConsistOf(exits))
	}
	all := []string{"v4:1", "v4:2", "v6:1", "v6:2"}
	BeforeEach(func() {
		f = NewFleet()
		job = Must(f.W1.RunContainer("job", Jobs()))
		awaitExits(all...)
	})
	watch := func(n *lab.Node) *lab.Process {
		return Must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
	}

	DescribeTable("under sync --watch it is not used in a family that it cannot forward, and doctor says why", Slow, func(harm, cure, why string, left ...string) {
		OnEach(harm, f.G1)
		watcher := watch(f.G1)
		// Unlike exitsInUse, this goes on to the other family after a failure.
		Eventually(func() ([]string, error) {
			_, _ = job.Probe(lab.Flow{To: SSHV6, Timeout: NoAnswer})
			return exitsInUse(job, NoAnswer)
		}, 2*time.Minute).Should(ConsistOf(left))
		Eventually(watcher.Output).Should(ContainSubstring("this node cannot forward"))
		Eventually(Diagnose).WithArguments(f.G1).Should(ContainElement(And(
			BeFinding("fault", "gateways", "so senders avoid it"), HaveField("Message", ContainSubstring(why)))))

		OnEach(cure, f.G1)
		awaitExits(all...)
		Eventually(watcher.Output).Should(ContainSubstring("forwards again"))
	},
		Entry("a zone that rejects", otherChain("forward", "ct state established accept; reject with icmpx admin-prohibited"), removeWall,
			"is dropped by reject in table inet wall", "v4:2", "v6:2"),
		Entry("a rule against IPv6 replies", otherChain("forward", "meta nfproto ipv6 ct direction reply drop"), removeWall,
			"its reply is dropped by", "v4:1", "v4:2", "v6:2"),
		Entry("IPv4 forwarding off", "sysctl -w net.ipv4.ip_forward=0", "sysctl -w net.ipv4.ip_forward=1", "forwarding is off", "v4:2", "v6:1", "v6:2"),
	)

	It("stays in use behind a firewall that lets out only the real servers, and its traces leave no mark", Slow, func() {
		f.Apply(FleetPolicy(FixedNodes)+"flowLog: /run/flows.log", f.G1)
		OnEach(otherChain("forward", "ct state established accept; ip daddr 198.51.100.0/24 accept; ip6 daddr 2001:db8:5::/48 accept; reject"), f.G1)
		OnEach(`nft add table inet seen; nft 'add chain inet seen c { type filter hook forward priority 0; }'
			nft add rule inet seen c ip ttl 1 ip saddr 198.51.100.0/24 counter`, f.G1)
		strays := Count(f.Router, "ip ttl <= 2")
		watcher := watch(f.G1)
		tracedReplies := func() (n int) {
			_, after, _ := strings.Cut(Must(f.G1.Run("nft", "list", "table", "inet", "seen")), "counter packets ")
			Must(fmt.Sscan(after, &n))
			return n
		}
		Eventually(func() int {
			awaitExits(all...)
			return tracedReplies()
		}, 2*time.Minute).Should(BeNumerically(">=", 2))
		Expect(watcher.Output()).NotTo(ContainSubstring("cannot"))
		Expect(strays()).To(BeZero())

		OnEach(removeWall, f.G1)
		Expect(Complaints(f.G1)).To(BeEmpty())
		Expect(ExitTo(job, lab.Flow{To: SSHV4})).NotTo(BeZero())
		Expect(f.G1.ReadFile("/run/flows.log")).To(And(ContainSubstring("198.51.100."), Not(ContainSubstring("203.0.113.254"))))
	})

	It("goes on serving where it may not trace, and says so", func() {
		watcher := Must(f.G1.Start(lab.Command{Args: []string{"setpriv", "--bounding-set=-sys_admin,-bpf", f.G1.Binary, "sync", "--watch"}}))
		Eventually(watcher.Output, time.Minute).Should(ContainSubstring("cannot tell whether this node forwards"))
		awaitExits(all...)
	})

	It("doctor can send each of its packets on each node", func() {
		// One trace's end must not take the table of another that is starting.
		for _, n := range slices.Repeat(f.All, 3) {
			Expect(Diagnose(n)).To(ContainElement(BeFinding("ok", "gateways", "the routes and rules are in place")), n.Name)
		}
	})

	DescribeTable("doctor finds where a chosen packet or its reply is lost, and its remedy cures that", func(onGateway bool, harm, to, why string) {
		n := f.W1
		if onGateway {
			n = f.G3
		}
		Expect(Complaints(n)).To(BeEmpty())
		OnEach(harm, n)
		Expect(job.SeenAs(lab.Flow{To: to, Timeout: NoAnswer})).Error().To(HaveOccurred())
		OnEach(ExpectComplaint(n, "warning", "gateways", why).Remedy, n)
		Eventually(ExitTo, time.Minute).WithArguments(job, lab.Flow{To: to, Timeout: NoAnswer}).Should(Equal(3))
	},
		Entry("the gateway's port", true, otherChain("input", "ip saddr 10.1.0.0/16 ct state new accept; ip saddr 10.1.0.0/16 drop"), TLSV4,
			"UDP from 10.1.1.2 to 10.2.3.2:8479 is dropped"),
		Entry("the sender's port", false, "iptables -A INPUT -s 10.2.3.2 -j DROP", TLSV6, "UDP from 10.2.3.2 to 10.1.1.2:8479 is dropped"),
		Entry("the port on the way out", false, otherChain("output", "ip daddr 10.2.3.2 drop"), TLSV4, "UDP from 10.1.1.2 to 10.2.3.2:8479 is dropped"),
		Entry("replies on the gateway", true, "ip6tables -A FORWARD -i eth0 -j REJECT", TLSV6, "its reply is dropped by -A FORWARD -i eth0"),
		Entry("replies on the sender", false, "iptables -A FORWARD -o nomad -j DROP", TLSV4, "its reply is dropped by -A FORWARD -o nomad"),
		Entry("a policy in iptables-legacy", NeedsRealIptables, true, "iptables-legacy -P FORWARD DROP", TLSV4, "in the forward hook, by iptables-legacy"),
		Entry("NOTRACK on the gateway's uplink", true, "iptables -t raw -A PREROUTING -i eth0 -d 203.0.113.3 -j CT --notrack", TLSV4, "kept out of conntrack"),
	)

	It("doctor and trace see another program's routing rule take a chosen packet", func() {
		OnEach("ip route add default via 10.1.1.1 table 51820; ip rule add pref 1 iif nomad lookup 51820", f.W1)
		Expect(job.SeenAs(lab.Flow{To: TLSV4, Timeout: NoAnswer})).Error().To(HaveOccurred())
		ExpectComplaint(f.W1, "fault", "gateways", "which takes the gateway other, is routed to eth0 instead")
		Expect(f.W1.Tool("trace", "job", TLSV4).Code).To(Equal(1))
	})
})

var _ = DescribeTable("doctor follows a connection that takes an interface, and its remedy opens the way", OnGateways, func(rules, why string) {
	node := NewNode(lab.Nftables)
	OnEach(secondDefaults, node)
	web := Must(node.RunContainer("web", Pods(lab.Nftables, `{"snat": [{"interface": "ens1"}]}`)))
	Expect(Complaints(node)).NotTo(ContainElement(HaveField("Check", "gateways")))
	OnEach(otherChain("forward", rules), node)
	sources := map[string]string{ElsewhereV4: lab.SecondV4, ElsewhereV6: lab.SecondV6}
	for to := range sources {
		Expect(web.SeenAs(lab.Flow{To: to, Timeout: NoAnswer})).Error().To(HaveOccurred())
	}
	Expect(Diagnose(node)).To(ContainElement(BeFinding("warning", "gateways", "which takes the interface ens1, "+why)))
	applyRemedies(node, "gateways")
	ExpectSources(web, sources)
},
	Entry("on its way out", "oifname ens1 drop", "is dropped by"),
	Entry("on its way back", "iifname ens1 drop", "gets out, but its reply is dropped by"),
)
