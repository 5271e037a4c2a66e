package gateways_test

import (
	"fmt"
	"regexp"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// Reverse-path rules as firewalld and NixOS have them, and one that is ahead of conntrack.
const (
	firewalldFilter = `nft 'table inet firewalld { chain pre { type filter hook prerouting priority 10;
		icmpv6 type { nd-router-advert, nd-neighbor-solicit } accept; fib saddr . mark . iif oif missing drop; }; }'`
	mangleFilter = `for t in iptables ip6tables; do $t -t mangle -A PREROUTING -p icmpv6 -j ACCEPT; $t -t mangle -A PREROUTING -m rpfilter --validmark --invert -j DROP; done`
	rawFilter    = `ip6tables -t raw -A PREROUTING -p icmpv6 -j ACCEPT; ip6tables -t raw -A PREROUTING -m rpfilter --validmark --invert -j DROP`
	// wg-quick has a rule like the first, and so has many a firewall script.
	restoringMarks = `nft 'table inet marks { chain pre { type filter hook prerouting priority mangle; ct mark != 0 meta mark set ct mark; }; }'`
)

// wgQuick returns the rules with which wg-quick sends all by table 51820. They have no priority.
func wgQuick(verb string) string {
	return fmt.Sprintf(`for f in -4 -6; do ip $f rule %[1]s not fwmark 51820 lookup 51820; ip $f rule %[1]s lookup main suppress_prefixlength 0; done`, verb)
}

var _ = Describe("A gateway beside other programs", OnGateways, func() {
	var p *pair
	BeforeEach(func() { p = newPair() })

	DescribeTable("passes a reverse-path rule at both ends", func(rules string) {
		OnEach(rules, p.gateway)
		job, own := p.start(onePolicy(firstNode, ""))
		OnEach(rules, p.sender)
		expectSeenAs(job, exitV4, exitV6)
		expectSeenAs(own, exitV4, exitV6)
	},
		Entry("firewalld's", firewalldFilter),
		Entry("NixOS's", mangleFilter),
		Entry("one in the raw table", rawFilter),
		Entry("firewalld's, behind a rule that restores marks", restoringMarks+"; "+firewalldFilter),
		Entry("the kernel's, by marks", "sysctl -w net.ipv4.conf.all.rp_filter=1 net.ipv4.conf.all.src_valid_mark=1"),
	)

	DescribeTable("routes a sender's connections as its own containers'", func(rules string) {
		p.addSecondLink(p.gateway)
		OnEach(`ip route add 10.0.0.0/14 via 10.2.1.1
			ip route add default via 10.9.2.1 table 51820; ip route add ::/0 via 2001:db8:9:2::1 table 51820
			`+rules, p.gateway)
		job, own := p.start(onePolicy("{address: 10.2.1.2}", ""))
		expectSeenAs(own, "10.9.2.2", "2001:db8:9:2::2")
		expectSeenAs(job, "10.9.2.2", "2001:db8:9:2::2")
	},
		Entry("by a VPN", wgQuick("add")),
		Entry("by another program's mark", `for f in -4 -6; do ip $f rule add fwmark 1 lookup 51820; done
			nft 'table inet marks { chain pre { type filter hook prerouting priority mangle; th dport 22 meta mark set 1; }; }'`),
		Entry("by a mark that is added to ours", `for f in -4 -6; do ip $f rule add fwmark 0x100 lookup 51820; done
			nft 'table inet marks { chain pre { type filter hook prerouting priority mangle; th dport 22 meta mark set meta mark | 0x100; }; }'`),
	)

	It("finds the containers by routes in another table", func() {
		job, _ := p.start(onePolicy(firstNode, ""))
		OnEach(`for to in 172.26.64.0/20 fd00:a::/64; do ip route add $to dev nomad table 116; ip route del $to dev nomad; done
			for f in -4 -6; do ip $f rule add pref 2000 lookup 116; done`, p.sender)
		Expect(p.sender.Tool("sync").Err()).To(Succeed())
		expectSeenAs(job, exitV4, exitV6)
	})

	DescribeTable("sends from an address on a second link by that link", func(prepare string) {
		p.addSecondLink(p.gateway)
		OnEach(prepare, p.gateway)
		byFirst := Count(p.Router, `iifname "to10.2.1.2" th dport 22`)
		job, own := p.start(onePolicy(`{address: 10.2.1.2, to: [10.9.2.2, "2001:db8:9:2::2"]}`, ""))
		expectSeenAs(job, "10.9.2.2", "2001:db8:9:2::2")
		expectSeenAs(own, "10.9.2.2", "2001:db8:9:2::2")
		Expect(own.SeenBy(ServerV4)).To(Equal("10.2.1.2"))

		By("and by no other while it is down")
		OnEach("ip link set eth1 down", p.gateway)
		Expect(p.gateway.Tool("sync").Err()).To(Succeed())
		expectNoWay(job.Host, SSHV4, SSHV6)
		expectNoWay(own.Host, SSHV4, SSHV6)
		Expect(byFirst()).To(BeZero())
	},
		Entry("with a table for its source", `ip route add default via 10.9.2.1 table 50; ip rule add from 10.9.2.2 lookup 50
			ip route add ::/0 via 2001:db8:9:2::1 table 50; ip -6 rule add from 2001:db8:9:2::2 lookup 50`),
		Entry("with a higher metric, and firewalld's reverse-path rule",
			"ip route add default via 10.9.2.1 metric 2000; ip route add ::/0 via 2001:db8:9:2::1 metric 2000; "+firewalldFilter),
	)

	It("stays directly ahead of a VPN that starts again and again, and leaves its rules' order alone", func() {
		p.addSecondLink(p.sender)
		OnEach(`ip route add 10.0.0.0/14 via 10.1.1.1
			ip route add default via 10.9.1.1 table 51820; ip route add ::/0 via 2001:db8:9:1::1 table 51820`, p.sender)
		job, _ := p.start(onePolicy(firstNode, ""))
		rules := func() string { return Must(p.sender.Run("sh", "-c", "ip -4 rule; ip -6 rule")) }
		alone := rules()
		for range 3 {
			OnEach(wgQuick("add"), p.sender)
			Expect(job.Check(Jobs())).To(Succeed(), "the container is not at fault")
			Expect(p.sender.Tool("sync").Stdout).To(ContainSubstring("now comes before ip-masq's routing rules"))
			expectSeenAs(job, exitV4, exitV6)
			Expect(job.SeenBy(TLSV4)).To(Equal("10.9.1.2"))
			Expect(job.SeenBy(TLSV6)).To(Equal("2001:db8:9:1::2"))
			Expect(regexp.MustCompile(`nop\s*\n32760:.* suppress_prefixlength 0\s*\n32761:.* 51820`).FindAllString(rules(), -1)).To(HaveLen(2))

			OnEach(wgQuick("del"), p.sender)
			Expect(p.sender.Tool("sync").Stdout).NotTo(ContainSubstring("Repaired"))
			Expect(rules()).To(Equal(alone))
		}

		By("with no command, under sync --watch")
		Must(p.sender.Start(lab.Command{Args: []string{p.sender.Binary, "sync", "--watch"}}))
		OnEach(wgQuick("add"), p.sender)
		for _, to := range []string{SSHV4, SSHV6} {
			Eventually(ExitTo).WithArguments(job, lab.Flow{To: to, Timeout: NoAnswer}).Should(Equal(1))
		}
	})

	It("leaves alone the connections that it does not take, whatever their marks", func() {
		job, own := p.start(onePolicy(firstNode, ""))
		Expect(p.Router.IP("route add 172.26.64.0/20 via 10.1.1.2")).To(Succeed())
		// Cilium's IPsec and NetBird have our top bit. The others are those of our own connections.
		marks := []string{"0x3e00", "0x1bd11", "0x1000"}
		for _, n := range []*lab.Node{p.sender, p.gateway} {
			for _, found := range regexp.MustCompile(`fwmark 0xc600(\w+)/`).FindAllStringSubmatch(Must(n.Run("ip", "rule")), -1) {
				marks = append(marks, "0x"+found[1])
			}
		}
		Expect(len(marks)).To(BeNumerically(">", 6))
		for _, mark := range marks {
			OnEach(strings.ReplaceAll(`nft 'table inet other; delete table inet other; table inet other {
				chain pre { type filter hook prerouting priority mangle; th dport 443 meta mark set MARK ct mark set MARK; th sport 443 meta mark set MARK; }
				chain check { type filter hook forward priority 0; th dport 443 meta mark != MARK drop; th sport 443 ct mark != MARK drop; }
				chain own { type route hook output priority mangle; th dport 9000 meta mark set MARK ct mark set MARK; }
				chain plain { type filter hook prerouting priority raw; ip daddr 10.244.9.9 meta mark set MARK notrack; }; }'`, "MARK", mark), p.sender, p.gateway)
			for n, c := range map[*lab.Node]*lab.Container{p.sender: job, p.gateway: own} {
				Expect(c.SeenBy(TLSV4)).To(Equal(n.Name), mark)
				Expect(c.SeenBy(TLSV6)).To(HavePrefix("2001:db8:2:"), mark)
				Expect(n.SeenBy(ServerV4)).To(Equal(n.Name), mark)
			}
			Expect(job.SeenAs(lab.Flow{Protocol: lab.UDP, To: "10.244.9.9"})).To(Equal(job.V4()), mark)
		}
	})

	It("keeps the connections whose mark another program overwrites", func() {
		OnEach(`for t in iptables ip6tables; do $t -t mangle -A POSTROUTING -j CONNMARK --set-mark 0x1bd11; done
			ip rule add not fwmark 0x1bd00 lookup 7120`, p.sender, p.gateway)
		leaks := p.countLeaks()
		job, own := p.start(onePolicy(firstNode, ""))
		expectSeenAs(job, exitV4, exitV6)
		expectSeenAs(own, exitV4, exitV6)
		Expect(leaks()).To(BeZero())
	})

	// Both take the newest link with an address for the node's own, unless its name starts with cni.
	It("has no device that Calico or Cilium would take for the node's", func() {
		p.start(onePolicy(firstNode, ""))
		for _, n := range []*lab.Node{p.sender, p.gateway} {
			addresses := Must(n.Run("ip", "-brief", "-4", "address"))
			Expect(addresses).To(MatchRegexp(`(?m)^cni\S+ .* 254\.`))
			Expect(regexp.MustCompile(`(?m)^(lo|eth0|nomad|cni).*\n`).ReplaceAllString(addresses, "")).To(BeEmpty())
		}
	})
})

var _ = Describe("An uplink beside other programs", OnGateways, func() {
	const byUplink = "snat: [{interface: eth1, protocol: tcp, ports: [22]}, {interface: eth1, protocol: udp, ports: [22]}]"
	const defaults = "ip route add default via 10.9.1.1 metric 2000; ip route add ::/0 via 2001:db8:9:1::1 metric 2000\n"
	var p *pair
	BeforeEach(func() {
		p = newPair()
		p.addSecondLink(p.sender)
	})

	DescribeTable("carries the chosen connections", func(before, after string) {
		OnEach(before, p.sender)
		WritePolicy(p.sender, byUplink)
		job := Must(p.sender.RunContainer("job", Jobs()))
		OnEach(after, p.sender)
		Expect(p.sender.Tool("sync").Err()).To(Succeed())
		expectSeenAs(job, "10.9.1.2", "2001:db8:9:1::2")
		Expect(job.SeenBy(TLSV4)).To(Equal("10.1.1.2"))
	},
		Entry("past firewalld's reverse-path rule", defaults, restoringMarks+"; "+firewalldFilter),
		Entry("past NixOS's", defaults+mangleFilter, ":"),
		Entry("past a VPN that starts later", defaults+"ip route add default via 10.1.1.1 table 51820", wgQuick("add")),
		Entry("to containers whose routes are in another table", defaults,
			"ip route add 172.26.64.0/20 dev nomad table 116; ip route del 172.26.64.0/20 dev nomad; ip rule add pref 2000 lookup 116"),
		Entry("with an IPv6 next hop for IPv4", strings.Replace(defaults, "ip route add default via 10.9.1.1", "ip -4 route add default via inet6 2001:db8:9:1::1", 1), ":"),
	)

	It("may itself be a tunnel", func() {
		Expect(p.Router.IP("link add vpn up type vxlan id 7 dstport 4789 remote 10.1.1.2", "addr add 10.7.0.1/24 dev vpn")).To(Succeed())
		Expect(p.sender.IP("link add wg0 up type vxlan id 7 dstport 4789 remote 10.1.1.1", "addr add 10.7.0.2/24 dev wg0", "route add default via 10.7.0.1 metric 500")).To(Succeed())
		WritePolicy(p.sender, "snat: [{interface: wg0}]")
		Expect(Must(p.sender.RunContainer("job", Jobs())).SeenBy(SSHV4)).To(Equal("10.7.0.2"))
	})
})
