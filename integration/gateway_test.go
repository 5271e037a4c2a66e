package integration_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/integration/lab"
)

var _ = Describe("A gateway", onGateways, func() {
	var f *fleet
	BeforeEach(func() { f = newFleet() })

	DescribeTable("takes the chosen connections of every node from their first packet, with rp_filter", func(mode string) {
		w2 := f.node("10.1.2.2")
		writePolicy(w2, fleetPolicy(fixedNodes))
		leaks := f.countLeaks()
		for _, n := range f.all {
			Expect(n.Sysctl("ipv4/conf/all/rp_filter", mode)).To(Succeed())
			Expect(n.Sysctl("ipv4/conf/default/rp_filter", mode)).To(Succeed())
		}
		for _, n := range f.all {
			job := must(n.RunContainer("job", jobs()))
			// A datagram is sent once, so it shows that nothing was lost either.
			Expect(exitTo(job, lab.Flow{To: sshV4, Protocol: lab.UDP})).To(BeElementOf(1, 2), n.Name)
			expectFleetPolicy(job, n)
			Expect(job.Check(jobs())).To(Succeed())
			if n == f.g1 {
				Expect(exitsInUse(job, 0)).To(ConsistOf("v4:1", "v6:1"), "its own containers leave from it")
			} else if n != f.g2 {
				Eventually(exitsInUse).WithArguments(job, time.Duration(0)).Should(ConsistOf("v4:1", "v4:2", "v6:1", "v6:2"))
			}
		}
		Expect(leaks()).To(BeZero())
	}, Entry("0", "0"), Entry("1", "1"), Entry("2", "2"))

	DescribeTable("drops chosen connections, and lets none leave directly", func(damage func()) {
		jobsOf := map[*lab.Node]*lab.Container{}
		for _, n := range []*lab.Node{f.w1, f.g3} {
			jobsOf[n] = must(n.RunContainer("job", jobs()))
		}
		open := must(jobsOf[f.w1].Dial(lab.Flow{To: sshV4, Timeout: 5 * time.Second}))
		defer func() { Expect(open.Close()).To(Succeed()) }()
		must(open.Ask())
		leaks := f.countLeaks()
		damage()
		must(open.Write([]byte("?")))
		for n, job := range jobsOf {
			expectNoWay(job.Host, sshV4, sshV6)
			Expect(job.SeenBy(serverV4)).To(Equal(n.Name))
		}
		Expect(leaks()).To(BeZero())
	},
		Entry("with no gateway up", func() {
			must(f.Silence(f.g1))
			must(f.Silence(f.g2))
		}),
		Entry("with our devices deleted", func() { onEach(deleteDevices, f.w1, f.g3) }),
		Entry("with our routing rules deleted", func() { onEach(deleteRoutingRules, f.w1, f.g3) }),
		Entry("with our routes flushed", func() { onEach(flushRoutes, f.w1, f.g3) }),
		Entry("with the gateways' rules flushed", func() { onEach("nft flush ruleset", f.g1, f.g2) }),
	)

	It("drops new connections when only its own table is deleted", func() {
		job, leaks := must(f.w1.RunContainer("job", jobs())), f.countLeaks()
		onEach("nft delete table inet cni_ip_masq_egress; "+deleteRoutingRules, f.w1)
		expectNoWay(job.Host, sshV4, sshV6, tlsV4, tlsV6)
		Expect(leaks()).To(BeZero())
	})

	It("is passed over while it is silent, and used again when it returns, with no daemon", slow, func() {
		senders := []*lab.Container{must(f.w1.RunContainer("job", jobs())), must(f.g3.RunContainer("job", jobs()))}
		leaks := f.countLeaks()
		for _, job := range senders {
			Eventually(exitsInUse).WithArguments(job, noAnswer).Should(HaveLen(4))
		}
		for i, g := range []*lab.Node{f.g1, f.g2} {
			restore, other := must(f.Silence(g)), fmt.Sprint(2-i)
			for _, job := range senders {
				Eventually(exitsInUse, 20*time.Second).WithArguments(job, noAnswer).Should(ConsistOf("v4:"+other, "v6:"+other))
			}
			Expect(restore()).To(Succeed())
			for _, job := range senders {
				Eventually(exitsInUse, 20*time.Second).WithArguments(job, noAnswer).Should(HaveLen(4))
			}
		}
		Expect(exitTo(senders[0], lab.Flow{To: tlsV6})).To(Equal(3))
		Expect(leaks()).To(BeZero())
	})

	It("is passed over while its check fails", slow, func() {
		f.apply(strings.Replace(fleetPolicy(fixedNodes), "name: fixed,", "name: fixed, check: '"+serverV4+":9000',", 1))
		job := must(f.w1.RunContainer("job", jobs()))
		watcher := must(f.g1.Start(lab.Command{Args: []string{f.g1.Binary, "sync", "--watch"}}))
		Eventually(exitsInUse).WithArguments(job, noAnswer).Should(HaveLen(4))

		const cut = "table inet uplink { chain in { type filter hook forward priority 0; ip saddr 203.0.113.1 drop; ip6 saddr 2001:db8:e::1 drop; }; }"
		Expect(f.Router.NFT(cut)).To(Succeed())
		Eventually(exitsInUse, 20*time.Second).WithArguments(job, noAnswer).Should(ConsistOf("v4:2", "v6:2"))
		Expect(watcher.Output()).To(ContainSubstring("check fails"))
		Expect(f.g1.Tool("doctor").Stdout).To(ContainSubstring("cannot reach " + serverV4 + ":9000"))

		Expect(f.Router.NFT("delete table inet uplink")).To(Succeed())
		Eventually(exitsInUse, 20*time.Second).WithArguments(job, noAnswer).Should(HaveLen(4))
	})

	It("keeps its TCP connections when others are added, removed or return", slow, func() {
		type held struct {
			*lab.Conn
			first lab.Answer
		}
		var open []held
		senders := []*lab.Container{must(f.w1.RunContainer("job", jobs())), must(f.g3.RunContainer("job", jobs()))}
		openMore := func() {
			for _, job := range senders {
				for _, to := range append(servers(20), tlsV4) {
					conn := must(job.Dial(lab.Flow{To: to}))
					DeferCleanup(conn.Close)
					open = append(open, held{conn, must(conn.Ask())})
				}
			}
		}
		expectKept := func(exits ...int) {
			GinkgoHelper()
			open = slices.DeleteFunc(open, func(h held) bool { return !slices.Contains(exits, exitOf(h.first.Source.Addr())) })
			Expect(len(open)).To(BeNumerically(">", 20))
			for _, h := range open {
				Expect(h.Ask()).To(Equal(h.first))
			}
		}
		first, second, _ := strings.Cut(fixedNodes, "}, ")
		f.apply(fleetPolicy(second))
		openMore()

		By("adding one before it")
		f.apply(fleetPolicy(fixedNodes))
		Eventually(exitsInUse).WithArguments(senders[0], noAnswer).Should(HaveLen(4))
		expectKept(2, 3)

		By("one that was silent returning")
		restore := must(f.Silence(f.g1))
		for _, job := range senders {
			Eventually(exitsInUse, 20*time.Second).WithArguments(job, noAnswer).Should(ConsistOf("v4:2", "v6:2"))
		}
		openMore()
		Expect(restore()).To(Succeed())
		for _, job := range senders {
			Eventually(exitsInUse, 20*time.Second).WithArguments(job, noAnswer).Should(HaveLen(4))
		}
		expectKept(2, 3)

		By("removing one")
		openMore()
		f.apply(fleetPolicy(first + "}"))
		open = slices.DeleteFunc(open, func(h held) bool { return exitOf(h.first.Source.Addr()) == 2 })
		Expect(open).To(ContainElement(WithTransform(func(h held) int { return exitOf(h.first.Source.Addr()) }, Equal(1))))
		for _, h := range open {
			Expect(h.Ask()).To(Equal(h.first))
		}
		Expect(exitsInUse(senders[0], 0)).To(ConsistOf("v4:1", "v6:1"))
	})

	DescribeTable("shows one server one IPv4 address, whatever the order of the file", func(sender int) {
		job := must(f.all[sender].RunContainer("job", jobs()))
		Eventually(exitsInUse).WithArguments(job, noAnswer).Should(HaveLen(4))
		seen := func() (exits []int) {
			for i := range 20 {
				for _, protocol := range []string{lab.TCP, lab.UDP, lab.TCP} {
					exits = append(exits, must(exitTo(job, lab.Flow{Protocol: protocol, To: fmt.Sprintf("198.51.100.%d:22", 10+i)})))
				}
				Expect(exits[3*i:]).To(HaveEach(exits[3*i]))
			}
			return exits
		}
		before := seen()
		first, second, _ := strings.Cut(fixedNodes, "}, ")
		f.apply(fleetPolicy(second + ", " + first + "}"))
		Expect(seen()).To(Equal(before))
	}, Entry("on a plain node", 0), Entry("on the other group's gateway", 3))

	Describe("serves only", func() {
		const greedy = "gateways: [{name: fixed, from: 10.0.0.0/8, nodes: [%s]}]\nsnat: [{gateway: fixed}]\nmasqLinkLocal: true"
		first, _, _ := strings.Cut(fixedNodes, "}, ")

		It("the nodes in from", func() {
			stranger := f.node("10.9.1.2")
			f.apply(fmt.Sprintf(greedy, fixedNodes), stranger, f.w1)
			arrived := count(f.Server, "th dport 22")
			expectNoWay(must(stranger.RunContainer("job", jobs())).Host, sshV4, sshV6)
			Expect(arrived()).To(BeZero())
			Expect(exitTo(must(f.w1.RunContainer("job", jobs())), lab.Flow{To: sshV4})).To(BeElementOf(1, 2))
		})

		It("what its own policy could send: nothing to itself, its containers or exempt ranges", func() {
			f.apply(fmt.Sprintf(greedy, first+"}"), f.w1)
			job := must(f.w1.RunContainer("job", jobs()))
			inside := must(f.g1.RunContainer("inside", lab.NewNetwork("pods", lab.Bridge("cni0", subnetV4, subnetV6), lab.Config{"type": "ip-masq"})))
			Expect(inside.Listen(22)).To(Succeed())
			Expect(f.g1.Listen(22)).To(Succeed())
			arrived := []func() int{count(f.Server, "th dport { 22, 443, 9000 }"), count(inside.Host, "th dport 22")}

			expectNoWay(job.Host, serverV4+":9000", "["+serverV6+"]:9000", tlsV4, tlsV6, "10.244.9.9:22",
				"10.2.1.2:22", "203.0.113.1:22", "[2001:db8:e::1]:22", gatewayV4+":22", inside.V4()+":22", "["+inside.V6()+"]:22")
			for _, packets := range arrived {
				Expect(packets()).To(BeZero())
			}
			Expect(exitTo(job, lab.Flow{To: sshV4})).To(Equal(1))
			Expect(exitTo(job, lab.Flow{To: sshV6})).To(Equal(1))
		})

		It("the families that it has an address of", func() {
			f.apply(fleetPolicy("{address: 10.2.1.2, to: 203.0.113.1}"))
			leaks := f.countLeaks()
			for _, n := range []*lab.Node{f.g1, f.g3} {
				job := must(n.RunContainer("job", jobs()))
				Expect(exitTo(job, lab.Flow{To: sshV4})).To(Equal(1))
				Expect(job.SeenBy(sshV6)).Error().To(MatchError(unix.EACCES), "refused at once")
			}
			Expect(leaks()).To(BeZero())
		})
	})

	It("masquerades where it has no fixed address", func() {
		f.apply(fleetPolicy("{address: 10.2.1.2}"))
		for _, n := range []*lab.Node{f.w1, f.g1} {
			job := must(n.RunContainer("job", jobs()))
			Expect(job.SeenBy(sshV4)).To(Equal("10.2.1.2"))
			Expect(job.SeenBy(sshV6)).To(Equal("2001:db8:2:2::2"))
		}
	})

	It("keeps every container from the tunnels' port, also one that uses no gateway", func() {
		f.apply("gateways: [{name: fixed, from: [10.0.0.0/8, 172.16.0.0/12], nodes: [" + fixedNodes + "]}]\nworkloads: [{match: {USES: it}, snat: {gateway: fixed}}]")
		user := must(f.g3.NewContainer("user")).Arg("USES", "it")
		Expect(user.Add(jobs())).To(Succeed())
		Expect(exitTo(user, lab.Flow{To: sshV4})).To(BeElementOf(1, 2))

		// Each device counts what VXLAN has handed to it.
		const marker = "udp dport 7777"
		entered := []func() int{count(f.g1.Host, `iifname "ipmasq*" `+marker), count(f.g3.Host, `iifname "ipmasq*" `+marker)}
		vni := 0
		Expect(f.g1.Do(func() error {
			all, err := netlink.LinkList()
			for _, l := range all {
				if tunnel, ok := l.(*netlink.Vxlan); ok {
					vni = tunnel.VxlanId
				}
			}
			return err
		})).To(Succeed())
		send := func(h *lab.Host, from string, to ...string) {
			for _, end := range to {
				if conn, err := h.Dial(lab.Flow{Protocol: lab.UDP, From: from, To: net.JoinHostPort(end, "8479")}); err == nil {
					_, _ = conn.Write(tunnelled(vni, 7777)) // a refusal is as good as a drop
					Expect(conn.Close()).To(Succeed())
				}
			}
		}
		for _, n := range []*lab.Node{f.w1, f.g1, f.g3} {
			job := must(n.RunContainer("job", jobs()))
			for _, from := range []string{"", "10.1.7.2", "10.2.1.2"} {
				send(job.Host, from, "10.2.1.2", "203.0.113.1", "10.2.3.2", "172.26.64.1")
			}
		}
		Consistently(func() int { return entered[0]() + entered[1]() }, noAnswer).Should(BeZero())
		send(f.w1.Host, "", "10.2.1.2")
		Eventually(entered[0]).Should(Equal(1), "the same packet from a node gets in")
	})

	It("beats another program's mark and masquerade, and masqueradeInterfaces", func() {
		f.apply(fleetPolicy(fixedNodes) + "masqueradeInterfaces: [eth0]")
		for _, n := range f.all {
			inBothFamilies(n, "$iptables -t mangle -A PREROUTING -p tcp -j MARK --or-mark 0x4000; $iptables -t nat -A POSTROUTING -j MASQUERADE", nil)
		}
		expectFleetPolicy(must(f.w1.RunContainer("job", jobs())), f.w1)
	})

	It("goes by the destination after DNAT, and spares the node's own addresses", func() {
		job := must(f.w1.RunContainer("job", jobs()))
		Expect(f.w1.Sh(`iptables -t nat -A PREROUTING -p tcp -d 10.96.0.1 -j DNAT --to-destination ` + sshV4 + `
			iptables -t nat -A PREROUTING -p tcp -d 10.96.0.2 -j DNAT --to-destination ` + serverV4 + `:9000`)).To(Succeed())
		Expect(exitTo(job, lab.Flow{To: "10.96.0.1:80"})).To(BeElementOf(1, 2))
		Expect(job.SeenBy("10.96.0.2:22")).To(Equal("10.1.1.2"))
		Expect(f.w1.Listen(22)).To(Succeed())
		Expect(job.Probe(lab.Flow{To: "10.1.1.2:22"})).To(HaveField("By", "10.1.1.2"))
	})

	DescribeTable("carries 4 MiB each way while ICMP is dropped", func(to string) {
		const silent = "table inet mute { chain out { type filter hook postrouting priority 0; meta l4proto icmp drop; icmpv6 type packet-too-big drop; }; }"
		f.apply(strings.Replace(fleetPolicy(fixedNodes), "[22]", "[2222]", 1))
		job := must(f.w1.RunContainer("job", jobs()))
		for _, h := range []*lab.Host{f.Router, f.Server, f.w1.Host, f.g1.Host, f.g2.Host} {
			Expect(h.NFT(silent)).To(Succeed())
		}
		// Offloaded segments would cross a veth whatever their size.
		for _, h := range []*lab.Host{f.Server, job.Host} {
			Expect(h.IP("link set eth0 gso_max_segs 1")).To(Succeed())
		}
		source, err := f.Server.Echo(job.Host, to, 4<<20)
		Expect(err).NotTo(HaveOccurred())
		Expect(exitOf(source)).To(BeElementOf(1, 2))
	}, Entry("over IPv4", serverV4+":2222"), Entry("over IPv6", "["+serverV6+"]:2222"))
})

