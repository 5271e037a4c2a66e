package gateways_test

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

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("A gateway", OnGateways, func() {
	var f *Fleet
	BeforeEach(func() { f = NewFleet() })

	DescribeTable("takes the chosen connections of every node from their first packet, with rp_filter", func(mode string) {
		w2 := f.Node("10.1.2.2")
		WritePolicy(w2, FleetPolicy(FixedNodes))
		leaks := f.CountLeaks()
		for _, n := range f.All {
			Expect(n.Sysctl("ipv4/conf/all/rp_filter", mode)).To(Succeed())
			Expect(n.Sysctl("ipv4/conf/default/rp_filter", mode)).To(Succeed())
		}
		for _, n := range f.All {
			job := Must(n.RunContainer("job", Jobs()))
			// A datagram is sent once, so it shows that nothing was lost either.
			Expect(ExitTo(job, lab.Flow{To: SSHV4, Protocol: lab.UDP})).To(BeElementOf(1, 2), n.Name)
			ExpectFleetPolicy(job, n)
			Expect(job.Check(Jobs())).To(Succeed())
			if n == f.G1 {
				Expect(exitsInUse(job, 0)).To(ConsistOf("v4:1", "v6:1"), "its own containers leave from it")
			} else if n != f.G2 {
				Eventually(exitsInUse).WithArguments(job, time.Duration(0)).Should(ConsistOf("v4:1", "v4:2", "v6:1", "v6:2"))
			}
		}
		Expect(leaks()).To(BeZero())
	}, Entry("0", "0"), Entry("1", "1"), Entry("2", "2"))

	DescribeTable("drops chosen connections, and lets none leave directly", func(damage func()) {
		jobsOf := map[*lab.Node]*lab.Container{}
		for _, n := range []*lab.Node{f.W1, f.G3} {
			jobsOf[n] = Must(n.RunContainer("job", Jobs()))
		}
		open := Must(jobsOf[f.W1].Dial(lab.Flow{To: SSHV4, Timeout: 5 * time.Second}))
		defer func() { Expect(open.Close()).To(Succeed()) }()
		Must(open.Ask())
		leaks := f.CountLeaks()
		damage()
		Expect(open.SetDeadline(time.Time{})).To(Succeed())
		Must(open.Write([]byte("?")))
		for n, job := range jobsOf {
			expectNoWay(job.Host, SSHV4, SSHV6)
			Expect(job.SeenBy(ServerV4)).To(Equal(n.Name))
		}
		Expect(leaks()).To(BeZero())
	},
		Entry("with no gateway up", func() {
			Must(f.Silence(f.G1))
			Must(f.Silence(f.G2))
		}),
		Entry("with our devices deleted", func() { OnEach(deleteDevices, f.W1, f.G3) }),
		Entry("with our routing rules deleted", func() { OnEach(deleteRoutingRules, f.W1, f.G3) }),
		Entry("with our routes flushed", func() { OnEach(flushRoutes, f.W1, f.G3) }),
		Entry("with the gateways' rules flushed", func() { OnEach("nft flush ruleset", f.G1, f.G2) }),
	)

	It("drops new connections when only its own table is deleted", func() {
		job, leaks := Must(f.W1.RunContainer("job", Jobs())), f.CountLeaks()
		OnEach("nft delete table inet cni_ip_masq_egress; "+deleteRoutingRules, f.W1)
		expectNoWay(job.Host, SSHV4, SSHV6, TLSV4, TLSV6)
		Expect(leaks()).To(BeZero())
	})

	It("is passed over while it is silent, and used again when it returns, with no daemon", Slow, func() {
		senders := []*lab.Container{Must(f.W1.RunContainer("job", Jobs())), Must(f.G3.RunContainer("job", Jobs()))}
		leaks := f.CountLeaks()
		for _, job := range senders {
			Eventually(exitsInUse).WithArguments(job, NoAnswer).Should(HaveLen(4))
		}
		for i, g := range []*lab.Node{f.G1, f.G2} {
			restore, other := Must(f.Silence(g)), fmt.Sprint(2-i)
			for _, job := range senders {
				Eventually(exitsInUse, 20*time.Second).WithArguments(job, NoAnswer).Should(ConsistOf("v4:"+other, "v6:"+other))
			}
			Expect(restore()).To(Succeed())
			for _, job := range senders {
				Eventually(exitsInUse, 20*time.Second).WithArguments(job, NoAnswer).Should(HaveLen(4))
			}
		}
		Expect(ExitTo(senders[0], lab.Flow{To: TLSV6})).To(Equal(3))
		Expect(leaks()).To(BeZero())
	})

	It("is passed over while its check fails", Slow, func() {
		f.Apply(strings.Replace(FleetPolicy(FixedNodes), "name: fixed,", "name: fixed, check: '"+ServerV4+":9000',", 1))
		job := Must(f.W1.RunContainer("job", Jobs()))
		watcher := Must(f.G1.Start(lab.Command{Args: []string{f.G1.Binary, "sync", "--watch"}}))
		Eventually(exitsInUse).WithArguments(job, NoAnswer).Should(HaveLen(4))

		const cut = "table inet uplink { chain in { type filter hook forward priority 0; ip saddr 203.0.113.1 drop; ip6 saddr 2001:db8:e::1 drop; }; }"
		Expect(f.Router.NFT(cut)).To(Succeed())
		Eventually(exitsInUse, 20*time.Second).WithArguments(job, NoAnswer).Should(ConsistOf("v4:2", "v6:2"))
		Expect(watcher.Output()).To(ContainSubstring("check fails"))
		Expect(f.G1.Tool("doctor").Stdout).To(ContainSubstring("cannot reach " + ServerV4 + ":9000"))

		Expect(f.Router.NFT("delete table inet uplink")).To(Succeed())
		Eventually(exitsInUse, 20*time.Second).WithArguments(job, NoAnswer).Should(HaveLen(4))
	})

	It("keeps its TCP connections when others are added, removed or return", Slow, func() {
		type held struct {
			*lab.Conn
			first lab.Answer
		}
		var open []held
		senders := []*lab.Container{Must(f.W1.RunContainer("job", Jobs())), Must(f.G3.RunContainer("job", Jobs()))}
		openMore := func() {
			for _, job := range senders {
				for _, to := range append(servers(20), TLSV4) {
					conn := Must(job.Dial(lab.Flow{To: to}))
					DeferCleanup(conn.Close)
					open = append(open, held{conn, Must(conn.Ask())})
				}
			}
		}
		expectKept := func(exits ...int) {
			GinkgoHelper()
			open = slices.DeleteFunc(open, func(h held) bool { return !slices.Contains(exits, ExitOf(h.first.Source.Addr())) })
			Expect(len(open)).To(BeNumerically(">", 20))
			for _, h := range open {
				Expect(h.Ask()).To(Equal(h.first))
			}
		}
		first, second, _ := strings.Cut(FixedNodes, "}, ")
		f.Apply(FleetPolicy(second))
		openMore()

		By("adding one before it")
		f.Apply(FleetPolicy(FixedNodes))
		Eventually(exitsInUse).WithArguments(senders[0], NoAnswer).Should(HaveLen(4))
		expectKept(2, 3)

		By("one that was silent returning")
		restore := Must(f.Silence(f.G1))
		for _, job := range senders {
			Eventually(exitsInUse, 20*time.Second).WithArguments(job, NoAnswer).Should(ConsistOf("v4:2", "v6:2"))
		}
		openMore()
		Expect(restore()).To(Succeed())
		for _, job := range senders {
			Eventually(exitsInUse, 20*time.Second).WithArguments(job, NoAnswer).Should(HaveLen(4))
		}
		expectKept(2, 3)

		By("removing one")
		openMore()
		f.Apply(FleetPolicy(first + "}"))
		open = slices.DeleteFunc(open, func(h held) bool { return ExitOf(h.first.Source.Addr()) == 2 })
		Expect(open).To(ContainElement(WithTransform(func(h held) int { return ExitOf(h.first.Source.Addr()) }, Equal(1))))
		for _, h := range open {
			Expect(h.Ask()).To(Equal(h.first))
		}
		Expect(exitsInUse(senders[0], 0)).To(ConsistOf("v4:1", "v6:1"))
	})

	DescribeTable("shows one server one address, whatever the order of the file", func(sender int) {
		job := Must(f.All[sender].RunContainer("job", Jobs()))
		Eventually(exitsInUse).WithArguments(job, NoAnswer).Should(HaveLen(4))
		seen := func() (exits []int) {
			for i, to := range servers(20) {
				for _, protocol := range []string{lab.TCP, lab.UDP, lab.TCP} {
					exits = append(exits, Must(ExitTo(job, lab.Flow{Protocol: protocol, To: to})))
				}
				Expect(exits[3*i:]).To(HaveEach(exits[3*i]))
			}
			return exits
		}
		before := seen()
		first, second, _ := strings.Cut(FixedNodes, "}, ")
		f.Apply(FleetPolicy(second + ", " + first + "}"))
		Expect(seen()).To(Equal(before))
	}, Entry("on a plain node", 0), Entry("on the other group's gateway", 3))

	Describe("serves only", func() {
		const greedy = "gateways: [{name: fixed, from: 10.0.0.0/8, nodes: [%s]}]\nsnat: [{gateway: fixed, destinations: [0.0.0.0/0, '::/0']}]\nmasqLinkLocal: true"
		first, _, _ := strings.Cut(FixedNodes, "}, ")

		It("the nodes in from", func() {
			stranger := f.Node("10.9.1.2")
			f.Apply(fmt.Sprintf(greedy, FixedNodes), stranger, f.W1)
			arrived := Count(f.Server, "th dport 22")
			expectNoWay(Must(stranger.RunContainer("job", Jobs())).Host, SSHV4, SSHV6)
			Expect(arrived()).To(BeZero())
			Expect(ExitTo(Must(f.W1.RunContainer("job", Jobs())), lab.Flow{To: SSHV4})).To(BeElementOf(1, 2))
		})

		It("what its own policy could send: nothing to itself, its containers or exempt ranges", func() {
			f.Apply(fmt.Sprintf(greedy, first+"}"), f.W1)
			job := Must(f.W1.RunContainer("job", Jobs()))
			inside := Must(f.G1.RunContainer("inside", lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4, SubnetV6), lab.Config{"type": "ip-masq"})))
			Expect(inside.Listen(22)).To(Succeed())
			Expect(f.G1.Listen(22)).To(Succeed())
			arrived := []func() int{Count(f.Server, "th dport { 22, 443, 9000 }"), Count(inside.Host, "th dport 22")}

			expectNoWay(job.Host, ServerV4+":9000", "["+ServerV6+"]:9000", TLSV4, TLSV6, "10.244.9.9:22",
				"10.2.1.2:22", "203.0.113.1:22", "[2001:db8:e::1]:22", GatewayV4+":22", inside.V4()+":22", "["+inside.V6()+"]:22")
			for _, packets := range arrived {
				Expect(packets()).To(BeZero())
			}
			Expect(ExitTo(job, lab.Flow{To: SSHV4})).To(Equal(1))
			Expect(ExitTo(job, lab.Flow{To: SSHV6})).To(Equal(1))
		})

		It("the families that it has an address of", func() {
			f.Apply(FleetPolicy("{address: 10.2.1.2, to: 203.0.113.1}"))
			leaks := f.CountLeaks()
			for _, n := range []*lab.Node{f.G1, f.G3} {
				job := Must(n.RunContainer("job", Jobs()))
				Expect(ExitTo(job, lab.Flow{To: SSHV4})).To(Equal(1))
				Expect(job.SeenBy(SSHV6)).Error().To(MatchError(unix.EACCES), "refused at once")
			}
			Expect(leaks()).To(BeZero())
		})
	})

	It("masquerades where it has no fixed address", func() {
		f.Apply(FleetPolicy("{address: 10.2.1.2}"))
		for _, n := range []*lab.Node{f.W1, f.G1} {
			job := Must(n.RunContainer("job", Jobs()))
			Expect(job.SeenBy(SSHV4)).To(Equal("10.2.1.2"))
			Expect(job.SeenBy(SSHV6)).To(Equal("2001:db8:2:2::2"))
		}
	})

	It("keeps every container from the tunnels' port, also one that uses no gateway", func() {
		f.Apply("gateways: [{name: fixed, from: [10.0.0.0/8, 172.16.0.0/12], nodes: [" + FixedNodes + "]}]\nworkloads: [{match: {USES: it}, snat: {gateway: fixed}}]")
		user := Must(f.G3.NewContainer("user")).Arg("USES", "it")
		Expect(user.Add(Jobs())).To(Succeed())
		Expect(ExitTo(user, lab.Flow{To: SSHV4})).To(BeElementOf(1, 2))

		// Each device counts what VXLAN has handed to it.
		const marker = "udp dport 7777"
		entered := []func() int{Count(f.G1.Host, `iifname "cnimasq*" `+marker), Count(f.G3.Host, `iifname "cnimasq*" `+marker)}
		vni := 0
		Expect(f.G1.Do(func() error {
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
		for _, n := range []*lab.Node{f.W1, f.G1, f.G3} {
			job := Must(n.RunContainer("job", Jobs()))
			for _, from := range []string{"", "10.1.7.2", "10.2.1.2"} {
				send(job.Host, from, "10.2.1.2", "203.0.113.1", "10.2.3.2", "172.26.64.1")
			}
		}
		Consistently(func() int { return entered[0]() + entered[1]() }, NoAnswer).Should(BeZero())
		send(f.W1.Host, "", "10.2.1.2")
		Eventually(entered[0]).Should(Equal(1), "the same packet from a node gets in")
	})

	It("beats another program's mark and masquerade, and masqueradeInterfaces", func() {
		f.Apply(FleetPolicy(FixedNodes) + "masqueradeInterfaces: [eth0]")
		for _, n := range f.All {
			InBothFamilies(n, "$iptables -t mangle -A PREROUTING -p tcp -j MARK --or-mark 0x4000; $iptables -t nat -A POSTROUTING -j MASQUERADE", nil)
		}
		ExpectFleetPolicy(Must(f.W1.RunContainer("job", Jobs())), f.W1)
	})

	It("goes by the destination after DNAT, and spares the node's own addresses", func() {
		job := Must(f.W1.RunContainer("job", Jobs()))
		Expect(f.W1.Sh(`iptables -t nat -A PREROUTING -p tcp -d 10.96.0.1 -j DNAT --to-destination ` + SSHV4 + `
			iptables -t nat -A PREROUTING -p tcp -d 10.96.0.2 -j DNAT --to-destination ` + ServerV4 + `:9000`)).To(Succeed())
		Expect(ExitTo(job, lab.Flow{To: "10.96.0.1:80"})).To(BeElementOf(1, 2))
		Expect(job.SeenBy("10.96.0.2:22")).To(Equal("10.1.1.2"))
		Expect(f.W1.Listen(22)).To(Succeed())
		Expect(job.Probe(lab.Flow{To: "10.1.1.2:22"})).To(HaveField("By", "10.1.1.2"))
	})

	DescribeTable("carries 4 MiB each way while ICMP is dropped", func(to string) {
		const silent = "table inet mute { chain out { type filter hook postrouting priority 0; meta l4proto icmp drop; icmpv6 type packet-too-big drop; }; }"
		f.Apply(strings.Replace(FleetPolicy(FixedNodes), "[22]", "[2222]", 1))
		job := Must(f.W1.RunContainer("job", Jobs()))
		for _, h := range []*lab.Host{f.Router, f.Server, f.W1.Host, f.G1.Host, f.G2.Host} {
			Expect(h.NFT(silent)).To(Succeed())
		}
		// Offloaded segments would cross a veth whatever their size.
		for _, h := range []*lab.Host{f.Server, job.Host} {
			Expect(h.IP("link set eth0 gso_max_segs 1")).To(Succeed())
		}
		source, err := f.Server.Echo(job.Host, to, 4<<20)
		Expect(err).NotTo(HaveOccurred())
		Expect(ExitOf(source)).To(BeElementOf(1, 2))
	}, Entry("over IPv4", ServerV4+":2222"), Entry("over IPv6", "["+ServerV6+"]:2222"))
})

const (
	deleteDevices      = `for d in /sys/class/net/cnimasq*; do ip link del "${d##*/}"; done`
	deleteRoutingRules = `for f in -4 -6; do for p in $(ip $f rule | grep -E 'lookup 269|goto|nop' | cut -d: -f1); do ip $f rule del pref $p; done; done`
	flushRoutes        = `for t in $(ip rule | grep -o '269[0-9]*'); do for f in -4 -6; do while ip $f route del default table $t 2>/dev/null; do :; done; done; done`
)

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
