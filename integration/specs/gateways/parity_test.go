package gateways_test

import (
	"net"
	"net/netip"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func datagramSocket(h *lab.Host, at string) (conn *net.UDPConn) {
	GinkgoHelper()
	Expect(h.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(at)))
		return err
	})).To(Succeed())
	DeferCleanup(conn.Close)
	return conn
}

// carry sends a datagram, and returns the source with which it arrives.
func carry(from *net.UDPConn, to netip.AddrPort, data []byte, at *net.UDPConn, patience time.Duration) (netip.AddrPort, error) {
	if _, err := from.WriteToUDPAddrPort(data, to); err != nil {
		return netip.AddrPort{}, err
	}
	if err := at.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return netip.AddrPort{}, err
	}
	_, source, err := at.ReadFromUDPAddrPort(make([]byte, 2000))
	return netip.AddrPortFrom(source.Addr().Unmap(), source.Port()), err
}

var _ = DescribeTableSubtree("What works by masquerade works", OnGateways, func(policy string, onGateway bool, v4, v6 string) {
	const patience = 10 * time.Second
	var p *pair
	var node *lab.Node
	var c *lab.Container
	var strays func() int
	seenAs := map[string]string{ServerV4: v4, ServerV6: v6}
	at := func(server string, port uint16) netip.AddrPort {
		return netip.AddrPortFrom(netip.MustParseAddr(server), port)
	}
	BeforeEach(func() {
		p = newPair()
		p.addSecondLink(p.sender)
		OnEach("ip route add default via 10.9.1.1 metric 2000; ip route add ::/0 via 2001:db8:9:1::1 metric 2000", p.sender)
		Expect(p.Server.IP("addr add "+ServerV4+" dev lo", "addr add "+ServerV6+" dev lo")).To(Succeed())
		job, own := p.start(policy)
		node, c = p.sender, job
		if onGateway {
			node, c = p.gateway, own
		}
		stray4, stray6 := Count(p.Router, "ip daddr "+ServerV4+" ip saddr != "+v4), Count(p.Router, "ip6 daddr "+ServerV6+" ip6 saddr != "+v6)
		strays = func() int { return stray4() + stray6() }
	})

	It("for a large reply to a container with a small MTU", func() {
		OnEach("ip link set nomad mtu 1400", node)
		for server, source := range seenAs {
			client, far := datagramSocket(c.Host, "[::]:0"), datagramSocket(p.Server, at(server, 69).String())
			peer := Must(carry(client, at(server, 69), []byte("?"), far, patience))
			Expect(peer.Addr().String()).To(Equal(source))
			// The first is too large, and teaches the server the path's MTU.
			Eventually(carry).WithArguments(far, peer, make([]byte, 1390), client, NoAnswer).Should(Equal(at(server, 69)))
		}
		Expect(strays()).To(BeZero())
	})

	It("for the errors of the server and of the way there", func() {
		for server := range seenAs {
			Expect(c.Probe(lab.Flow{Protocol: lab.UDP, To: at(server, 69).String()})).Error().To(MatchError(unix.ECONNREFUSED))
		}
		// The way narrows at the last node before the router.
		OnEach("ip route add "+ServerV4+" via 10.2.1.1 mtu lock 1300; ip route add "+ServerV6+" via 2001:db8:2:2::1 mtu lock 1300", p.gateway)
		OnEach("ip link set eth1 mtu 1300", p.sender)
		for server := range seenAs {
			conn := Must(c.Dial(lab.Flow{Protocol: lab.UDP, To: at(server, 69).String()}))
			DeferCleanup(conn.Close)
			Expect(conn.SetDeadline(time.Now().Add(patience))).To(Succeed())
			Must(conn.Write(make([]byte, 1350)))
			Expect(conn.Read(make([]byte, 1))).Error().To(MatchError(unix.EMSGSIZE))
		}
		Expect(strays()).To(BeZero())
	})

	It("for a connection that a helper expects", func() {
		OnEach("for t in iptables ip6tables; do $t -t raw -A PREROUTING -p udp --dport 69 -j CT --helper tftp; done", p.sender, p.gateway)
		for server, source := range seenAs {
			client := datagramSocket(c.Host, "[::]:0")
			door, data := datagramSocket(p.Server, at(server, 69).String()), datagramSocket(p.Server, at(server, 6900).String())
			peer := Must(carry(client, at(server, 69), []byte("\x00\x01file\x00octet\x00"), door, patience))
			Expect(peer.Addr().String()).To(Equal(source))
			Expect(carry(data, peer, []byte("\x00\x03\x00\x01block"), client, patience)).To(Equal(at(server, 6900)))
			Expect(carry(client, at(server, 6900), []byte("\x00\x04\x00\x01"), data, patience)).To(Equal(peer), "though no entry has that port")
		}
		Expect(strays()).To(BeZero())
	})
},
	Entry("by a gateway", strings.ReplaceAll(onePolicy(firstNode, ""), "[22]", "[69]"), false, exitV4, exitV6),
	Entry("on a gateway", strings.ReplaceAll(onePolicy(firstNode, ""), "[22]", "[69]"), true, exitV4, exitV6),
	Entry("by an uplink", "snat: [{interface: eth1, protocol: udp, ports: [69]}]", false, "10.9.1.2", "2001:db8:9:1::2"),
)

var _ = Describe("A gateway", OnGateways, func() {
	It("takes its source ports from toPorts", func() {
		job, own := newPair().start(onePolicy(firstNode, "toPorts: [2000-2099, 3000-3099]"))
		for _, c := range []*lab.Container{job, own} {
			for _, to := range servers(8) {
				for _, protocol := range []string{lab.TCP, lab.UDP} {
					source := Must(c.Probe(lab.Flow{Protocol: protocol, To: to})).Source
					Expect(ExitOf(source.Addr())).To(Equal(1))
					Expect(source.Port() / 100).To(BeElementOf(uint16(20), uint16(30)))
				}
			}
		}
	})

	It("for all destinations takes none to the gateways themselves", func() {
		p := newPair()
		job, _ := p.start("gateways: [{name: fixed, from: 10.1.0.0/16, nodes: [" + firstNode + "]}]\nsnat: [{gateway: fixed}]")
		Expect(p.gateway.Listen(22)).To(Succeed())
		for to, source := range map[string]string{"10.2.1.2:22": "10.1.1.2", exitV4 + ":22": "10.1.1.2", "[" + exitV6 + "]:22": "2001:db8:2:1::2"} {
			Expect(job.Probe(lab.Flow{To: to})).To(And(HaveField("By", p.gateway.Name), HaveField("Source.Addr()", netip.MustParseAddr(source))))
		}
		expectSeenAs(job, exitV4, exitV6)
	})
})
