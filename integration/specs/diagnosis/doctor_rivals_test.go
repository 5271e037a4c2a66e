package diagnosis_test

import (
	"fmt"
	"net"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/vishvananda/netlink"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// nativeNAT returns a command that makes another program's source NAT chain.
func nativeNAT(priority int, rules string) string {
	return fmt.Sprintf(`nft 'table ip theirs { chain out { type nat hook postrouting priority %d; %s; }; }'`, priority, rules)
}

// addIPSet makes a set as the ipset program would.
func addIPSet(node *lab.Node, name, kind string, entries ...netlink.IPSetEntry) {
	GinkgoHelper()
	Expect(node.Do(func() error {
		err := netlink.IpsetCreate(name, kind, netlink.IpsetCreateOptions{})
		for i := 0; err == nil && i < len(entries); i++ {
			err = netlink.IpsetAdd(name, &entries[i])
		}
		return err
	})).To(Succeed())
}

var _ = OnEachBackend("doctor", func(backend lab.Backend) {
	var c *clinic
	BeforeEach(func() { c = newClinic(backend, clinicNetwork(backend, Exempting)) })
	// addRules lets a sync put our jumps back in their places.
	addRules := func(script string) {
		GinkgoHelper()
		c.sh(script)
		Expect(c.Tool("sync").Err()).To(Succeed())
	}

	DescribeTable("is content with a masquerader that our exemptions beat", func(rules string) {
		addRules(rules)
		Expect(c.web.SeenBy(ExemptV4)).To(Equal(PodV4))
		c.expectContent()
		ExpectExempting(c.web)
	},
		Entry("a catch-all", `iptables -t nat -A POSTROUTING -m comment --comment "it's \"ours\"; \$(false)" -j MASQUERADE`),
		Entry("one in nftables", nativeNAT(110, `oifname "eth0" counter masquerade`)),
		Entry("flannel", `iptables -t nat -N FLANNEL-POSTRTG
			iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE
			iptables -t nat -A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG`),
		Entry("ip-masq-agent", `iptables -t nat -N IP-MASQ-AGENT
			iptables -t nat -A IP-MASQ-AGENT -j MASQUERADE
			iptables -t nat -A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT`),
		Entry("Docker", `iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -o docker0 -j MASQUERADE`),
	)

	It("does not blame rules that cover no container", func() {
		addRules(`
			iptables -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
			iptables -t nat -A POSTROUTING -o docker0 -m addrtype --src-type LOCAL -j MASQUERADE
			iptables -t nat -A POSTROUTING ! -s 10.244.0.0/16 -j MASQUERADE
			iptables -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE`)
		c.expectContent()
		c.find("ok", "masqueraders", "no other rule comes before")
	})

	It("has no finding for kube-proxy's IPVS rule, wherever its jump stands", func() {
		addIPSet(c.Node, "KUBE-LOOP-BACK", "hash:ip,port,ip")
		c.sh("iptables -t nat -I KUBE-POSTROUTING -m set --match-set KUBE-LOOP-BACK dst,dst,src -j MASQUERADE")
		c.expectContent()
		c.sh("iptables -t nat -D POSTROUTING -j KUBE-POSTROUTING; iptables -t nat -I POSTROUTING -j KUBE-POSTROUTING")
		Expect(Complaints(c.Node)).NotTo(ContainElement(HaveField("Check", "masqueraders")))
	})

	DescribeTable("does not blame a rule that spares what is exempt", func(rules string) {
		addIPSet(c.Node, "pools", "hash:net",
			netlink.IPSetEntry{IP: net.IPv4(10, 244, 0, 0).To4(), CIDR: 16}, netlink.IPSetEntry{IP: net.IPv4(100, 96, 0, 0).To4(), CIDR: 11})
		addRules(rules)
		ExpectExempting(c.web)
		c.expectContent()
	},
		Entry("a hairpin by a set in nftables", nativeNAT(50, "ip saddr . ip daddr { 10.244.1.9 . 10.244.1.9 } masquerade")),
		Entry("an SNAT on a mark", "iptables -t nat -A POSTROUTING -m mark --mark 0x40 -j SNAT --to-source 192.0.2.77"),
		Entry("the same in nftables", nativeNAT(100, "meta mark 0x40 snat to 192.0.2.77")),
		Entry("Calico's sets", `iptables -t nat -N cali-POSTROUTING; iptables -t nat -A POSTROUTING -j cali-POSTROUTING
			iptables -t nat -A cali-POSTROUTING -m set --match-set pools src -m set ! --match-set pools dst -j MASQUERADE`),
		Entry("the same in nftables", nativeNAT(110, "ip saddr 10.244.0.0/16 ip daddr != { 10.244.0.0/16, 100.96.0.0/11 } masquerade")),
		Entry("a catch-all after an ACCEPT by a set", nativeNAT(50, "ip daddr { 10.0.0.0/8, 100.96.0.0/11 } accept; masquerade")),
		Entry("a rule for one port", "iptables -t nat -A POSTROUTING -p tcp --dport 25 -j MASQUERADE"),
	)

	It("finds an nftables rule that beats ours", func() {
		c.sh(`nft 'add table inet rival; add chain inet rival out { type nat hook postrouting priority 50; }; add rule inet rival out meta nfproto ipv4 masquerade'`)
		Expect(c.web.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))
		c.cure("fault", "masqueraders", "priority 50) beats our exemptions")
		ExpectExempting(c.web)
	})

	It("finds an ACCEPT in another table that our masquerade overrides", func() {
		const tunnel = "10.77.0.9"
		c.sh(nativeNAT(90, "ip daddr 10.77.0.0/16 accept"))
		Expect(c.web.SeenBy(tunnel)).To(Equal(lab.NodeV4))
		c.cure("warning", "accept", "spares 10.77.0.0/16 from NAT")
		Expect(c.web.SeenBy(tunnel)).To(Equal(PodV4))
	})
})

