package gateways_test

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// tunnelOn returns the name and the VNI of a node's one VXLAN device.
func tunnelOn(n *lab.Node) (name string, vni uint32) {
	GinkgoHelper()
	device := gjson.Get(Must(n.Run("ip", "-json", "-details", "link", "show", "type", "vxlan")), "0")
	return device.Get("ifname").Str, uint32(device.Get("linkinfo.info_data.id").Uint())
}

// fragmentsOf returns a UDP datagram as two IPv4 packets, the first with its header alone.
func fragmentsOf(from, to netip.Addr, port, id uint16, payload []byte) [2][]byte {
	const udpHeader, moreFragments, ttl, udp = 8, 0x2000, 64, 17
	be := binary.BigEndian
	header := func(fragment uint16) []byte {
		// The kernel fills in the length and the checksum.
		start := be.AppendUint16(be.AppendUint16([]byte{0x45, 0, 0, 0}, id), fragment)
		return slices.Concat(start, []byte{ttl, udp, 0, 0}, from.AsSlice(), to.AsSlice())
	}
	ports := be.AppendUint16(be.AppendUint16(nil, port), port)
	first := slices.Concat(header(moreFragments), be.AppendUint16(ports, uint16(udpHeader+len(payload))), []byte{0, 0})
	return [2][]byte{first, append(header(1), payload...)}
}

var _ = Describe("A tunnel", OnGateways, func() {
	var p *pair
	var job, own *lab.Container
	BeforeEach(func() {
		p = newPair()
		job, own = p.start(onePolicy(firstNode, ""))
		expectSeenAs(job, exitV4, exitV6)
	})

	It("carries full-sized packets over a network that fragments them", func() {
		Expect(p.Router.IP("route add 10.1.1.2 dev to10.1.1.2 mtu lock 1300", "route add 10.2.1.2 dev to10.2.1.2 mtu lock 1300")).To(Succeed())
		Expect(p.Server.IP("addr add " + ServerV4 + " dev lo")).To(Succeed())
		WritePolicy(p.gateway, strings.ReplaceAll(onePolicy(firstNode, ""), "[22]", "[22, 23]"))
		WritePolicy(p.sender, strings.ReplaceAll(onePolicy(firstNode, ""), "[22]", "[22, 23]"))
		OnEach(p.sender.Binary+" sync", p.gateway, p.sender)
		job.ListenNowhere()
		Expect(Must(p.Server.Echo(job.Host, ServerV4+":23", 1<<16)).String()).To(Equal(exitV4))
	})

	It("admits fragments only from the nodes in from", func() {
		port, vni := tunnelOn(p.gateway)
		stranger := Must(p.AddNode("10.9.1.2"))
		send := func(n *lab.Node, mark byte) {
			vxlan := binary.BigEndian.AppendUint32([]byte{0x08, 0, 0, 0}, vni<<8)
			frame := append([]byte{2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, mark, 0x88, 0xb5}, make([]byte, 50)...)
			const rawIP = "ip4:255"
			out, _ := RawSockets(rawIP, n.Host, n.Host)
			for _, packet := range fragmentsOf(netip.MustParseAddr(n.Name), netip.MustParseAddr(p.gateway.Name), 8479, uint16(mark), append(vxlan, frame...)) {
				Must(out.WriteTo(packet, &net.IPAddr{IP: net.ParseIP(p.gateway.Name)}))
			}
		}
		heard := func() (string, error) { return p.gateway.Run("bridge", "fdb", "show", "dev", port) }
		arrived := Count(p.gateway.Host, "ip saddr "+stranger.Name)
		send(stranger, 0xaa)
		Eventually(arrived).ShouldNot(BeZero())
		send(p.sender, 0xbb)
		Eventually(heard).Should(ContainSubstring("02:00:00:00:00:bb"))
		Expect(heard()).NotTo(ContainSubstring("02:00:00:00:00:aa"))
	})

	It("lets no neighbour solicitation beyond the gateway", func() {
		device, _ := tunnelOn(p.sender)
		Expect(p.sender.IP("route add " + ServerV6 + " via fe80::3 dev " + device + " src 2001:db8:d::1")).To(Succeed())
		arrived, passed := Count(p.gateway.Host, "ip6 daddr "+ServerV6+" icmpv6 type 135"), Count(p.Router, "ip6 daddr "+ServerV6+" icmpv6 type 135")
		out, _ := RawSockets("ip6:58", p.sender.Host, p.sender.Host)
		Must(out.WriteTo(append([]byte{135}, make([]byte, 23)...), &net.IPAddr{IP: net.ParseIP(ServerV6)}))
		Eventually(arrived).ShouldNot(BeZero())
		expectSeenAs(job, exitV4, exitV6)
		Expect(passed()).To(BeZero())
	})

	It("moves the gateway's own UDP flows too when its to is edited", func() {
		conn := hold(own, lab.UDP)[0]
		for _, step := range []struct{ to, seenAs string }{{", to: 10.2.1.9", "10.2.1.9"}, {"", "10.2.1.2"}, {", to: " + exitV4, exitV4}} {
			Expect(p.gateway.IP("addr replace 10.2.1.9/32 dev " + lab.Uplink)).To(Succeed())
			WritePolicy(p.gateway, onePolicy("{address: 10.2.1.2"+step.to+"}", ""))
			Expect(p.gateway.Tool("sync").Err()).To(Succeed())
			Expect(Must(conn.Ask()).Source.Addr().String()).To(Equal(step.seenAs))
		}
	})
})
