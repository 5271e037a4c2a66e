package integration_test

import (
	"encoding/binary"
	"net"
	"slices"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = onEachBackend("Translation", func(backend lab.Backend) {
	start := func(settings string) *lab.Container {
		GinkgoHelper()
		return must(newNode(backend).RunContainer("web", pods(backend, settings)))
	}

	It("snat takes the first entry that matches destination, protocol and port", func() {
		web := start(`{"nonMasqueradeCIDRs": ["10.240.0.0/16"], "snat": [
			{"to": "192.0.2.9", "protocol": "tcp", "ports": [22, "8000-8100"]},
			{"to": "192.0.2.10", "destinations": ["10.128.0.0/16", "10.240.0.0/12"]},
			{"to": "2001:db8:1::9", "protocol": "udp"}]}`)
		for flow, source := range map[lab.Flow]string{
			{To: "203.0.113.9:22"}:                    "192.0.2.9",
			{To: "203.0.113.9:22", Protocol: lab.UDP}: lab.NodeV4,
			{To: "203.0.113.9:7999"}:                  lab.NodeV4,
			{To: "203.0.113.9:8000"}:                  "192.0.2.9",
			{To: "203.0.113.9:8100"}:                  "192.0.2.9",
			{To: "203.0.113.9:8101"}:                  lab.NodeV4,
			{To: "10.128.0.9:22"}:                     "192.0.2.9",
			{To: "10.128.0.9:80"}:                     "192.0.2.10", // a floating address: the node does not hold it
			{To: "10.241.0.9:80", Protocol: lab.UDP}:  "192.0.2.10",
			{To: "10.240.0.9:22"}:                     podV4,
			{To: "[2001:db8:113::9]:22"}:              lab.NodeV6,
			{To: elsewhereV6, Protocol: lab.UDP}:      "2001:db8:1::9",
		} {
			Expect(web.SeenAs(flow)).To(Equal(source), "%+v", flow)
		}
	})

	It("toPorts binds masquerade and snat, weighted by size, and spares exempt flows", func() {
		web := start(`{"toPorts": "2000-2999,5000-8999", "nonMasqueradeCIDRs": ["10.240.0.0/16"],
			"snat": [{"to": "192.0.2.9", "destinations": ["10.128.0.0/16"]}]}`)
		for to, source := range map[string]string{elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6, "10.128.0.9": "192.0.2.9"} {
			inSmallRange := 0
			for i := range 400 {
				answer := must(web.Probe(lab.Flow{To: to, Protocol: []string{lab.TCP, lab.UDP}[i%2]}))
				Expect(answer.Source.Addr().String()).To(Equal(source))
				Expect(answer.Source.Port()).To(Or(BeNumerically("~", 2499.5, 500), BeNumerically("~", 6999.5, 2000)))
				if answer.Source.Port() < 3000 {
					inSmallRange++
				}
			}
			// A fifth is 80, with a standard deviation of 8. An even split is 200.
			Expect(inSmallRange).To(BeNumerically("~", 80, 50), to)
		}
		Expect(keepsSourcePorts(web, exemptV4, 40000)).To(BeTrue())
	})

	It("toPorts still masquerades a protocol that has no ports", func() {
		node := newNode(backend)
		web := must(node.RunContainer("web", pods(backend, `{"toPorts": "2000-2999"}`)))
		const experimental = "ip4:253"
		Expect(firstRawPacket(web, node.Outside, experimental, elsewhereV4)).To(Equal(rawPacket{from: lab.NodeV4, to: elsewhereV4}))
	})

	It("snat and toPorts apply to SCTP", func() {
		node := newNode(backend)
		web := must(node.RunContainer("web", pods(backend, `{"toPorts": "2000-2999", "snat": [{"to": "192.0.2.9", "protocol": "sctp", "ports": [80]}]}`)))
		// A packet made by hand needs no SCTP in the kernel, nor with this a checksum.
		Expect(node.Sysctl("netfilter/nf_conntrack_checksum", "0")).To(Succeed())
		out, in := rawSockets("ip4:132", web.Host, node.Outside)
		for port, source := range map[byte]string{80: "192.0.2.9", 81: lab.NodeV4} {
			header := []byte{0, 7, 0, port, 0, 0, 0, 0, 0, 0, 0, 0}
			initChunk := []byte{1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1}
			must(out.WriteToIP(append(header, initChunk...), &net.IPAddr{IP: net.ParseIP(elsewhereV4)}))
			packet := make([]byte, 128)
			_, from, err := in.ReadFromIP(packet)
			Expect(err).NotTo(HaveOccurred())
			Expect(from.String()).To(Equal(source))
			Expect(binary.BigEndian.Uint16(packet)).To(BeNumerically("~", 2499.5, 500))
		}
	})

	DescribeTable("randomFully", func(settings string, keepsPorts bool) {
		web := start(settings)
		expectSources(web, map[string]string{elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6})
		Expect(keepsSourcePorts(web, elsewhereV4, 40000)).To(Equal(keepsPorts))
		Expect(keepsSourcePorts(web, elsewhereV6, 40000)).To(Equal(keepsPorts))
	},
		Entry("is on by default", needsRandomFully, `{}`, false),
		Entry("can be asked for", needsRandomFully, `{"randomFully": true}`, false),
		Entry("can be turned off", `{"randomFully": false}`, true),
	)

	DescribeTable("masqueradeInterfaces", func(settings string, sources map[string]string) {
		expectSources(start(settings), sources)
	},
		Entry("takes names", `{"masqueradeInterfaces": ["eth0", "ens"]}`,
			map[string]string{elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6, "172.31.0.9": podV4, "2001:db8:ffff::9": podV6}),
		Entry("takes patterns", `{"masqueradeInterfaces": ["ens*"]}`,
			map[string]string{elsewhereV4: podV4, elsewhereV6: podV6, "172.31.0.9": lab.SecondV4, "2001:db8:ffff::9": lab.SecondV6}),
		Entry("binds snat too", `{"masqueradeInterfaces": ["eth0"], "snat": [{"to": "192.0.2.9"}]}`,
			map[string]string{elsewhereV4: "192.0.2.9", "172.31.0.9": podV4}),
	)

	DescribeTable("a stray reset to a masqueraded destination, then one to an exempt range", func(settings string, v4, v6 rawPacket) {
		node := newNode(backend)
		network := pods(backend, lab.Config{}.With(settings).With(exempting).JSON())
		// The firewall plugin accepts all that a container sends, from the top of FORWARD.
		network.Plugins = slices.Insert(network.Plugins, 1, lab.Config{"type": "firewall", "backend": "iptables"})
		web := must(node.RunContainer("web", network))
		expectExempting(web)
		Expect(firstRawPacket(web, node.Outside, "ip4:tcp", elsewhereV4, exemptV4)).To(Equal(v4))
		Expect(firstRawPacket(web, node.Outside, "ip6:tcp", elsewhereV6, exemptV6)).To(Equal(v6))
		Expect(web.Check(network)).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("leaves untranslated with dropInvalid off", `{"dropInvalid": false}`, rawPacket{podV4, elsewhereV4}, rawPacket{podV6, elsewhereV6}),
		Entry("only the second leaves by default", `{}`, rawPacket{podV4, exemptV4}, rawPacket{podV6, exemptV6}),
	)
})

type rawPacket struct{ from, to string }

// rawSockets opens one on each host, for a network such as "ip4:tcp".
func rawSockets(network string, sender, receiver *lab.Host) (out, in *net.IPConn) {
	GinkgoHelper()
	open := func(host *lab.Host) (conn *net.IPConn) {
		Expect(host.Do(func() (err error) {
			conn, err = net.ListenIP(network, nil)
			return err
		})).To(Succeed())
		DeferCleanup(conn.Close)
		Expect(conn.SetDeadline(time.Now().Add(10 * time.Second))).To(Succeed())
		return conn
	}
	return open(sender), open(receiver)
}

// firstRawPacket sends one packet to each destination in turn, and returns the
// first that arrives. Read as TCP, it is a reset that belongs to no connection.
func firstRawPacket(sender *lab.Container, receiver *lab.Host, network string, destinations ...string) rawPacket {
	GinkgoHelper()
	out, in := rawSockets(network, sender.Host, receiver)
	const sourcePort, headerWords, reset = 7, 5, 0x04
	for i, to := range destinations {
		header := make([]byte, 4*headerWords)
		binary.BigEndian.PutUint16(header, sourcePort)
		header[3], header[12], header[13] = byte(i), headerWords<<4, reset
		must(out.WriteToIP(header, &net.IPAddr{IP: net.ParseIP(to)}))
	}
	for header := make([]byte, 128); ; {
		_, from, err := in.ReadFromIP(header)
		Expect(err).NotTo(HaveOccurred())
		if binary.BigEndian.Uint16(header) == sourcePort {
			return rawPacket{from: from.String(), to: destinations[header[3]]}
		}
	}
}