var _ = OnBackends([]lab.Backend{lab.NFT, lab.Legacy}, "doctor", func(backend lab.Backend) {
	// On iptables-nft the nftables table binds the exemptions, so only a fixed address can lose.
	const partner = "198.18.0.9"
	network := clinicNetwork(backend, lab.Config{"snat": lab.Config{"to": lab.SpareV4, "destinations": partner}}.With(Exempting).JSON())
	expectLoss := func(c *clinic) {
		GinkgoHelper()
		Expect(c.web.SeenBy(partner)).To(Equal(lab.NodeV4))
		Expect(c.web.SeenBy(ExemptV4)).To(Equal(map[lab.Backend]string{lab.NFT: PodV4, lab.Legacy: lab.NodeV4}[backend]))
	}
	inOtherVariant := map[lab.Backend]string{lab.NFT: "iptables-legacy", lab.Legacy: "iptables-nft"}[backend] + " -t nat -A POSTROUTING -o eth0 -j MASQUERADE"

	It("finds a rule that was put ahead of our jump", func() {
		c := newClinic(backend, network)
		c.sh("iptables -t nat -I POSTROUTING -o eth0 -j MASQUERADE")
		expectLoss(c)
		c.paste(c.find("fault", "masqueraders", "ahead of our jump"), "")
		c.expectContent()
		Expect(c.web.SeenBy(partner)).To(Equal(lab.SpareV4))
		ExpectExempting(c.web)
	})

	It("finds a masquerader in the other variant's table", NeedsRealIptables, func() {
		c := newClinic(backend, network)
		c.sh(inOtherVariant)
		expectLoss(c)
		c.cure("fault", "masqueraders", "is in another NAT table")
		Expect(c.web.SeenBy(partner)).To(Equal(lab.SpareV4))
		ExpectExempting(c.web)
	})

	It("only warns of one there that a packet shows to lose", NeedsRealIptables, func() {
		c := &clinic{Node: NewNode(backend), network: network}
		c.sh(inOtherVariant)
		c.furnish()
		c.admit()
		ExpectExempting(c.web)
		found := Complaints(c.Node)
		Expect(found).To(ConsistOf(BeFinding("warning", "masqueraders", "is in another NAT table")))
		c.paste(found[0], "")
		ExpectExempting(c.web)
		next := Must(c.RunContainer("next", network))
		ExpectExempting(next)
		Expect(c.Run("nft", "list", "table", "inet", "cni_ip_masq")).To(ContainSubstring(next.V4()))
	})

	It("lets an ACCEPT in our own table be, since it holds", func() {
		c := newClinic(backend, network)
		c.sh("iptables -t nat -I POSTROUTING 2 -d 10.77.0.0/16 -j ACCEPT")
		Expect(c.web.SeenBy("10.77.0.9")).To(Equal(PodV4))
		c.expectContent()
	})
})

