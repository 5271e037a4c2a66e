package diagnosis_test

import (
	"errors"
	"net"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// nativeForward returns a command that makes another program's forward chain.
func nativeForward(body string) string {
	return `nft 'table inet wall { chain through { type filter hook forward priority 0; ` + body + `; }; }'`
}

func nativeRaw(rules string) string {
	return `nft 'table inet fast { chain in { type filter hook prerouting priority raw; ` + rules + `; }; }'`
}

// advertiseRouter has the outside offer itself as the node's IPv6 default router.
func advertiseRouter(node *lab.Node) {
	GinkgoHelper()
	Expect(node.Outside.Do(func() error {
		link, err := net.InterfaceByName("wan0")
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		onLink := func(addr string) *unix.SockaddrInet6 {
			return &unix.SockaddrInet6{Addr: [16]byte(net.ParseIP(addr)), ZoneId: uint32(link.Index)}
		}
		const routerAdvertisement, lifetimeIn256Seconds = 134, 7
		message := [16]byte{0: routerAdvertisement, 6: lifetimeIn256Seconds}
		return errors.Join(
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255),
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1),
			unix.Bind(fd, onLink("fe80::1")), unix.Sendto(fd, message[:], 0, onLink("ff02::1")))
	})).To(Succeed())
}

var _ = Describe("doctor", Label(lab.Nftables.Name), func() {
	var c *clinic
	BeforeEach(func() { c = newClinic(lab.Nftables, clinicNetwork(lab.Nftables, Exempting)) })
	expectNoAnswer := func(to string) {
		GinkgoHelper()
		Expect(c.web.Probe(lab.Flow{To: to, Timeout: 200 * time.Millisecond})).Error().To(HaveOccurred())
	}

	DescribeTable("turns forwarding back on", func(setting, to, words string) {
		Expect(c.Sysctl(setting, "0")).To(Succeed())
		expectNoAnswer(to)
		c.cure("warning", "forwarding", words)
		ExpectExempting(c.web)
	},
		Entry("for IPv4", "ipv4/ip_forward", ElsewhereV4, "IPv4 forwarding is off,"),
		Entry("for the bridge", "ipv4/conf/cni0/forwarding", ElsewhereV4, "what comes in by cni0"),
		Entry("for the uplink", "ipv4/conf/eth0/forwarding", ElsewhereV4, "what comes in by eth0"),
		Entry("for IPv6", "ipv6/conf/all/forwarding", ElsewhereV6, "IPv6 forwarding is off"),
	)

	It("keeps the route that a router advertised", func() {
		route := func() (string, error) { return c.Run("ip", "-6", "route", "show", "default") }
		learn := func() {
			GinkgoHelper()
			c.sh("sysctl -w net.ipv6.conf.all.forwarding=0 net.ipv6.conf.eth0.accept_ra=1")
			advertiseRouter(c.Node)
			Eventually(route).Should(ContainSubstring("proto ra"))
		}
		c.sh("ip -6 route del default")
		learn()
		c.sh("sysctl -w net.ipv6.conf.all.forwarding=1")
		Expect(route()).To(BeEmpty(), "the switch alone costs the route")

		learn()
		c.cure("warning", "forwarding", "IPv6 forwarding is off")
		Expect(route()).To(ContainSubstring("proto ra"))
		Expect(c.ReadFile("/proc/sys/net/ipv6/conf/cni0/accept_ra")).NotTo(Equal("2\n"))
		ExpectExempting(c.web)
	})

	DescribeTable("opens a forward chain that lets nothing out", func(rules, to, words string) {
		c.sh(rules)
		expectNoAnswer(to)
		c.cure("warning", "filter", words)
		ExpectExempting(c.web)
	},
		Entry("a policy", "iptables -P FORWARD DROP", ElsewhereV4, "the policy of chain FORWARD in table ip filter"),
		Entry("a policy for IPv6, in iptables-legacy", NeedsRealIptables, "ip6tables-legacy -P FORWARD DROP", ElsewhereV6, "in the forward hook, by iptables-legacy"),
		Entry("Docker's", `iptables -P FORWARD DROP; iptables -N DOCKER-USER; iptables -A DOCKER-USER -j RETURN; iptables -A FORWARD -j DOCKER-USER
			iptables -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; iptables -A FORWARD -i docker0 -j ACCEPT`, ElsewhereV4, "the policy of chain FORWARD"),
		Entry("a last rule", "iptables -A FORWARD -i wg0 -j ACCEPT; iptables -A FORWARD -j REJECT", ElsewhereV4, "is dropped by -A FORWARD -j REJECT"),
		Entry("a policy after a rule for one protocol", "iptables -P FORWARD DROP; iptables -A FORWARD -p icmp -j ACCEPT", ElsewhereV4, "a trace from"),
		Entry("the same in iptables-legacy", NeedsRealIptables, Slow, "iptables-legacy -P FORWARD DROP; iptables-legacy -A FORWARD -p icmp -j ACCEPT", ElsewhereV4, "a trace from"),
		Entry("a last rule in iptables-legacy", NeedsRealIptables, Slow, "iptables-legacy -A FORWARD -i wg0 -j ACCEPT; iptables-legacy -A FORWARD -j REJECT", ElsewhereV4, "iptables-legacy"),
		Entry("a policy in nftables", nativeForward("policy drop; ct state established accept"), ElsewhereV6, "the policy of chain through"),
		Entry("a last rule in nftables", nativeForward("tcp dport { 22, 25 } accept; reject"), ElsewhereV4, "a trace from"),
	)

	DescribeTable("is content with a forward chain that lets containers out", func(rules string) {
		c.sh(rules)
		ExpectExempting(c.web)
		c.expectContent()
	},
		Entry("by their link", "iptables -P FORWARD DROP; iptables -A FORWARD -i cni+ -j ACCEPT; iptables -A FORWARD -o cni+ -j ACCEPT"),
		Entry("by a set", nativeForward(`policy drop; ct state established accept; iifname { "cni0", "cni1" } accept`)),
		Entry("by a verdict map", nativeForward(`ct state established accept; iifname vmap { "cni0" : accept }; drop`)),
		Entry("by being dormant", nativeForward("policy drop")+"; nft 'add table inet wall { flags dormant; }'"),
	)

	It("finds Docker's policy where it can send no trace, and says what it has not checked", func() {
		c.sh("iptables -P FORWARD DROP; iptables -A FORWARD -i docker0 -j ACCEPT")
		var found Diagnosis
		Expect(c.diagnoseWithoutTrace()).To(ContainElement(BeFinding("warning", "filter", "no rule lets"), &found))
		c.paste(found, "")
		ExpectExempting(c.web)
		Expect(c.diagnoseWithoutTrace()).To(ContainElements(BeFinding("ok", "filter", "not checked"), BeFinding("ok", "replies", "not checked")))
	})

	It("leaves be a rule that shuts one container in", func() {
		jailed := Must(c.RunContainer("jailed", c.network))
		c.sh("iptables -A FORWARD -s " + jailed.V4() + " -j DROP")
		Expect(c.try(c.find("warning", "filter", "may be meant"), "").Stdout).To(ContainSubstring("-s " + jailed.V4() + "/32 -j DROP"))
		Expect(traceOn(c.Node, "jailed", ElsewhereV4)).To(HaveField("Outcome", "dropped"))
	})

	DescribeTable("removes a NOTRACK that breaks NAT", func(rules, to string) {
		c.sh(rules)
		seen, _ := c.web.SeenAs(lab.Flow{To: to, Timeout: 200 * time.Millisecond})
		Expect(seen).To(BeElementOf("", PodV4, PodV6))
		c.cure("warning", "tracking", "NOTRACK")
		ExpectExempting(c.web)
	},
		Entry("Cilium's pair", `iptables -t raw -N CILIUM_PRE_raw; iptables -t raw -A PREROUTING -j CILIUM_PRE_raw
			iptables -t raw -A CILIUM_PRE_raw -s 10.244.0.0/16 -j CT --notrack; iptables -t raw -A CILIUM_PRE_raw -d 10.244.0.0/16 -j CT --notrack`, ElsewhereV4),
		Entry("the older target, in iptables-legacy", NeedsRealIptables, "ip6tables-legacy -t raw -A PREROUTING -i cni0 -j NOTRACK", ElsewhereV6),
		Entry("in nftables", nativeRaw("ip saddr 10.244.0.0/16 notrack"), ElsewhereV4),
		Entry("one for the replies", nativeRaw("iifname eth0 notrack"), ElsewhereV4),
	)

	It("traces a NOTRACK that it cannot read, and deletes nothing", func() {
		c.sh(nativeRaw("ip daddr 169.254.20.10 udp dport 53 notrack; udp dport 53 notrack"))
		c.expectContent()
		c.find("ok", "tracking", "no NOTRACK rule takes")
		c.sh(nativeRaw("ip saddr { 10.244.1.2, 10.244.1.3 } tcp dport 443 ip daddr != 10.0.0.0/8 tcp flags syn notrack"))
		Expect(c.try(c.find("warning", "tracking", "NOTRACK"), "").Stdout).To(ContainSubstring("tcp flags syn notrack # handle"))
	})

	DescribeTable("turns br_netfilter on for a Service on the same bridge", func(rules string) {
		const service = "10.96.0.11"
		c.sh(rules)
		// The clinic's own Service would be proof enough.
		InBothFamilies(c.Node, "$iptables -t nat -F KUBE-SERVICES; $iptables -t nat -D PREROUTING -j KUBE-SERVICES; $iptables -t nat -X KUBE-SERVICES", nil)
		Expect(c.Sysctl("bridge/bridge-nf-call-iptables", "0")).To(Succeed())
		expectNoAnswer(service)
		found := c.find("warning", "bridge", "br_netfilter is off for IPv4")

		InBothFamilies(c.Node, "$iptables -t nat -F KUBE-POSTROUTING; $iptables -t nat -D POSTROUTING -j KUBE-POSTROUTING; $iptables -t nat -X KUBE-POSTROUTING", nil)
		addHairpinService(c.Node)
		c.paste(found, "")
		c.expectContent()
		Expect(c.web.Probe(lab.Flow{To: service})).To(HaveField("By", "db"))
	},
		Entry("in iptables", "iptables -t nat -A PREROUTING -d 10.96.0.11 -j DNAT --to-destination 10.244.1.3"),
		Entry("in nftables", `nft 'table ip lb { chain in { type nat hook prerouting priority dstnat; ip daddr 10.96.0.11 dnat to 10.244.1.3; }; }'`),
		Entry("by kube-proxy's maps", `nft 'table ip kube-proxy { chain in { type nat hook prerouting priority dstnat; dnat to ip daddr map { 10.96.0.11 : 10.244.1.3 }; }; }'`),
	)
})