const (
	deleteDevices      = `for d in /sys/class/net/ipmasq*; do ip link del "${d##*/}"; done`
	deleteRoutingRules = `for f in -4 -6; do for p in 102 103 104; do while ip $f rule del pref $p 2>/dev/null; do :; done; done; done`
	flushRoutes        = `for t in $(ip rule | grep -o '269[0-9]*'); do for f in -4 -6; do while ip $f route del default table $t 2>/dev/null; do :; done; done; done`
)

func onEach(script string, nodes ...*lab.Node) {
	GinkgoHelper()
	for _, n := range nodes {
		Expect(n.Sh(script)).To(Succeed(), n.Name)
	}
}

// tunnelled returns a VXLAN packet that holds a broadcast frame with an empty UDP datagram.
func tunnelled(vni int, port uint16) []byte {
	ip := []byte{0x45, 0, 0, 28, 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0, 10, 1, 1, 2, 198, 51, 100, 7}
	sum := 0
	for pair := range slices.Chunk(ip, 2) {
		sum += int(binary.BigEndian.Uint16(pair))
	}
	binary.BigEndian.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	return slices.Concat(
		binary.BigEndian.AppendUint32([]byte{8, 0, 0, 0}, uint32(vni)<<8),
		bytes.Repeat([]byte{0xff}, 6), []byte{2, 0, 0, 0, 0, 1, 8, 0},
		ip, binary.BigEndian.AppendUint16([]byte{0, 1}, port), []byte{0, 8, 0, 0},
	)
}
