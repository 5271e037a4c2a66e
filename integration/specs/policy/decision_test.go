package policy_test

import (
	"net"
	"net/netip"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("The decision", func(backend lab.Backend) {
	DescribeTable("keeps the source for exempt ranges and masquerades the rest", func(main lab.Config) {
		node := NewNode(backend)
		network := lab.NewNetwork("pods", main, backend.Plugin(Exempting))
		web, db := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
		Expect(db.Listen(lab.Port)).To(Succeed())

		ExpectSources(web, map[string]string{
			"10.239.255.255": lab.NodeV4, "10.240.0.0": PodV4, "10.240.255.255": PodV4, "10.241.0.0": lab.NodeV4,
			"fd00:23f:ffff:ffff:ffff:ffff:ffff:ffff": lab.NodeV6, "fd00:240::1": PodV6, "fd00:241::1": lab.NodeV6,
			// Private ranges are not exempt unless asked for; link-local is.
			"192.168.0.9": lab.NodeV4, "169.254.10.1": PodV4,
			// Masquerade takes the address of the outgoing interface.
			"172.31.0.9": lab.SecondV4, "2001:db8:ffff::9": lab.SecondV6,
			db.V4(): PodV4, db.V6(): PodV6,
		})
		Expect(KeepsSourcePorts(web, ExemptV4, 600)).To(BeTrue())
		Expect(KeepsSourcePorts(web, ExemptV6, 40000)).To(BeTrue())

		Expect(web.Del(network)).To(Succeed())
		ExpectExempting(db)
		Expect(db.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("after bridge", lab.Bridge("cni0", SubnetV4, SubnetV6)),
		Entry("after ptp", lab.PTP(SubnetV4, SubnetV6)),
	)

	It("touches neither the node's own traffic nor addresses that it was not given", func() {
		node := NewNode(backend)
		network := Pods(backend, `{}`)
		Must(node.RunContainer("web", network))
		ExpectUntranslated(StartWithout(node, "stranger", network))
		Expect(node.SeenAs(lab.Flow{To: ElsewhereV4, From: GatewayV4})).To(Equal(GatewayV4))
		Expect(node.SeenAs(lab.Flow{To: ElsewhereV6, From: GatewayV6})).To(Equal(GatewayV6))
	})
})

var _ = OnEachBackend("The decision", func(backend lab.Backend) {
	DescribeTable("follows the lists", func(settings string, sources map[string]string) {
		ExpectSources(Must(NewNode(backend).RunContainer("web", Pods(backend, settings))), sources)
	},
		Entry("with an exception inside an exception",
			`{"nonMasqueradeCIDRs": ["10.0.0.0/8", "10.100.10.128/25", "fd00::/8"], "masqueradeCIDRs": ["10.100.10.0/24", "fd00:100::9"]}`,
			map[string]string{
				"10.100.9.255": PodV4, "10.100.10.0": lab.NodeV4, "10.100.10.127": lab.NodeV4, "10.100.10.128": PodV4, "10.100.11.0": PodV4,
				"fd00:100::8": PodV6, "fd00:100::9": lab.NodeV6, "fd00:100::a": PodV6,
			}),
		Entry("as an allow-list",
			`{"nonMasqueradeCIDRs": ["0.0.0.0/0", "::/0"], "masqueradeCIDRs": ["203.0.113.0/24", "2001:db8:113::/48"]}`,
			map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6, "198.18.0.9": PodV4, "2001:db8:114::9": PodV6}),
		Entry("with rfc1918", `{"nonMasqueradeCIDRs": ["rfc1918"]}`, map[string]string{
			"10.1.2.3": PodV4, "172.16.0.1": PodV4, "172.31.255.255": PodV4, "192.168.255.255": PodV4,
			"100.64.0.9": lab.NodeV4, ElsewhereV4: lab.NodeV4, "fd00:9::9": lab.NodeV6,
		}),
		Entry("with reserved, which ends at the last address", `{"nonMasqueradeCIDRs": ["reserved"]}`, map[string]string{
			"100.64.0.9": PodV4, "192.0.0.9": PodV4, "192.0.2.77": PodV4, "192.88.99.9": PodV4, "198.19.255.255": PodV4,
			"198.51.100.77": PodV4, "203.0.113.9": PodV4, "240.0.0.1": PodV4, "255.255.255.254": PodV4, "10.1.2.3": lab.NodeV4,
		}),
		Entry("with masqLinkLocal", `{"masqLinkLocal": true}`, map[string]string{"169.254.10.1": lab.NodeV4}),
		Entry("above the built-in layer, however short", `{"masqueradeCIDRs": ["0.0.0.0/0"]}`, map[string]string{"169.254.10.1": lab.NodeV4}),
		Entry("with enableIPv6 off", `{"enableIPv6": false}`, map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: PodV6}),
	)

	It("leaves unlisted flows to other rules with masquerade off", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend,
			`{"masquerade": false, "nonMasqueradeCIDRs": ["10.240.0.0/16"], "masqueradeCIDRs": ["10.128.0.0/16"]}`)))
		ExpectSources(web, map[string]string{ElsewhereV4: PodV4, ElsewhereV6: PodV6, "10.128.0.9": lab.NodeV4})

		Expect(node.Sh("iptables -t nat -A POSTROUTING -j SNAT --to-source " + lab.SpareV4)).To(Succeed())
		ExpectSources(web, map[string]string{ElsewhereV4: lab.SpareV4, ExemptV4: PodV4, "10.128.0.9": lab.NodeV4})
	})

	It("keeps the cluster range that a route announces, but not half of a default route", func() {
		network := Pods(backend, `{"masqueradeCIDRs": ["10.244.9.0/24"]}`)
		network.Plugins[0]["ipam"] = lab.HostLocal(SubnetV4, SubnetV6).With(`{"routes": [
			{"dst": "10.244.0.0/16"}, {"dst": "0.0.0.0/1"}, {"dst": "128.0.0.0/1"}, {"dst": "10.96.0.0/12"},
			{"dst": "fd00:244::/32"}, {"dst": "::/0"}]}`)
		ExpectSources(Must(NewNode(backend).RunContainer("web", network)), map[string]string{
			"10.244.2.9": PodV4, "10.244.9.9": lab.NodeV4, "10.96.0.9": lab.NodeV4, "10.1.2.3": lab.NodeV4,
			"fd00:244:2::9": PodV6, ElsewhereV6: lab.NodeV6,
		})
	})

	It("judges the destination after DNAT", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend, Exempting)))
		Expect(node.Sh(`
			iptables -t nat -A PREROUTING -d 10.96.0.10 -j DNAT --to-destination ` + ExemptV4 + `
			iptables -t nat -A PREROUTING -d 10.240.0.10 -j DNAT --to-destination ` + ElsewhereV4)).To(Succeed())
		ExpectSources(web, map[string]string{"10.96.0.10": PodV4, "10.240.0.10": lab.NodeV4})
	})

	DescribeTable("keeps the source of unicast, multicast and broadcast on one bridge", func(bridgeNetfilter string) {
		node := NewNode(backend)
		network := Pods(backend, `{"masqueradeCIDRs": ["0.0.0.0/0", "::/0"]}`)
		web, db := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
		setBridgeNetfilter(node, bridgeNetfilter)
		InBothFamilies(node, "$iptables -t nat -A POSTROUTING -j MASQUERADE", nil)

		for _, to := range []string{db.V4(), "224.0.0.1", "10.244.1.255", "255.255.255.255"} {
			Expect(datagramSource(web, db, PodV4, to)).To(Equal(PodV4), to)
		}
		for _, to := range []string{db.V6(), "ff02::1"} {
			Expect(datagramSource(web, db, PodV6, to)).To(Equal(PodV6), to)
		}
	},
		Entry("with br_netfilter on", "1"),
		Entry("with br_netfilter off", "0"),
	)

	// No router forwards to fe80::/10, so only bridged packets meet this setting.
	DescribeTable("for an IPv6 link-local neighbour", func(settings string, source OmegaMatcher) {
		node, network := NewNode(backend), Pods(backend, settings)
		web, db := Must(node.RunContainer("web", network)), Must(node.RunContainer("db", network))
		setBridgeNetfilter(node, "1")
		Expect(node.Sh("nsenter --net=" + db.NetNS + " ip address add fe80::99/64 dev eth0 nodad")).To(Succeed())
		index, _, _ := strings.Cut(Must(node.Run("nsenter", "--net="+web.NetNS, "ip", "link", "show", "eth0")), ":")
		Expect(datagramSource(web, db, PodV6, "fe80::99%"+index)).To(source)
	},
		Entry("keeps the source by default", `{}`, Equal(PodV6)),
		Entry("masquerades with masqLinkLocalIPv6", `{"masqLinkLocalIPv6": true}`, HavePrefix("fe80:")),
	)

	It("serves a container with IPv6 alone, and one with no address", func() {
		node := NewNode(backend)
		onlyV6 := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV6), backend.Plugin(Exempting))
		layer2 := lab.NewNetwork("other", lab.Config{"type": "bridge", "bridge": "cni1"}, backend.Plugin(Exempting))
		web, db := Must(node.RunContainer("web", onlyV6)), Must(node.RunContainer("db", layer2))
		ExpectSources(web, map[string]string{ExemptV6: PodV6, ElsewhereV6: lab.NodeV6})
		Expect(node.Plugin(db.Call("CHECK", layer2)).Err()).To(Succeed())
		Expect(web.Del(onlyV6)).To(Succeed())
		Expect(db.Del(layer2)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

func setBridgeNetfilter(node *lab.Node, value string) {
	GinkgoHelper()
	for _, key := range []string{"bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"} {
		if err := node.Sysctl(key, value); err != nil && value == "1" {
			SkipOutsideCI("needs the br_netfilter module")
		}
	}
}

// datagramSource returns the source that receiver sees on one datagram. Unlike
// a Probe it needs no answer, so the destination may be a group.
func datagramSource(sender, receiver *lab.Container, from, to string) string {
	GinkgoHelper()
	destination := netip.AddrPortFrom(netip.MustParseAddr(to), 5353)
	network := "udp6"
	if destination.Addr().Is4() {
		network = "udp4"
	}
	var in, out *net.UDPConn
	Expect(receiver.Do(func() (err error) {
		in, err = net.ListenUDP(network, &net.UDPAddr{Port: int(destination.Port())})
		return err
	})).To(Succeed())
	defer func() { Expect(in.Close()).To(Succeed()) }()
	Expect(sender.Do(func() (err error) {
		out, err = net.ListenUDP(network, &net.UDPAddr{IP: net.ParseIP(from)})
		return err
	})).To(Succeed())
	defer func() { Expect(out.Close()).To(Succeed()) }()

	Must(out.WriteToUDPAddrPort([]byte("?"), destination))
	Expect(in.SetDeadline(time.Now().Add(10 * time.Second))).To(Succeed())
	_, source, err := in.ReadFromUDPAddrPort(make([]byte, 1))
	Expect(err).NotTo(HaveOccurred(), to)
	return source.Addr().Unmap().String()
}