var _ = Describe("doctor", Label(lab.Nftables.Name), func() {
	network := clinicNetwork(lab.Nftables, Exempting)

	It("sees that a rule which comes first spares what is exempt", func() {
		c := newClinic(lab.Nftables, network, nativeNAT(50, "ip daddr 10.0.0.0/8 accept; ip daddr 10.0.0.0/8 drop; masquerade"))
		ExpectExempting(c.web)
		c.find("ok", "masqueraders", "another rule takes the connections that no setting names: masquerade in table ip theirs")
		Expect(Complaints(c.Node)).NotTo(ContainElement(HaveField("Check", "masqueraders")))
	})

	DescribeTable("finds a rule that takes only a part of what is exempt, and without a trace warns of it", func(rules, to string) {
		c := newClinic(lab.Nftables, network, nativeNAT(50, rules))
		Expect(c.diagnoseWithoutTrace()).To(ContainElement(BeFinding("warning", "masqueraders", "may come before our exemptions")))
		found := c.find("fault", "masqueraders", "beats our exemptions")
		Expect(c.web.SeenBy(to)).To(Equal(lab.NodeV4))
		c.paste(found, "")
		Expect(c.web.SeenBy(to)).To(Equal(PodV4))
	},
		Entry("a range inside it", "ip daddr 10.240.77.0/24 masquerade", "10.240.77.9"),
		Entry("all but its upper half", "ip daddr != 10.240.128.0/17 oif eth0 masquerade", "10.240.0.9"),
		Entry("what an earlier rule leaves", "ip daddr 10.240.0.0/17 accept; ip saddr 10.244.0.0/16 oifname eth0 masquerade", "10.240.200.9"),
	)

	It("does not blame a masquerader for the node's own address, which no packet leaves for", func() {
		exemptingNode := clinicNetwork(lab.Nftables, lab.Config{"nonMasqueradeCIDRs": []string{lab.NodeV4}}.JSON())
		c := newClinic(lab.Nftables, exemptingNode, nativeNAT(50, "ip daddr != 10.244.0.0/16 masquerade"))
		c.expectContent()
	})

	It("traces each policy of a network", func() {
		c := newEmptyClinic(lab.Nftables, network)
		c.write(PolicyFile, "workloads: [{match: {K8S_POD_NAME: billing}, nonMasqueradeCIDRs: [100.96.0.0/11]}]")
		c.admit()
		c.sh(nativeNAT(50, "ip daddr { 100.96.0.0/11, 198.18.0.0/24 } masquerade"))
		c.expectContent()
		billing := RunNamedPod(c.Node, network, "c1", "shop", "billing")
		Expect(c.find("fault", "masqueraders", "is seen as "+lab.NodeV4).Remedy).To(HavePrefix("ip-masq trace " + billing.V4() + " 100."))
	})

	It("traces a rule that it cannot read, and deletes nothing", func() {
		c := newClinic(lab.Nftables, network, nativeNAT(50, "ip daddr { 10.240.0.0/16, 100.96.0.0/11 } masquerade"))
		Expect(c.diagnoseWithoutTrace()).To(ContainElement(BeFinding("warning", "masqueraders", "trace an exempt destination")))
		before := Must(c.Run("nft", "list", "table", "ip", "theirs"))
		result := c.try(c.find("fault", "masqueraders", "is seen as "+lab.NodeV4), "")
		Expect(result.Stdout).To(ContainSubstring("masquerade in table ip theirs, chain out"))
		Expect(c.Run("nft", "list", "table", "ip", "theirs")).To(Equal(before))
	})

	DescribeTable("finds connections that contradict the policy, and the rule that takes them", func(to, words string) {
		fixed := lab.Config{"snat": []lab.Config{{"to": lab.SpareV4, "destinations": []string{"198.18.0.0/24"}}}}.With(Exempting)
		c := newClinic(lab.Nftables, clinicNetwork(lab.Nftables, fixed.JSON()),
			"iptables -t mangle -A PREROUTING -p udp -j MARK --or-mark 0x40", nativeNAT(50, "meta mark 0x40 oifname eth0 snat to 192.0.2.77"))
		c.expectContent()
		Expect(c.web.SeenAs(lab.Flow{Protocol: lab.UDP, To: to})).To(Equal("192.0.2.77"))
		found := c.find("fault", "flows", "is seen as 192.0.2.77, "+words+", and a new one would be wrong too, because of snat in table ip theirs")
		Expect(c.try(found, "").Stdout).To(ContainSubstring("Seen as:  192.0.2.77"))
	}, Entry("an exemption", ExemptV4, "not "+PodV4), Entry("an snat entry", "198.18.0.9", "not "+lab.SpareV4))

	It("does not blame the policy for connections that are older than it", func() {
		c := newClinic(lab.Nftables, network)
		talkTo := func(host int) { OpenFlow(c.web, lab.Flow{To: fmt.Sprint("198.18.0.", host)}) }
		exempt := func(prefix string) {
			c.write(PolicyFile, "nonMasqueradeCIDRs: ["+prefix+"]")
			Expect(c.Tool("sync").Err()).To(Succeed())
		}
		for host := 1; host <= 9; host++ {
			talkTo(host)
		}
		exempt("198.18.0.1")
		c.expectContent()
		c.find("ok", "flows", "began under other rules")
		var untraced Diagnosis
		Expect(c.diagnoseWithoutTrace()).To(ContainElement(BeFinding("warning", "flows", "no trace can tell"), &untraced))
		c.paste(untraced, "")

		exempt("198.18.0.0/24")
		c.paste(c.find("warning", "flows", "than the 8 that were traced"), "")
	})

	DescribeTable("keeps a masquerader that others rely on", func(use func(*clinic)) {
		c := newClinic(lab.Nftables, network, nativeNAT(50, "oifname eth0 masquerade"))
		Expect(c.find("fault", "masqueraders", "If nothing else relies on it").Remedy).To(ContainSubstring("delete rule"))
		use(c)
		Expect(c.find("fault", "masqueraders", "Other connections rely on it").Remedy).To(HavePrefix("ip-masq trace"))
	},
		Entry("a container of another network", func(c *clinic) { StartWithout(c.Node, "guest", OtherPods(lab.Nftables, `{}`)) }),
		Entry("a machine behind the node", func(c *clinic) {
			Expect(c.Outside.SeenAs(lab.Flow{From: "172.31.0.7", To: "198.18.0.9"})).NotTo(BeEmpty())
		}),
		Entry("the node itself", func(c *clinic) { Expect(c.SeenAs(lab.Flow{From: GatewayV4, To: ElsewhereV4})).To(Equal(lab.NodeV4)) }),
	)

	DescribeTable("is content with bridge's ipMasq, which does no harm", func(rulesIn string) {
		c := newClinic(lab.Nftables, Publishing(lab.Nftables, rulesIn, Exempting))
		c.expectContent()
		ExpectExempting(c.web)
		Expect(c.web.Del(c.network)).To(Succeed())
	}, Entry(nil, "iptables"), Entry(nil, "nftables"))

	DescribeTable("names the source of a conflist that a program rewrites", func(path, source string) {
		settings := lab.Config{"masqueradeAll": true}.With(Exempting).JSON()
		c := newClinic(lab.Nftables, Publishing(lab.Nftables, "nftables", settings))
		Expect(c.EmptyFolders("/var/lib/rancher")).To(Succeed())
		c.sh("rm '" + clinicConflist + "'")
		text := lab.NewNetwork("pods", lab.Config{"type": "flannel"}, lab.Nftables.Plugin(settings)).JSON()
		c.write(path, text)
		found := c.find("warning", "policy", "masqueradeAll")
		Expect(found.Remedy).To(ContainSubstring(source))
		c.paste(found, "")
		Expect(c.ReadFile(path)).To(Equal(text))
	},
		Entry("flannel's", ConfDir+"10-flannel.conflist", "configmap kube-flannel-cfg"),
		Entry("k3s's", "/var/lib/rancher/k3s/agent/etc/cni/net.d/10-flannel.conflist", "--flannel-cni-conf"),
	)

	It("has no finding for an ACCEPT of what IPsec covers, which keeps its source", func() {
		c := newClinic(lab.Nftables, network, `
			ip xfrm policy add src 10.244.0.0/16 dst 10.77.0.0/16 dir out tmpl src 192.0.2.1 dst 192.0.2.254 proto esp mode tunnel
			iptables -t nat -A POSTROUTING -m policy --dir out --pol ipsec -j ACCEPT`)
		c.expectContent()
		Expect(c.Tool("explain", "web", "10.77.0.9").Stdout).To(And(ContainSubstring("keep"), ContainSubstring("an IPsec policy of the node covers")))
	})

	It("edits the file of a network that reads no folder", func() {
		c := newClinic(lab.Nftables, clinicNetwork(lab.Nftables, `{"configPaths": ["/etc/cni/only.yaml"]}`),
			"echo {} >/etc/cni/only.yaml; iptables -t nat -A POSTROUTING -d 10.77.0.0/16 -j ACCEPT")
		found := c.find("warning", "accept", "10.77.0.0/16")
		_, addition, _ := strings.Cut(found.Remedy, "# add ")
		c.paste(found, addition)
		c.expectContent()
		Expect(c.web.SeenBy("10.77.0.9")).To(Equal(PodV4))
	})
})
