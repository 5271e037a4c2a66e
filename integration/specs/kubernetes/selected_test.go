package kubernetes_test

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func sshBy(gatewayKeys string) string {
	return "gateways: [{name: partner, " + gatewayKeys + "}]\nsnat: [{gateway: partner, protocol: tcp, ports: [22]}]\n"
}

var _ = Describe("a gateway by label", OnGateways, Slow, func() {
	It("follows its Nodes as they come, are cordoned and go, and lets nothing out while it has none", func() {
		s := newSegment(sshBy(selectingNodes))
		w, a, b := s.join("worker", false), s.join("gateway-a", false), s.join("gateway-b", false)
		direct := Count(s.Router, "ip saddr "+w.addr+" tcp dport 22")

		By("no Node")
		w.awaitDropped()
		Expect(w.pod.Check(w.FirstNetwork())).To(Succeed())
		Eventually(w.events, patience).WithArguments("NoGatewayNodes").Should(ConsistOf(ContainSubstring("matches the nodeSelector " + egressLabel + "= of the gateway partner")))
		ExpectComplaint(w.Node, "fault", "gateways", "the gateway partner has no Node")
		Expect(w.Tool("explain", "pod", SSHV4).Stdout).To(ContainSubstring("no Node with an IPv4 InternalIP matches"))

		By("one, and then two")
		a.label(true)
		w.awaitSources(a.addr, a.addr6)
		open := Must(w.pod.Dial(lab.Flow{To: SSHV4}))
		first := Must(open.Ask())
		b.label(true)
		w.awaitSources(a.addr, a.addr6, b.addr, b.addr6)
		b.awaitSources(b.addr, b.addr6)
		for _, m := range s.members {
			Eventually(Complaints, patience).WithArguments(m.Node).ShouldNot(ContainElement(HaveField("Check", BeElementOf("gateways", "drift"))), m.name)
		}

		By("a cordoned one, which serves only while the other is silent")
		a.cordon(true)
		w.awaitSources(b.addr, b.addr6)
		Expect(open.Ask()).To(Equal(first))
		Expect(w.Tool("explain", "pod", SSHV4).Stdout).To(MatchRegexp(a.addr + `, as .*: up, cordoned\n.*` + b.addr + `, as .*: up\n`))
		Expect(w.Tool("policy").Stdout).To(ContainSubstring("the gateway partner has gateway-a (" + a.addr + ", cordoned), gateway-b (" + b.addr + ")"))
		Expect(w.Tool("metrics").Stdout).To(ContainSubstring(`ip_masq_gateway_selected_nodes{gateway="partner"} 2`))
		b.plug(false)
		w.awaitSources(a.addr, a.addr6)
		b.plug(true)
		w.awaitSources(b.addr, b.addr6)

		By("an edit of the selector, which ends no connection while the API server is away")
		s.api.Stop()
		s.apply(sshBy("nodeSelector: {matchExpressions: [{key: " + egressLabel + ", operator: Exists}]}"))
		for _, m := range s.members {
			Eventually(m.ReadFile, patience).WithArguments(lab.DataDir + "/state.json").Should(ContainSubstring(`{"selector":"` + egressLabel + `","id":""}`))
			Expect(m.Tool("sync").Err()).To(Succeed())
		}
		Expect(open.Ask()).To(Equal(first))
		Expect(s.Router.Do(s.api.Resume)).To(Succeed())
		a.cordon(false)
		w.awaitSources(a.addr, a.addr6, b.addr, b.addr6)
		Expect(open.Ask()).To(Equal(first))

		By("more than the mark can number")
		s.apply(sshBy(selectingNodes) + `gatewayMark: "0x1003"` + "\n")
		c := s.join("gateway-0", true)
		w.awaitSources(c.addr, c.addr6, a.addr, a.addr6)
		Eventually(w.events, patience).WithArguments("TooManyGatewayNodes").Should(ConsistOf(ContainSubstring("only the first 2 by name are used")))

		By("none again")
		for _, m := range []*member{a, b, c} {
			m.label(false)
		}
		w.awaitDropped()
		Eventually(a.Run, patience).WithArguments("ip", "link").ShouldNot(ContainSubstring("cnimasq"))
		Expect(direct()).To(BeZero())
	})

	It("admits just the cluster's Nodes by kubernetes-nodes, and none of their pods to the tunnels' port", func() {
		s := newSegment(sshBy("from: [kubernetes-nodes], nodes: [{address: 10.2.1.10}]"))
		gateway, w := s.join("gateway", false), s.join("worker", false)
		w.awaitSources(gateway.addr, gateway.addr6)
		Expect(gateway.NFT("table ip watch { chain out { type filter hook postrouting priority 0; ip saddr " + PodV4 + " udp dport 8479 counter; }; }")).To(Succeed())
		forwarded := func(to string) (string, error) {
			_, _ = gateway.pod.Probe(lab.Flow{Protocol: lab.UDP, To: to + ":8479", Timeout: NoAnswer}) // nothing answers there
			return gateway.Run("nft", "list", "table", "ip", "watch")
		}
		Expect(forwarded(w.addr)).To(ContainSubstring("packets 0 "))
		Expect(forwarded(ServerV4)).NotTo(ContainSubstring("packets 0 "))

		By("a machine that is no Node any more, and does not know")
		w.stopPod()
		s.api.Delete(w.node())
		w.awaitDropped()
		w.register()
		w.awaitSources(gateway.addr, gateway.addr6)
	})
})

var _ = Describe("a Node's status", Label(lab.Nftables.Name), Slow, func() {
	It("shows an edit arriving and a bad one, and is written only for a change", func() {
		s := newSegment("")
		s.api.DefineRows()
		m := s.join("worker", false)
		await := func(field string, value any) {
			GinkgoHelper()
			Eventually(m.status, patience).Should(HaveKeyWithValue(field, value))
		}
		await("pods", BeEquivalentTo(1))
		await("policy", "InForce")
		Expect(s.api.Row(m.name).GetOwnerReferences()).To(ConsistOf(And(HaveField("Kind", "Node"), HaveField("UID", m.node().UID))))
		revision := m.status()["revision"]
		Expect(m.Tool("policy").Stdout).To(ContainSubstring(fmt.Sprint("policy ", revision, "\n")))

		s.editConfigMap("nonMasqueradeCIDRs: [198.51.100.0/24]\n")
		await("policy", "Pending")
		m.mountConfigMap()
		await("policy", "InForce")
		Expect(m.status()).NotTo(HaveKeyWithValue("revision", revision))
		Expect(m.Tool("explain", "pod", ServerV4).Stdout).To(And(ContainSubstring("keep"), Not(ContainSubstring("Drift"))))
		revision = m.status()["revision"]

		s.apply("nonMasqueradeCIDRs: [10.0.0.0/33]\n")
		await("policy", "Rejected")
		await("messages", ContainElement(ContainSubstring("10.0.0.0/33")))
		Expect(m.status()).To(And(HaveKeyWithValue("revision", revision), HaveKeyWithValue("faults", ContainSubstring("policy"))))

		By("heartbeats, syncs and a restart of ip-masq-kube")
		stopAgent(m.kube)
		Eventually(s.api.Watching, patience).WithArguments("ipmasqnodes", "metadata.name="+m.name).Should(BeZero())
		writes := s.api.RowWrites()
		m.startKube()
		Eventually(s.api.Watching, patience).WithArguments("ipmasqnodes", "metadata.name="+m.name).Should(Equal(1))
		Consistently(func() int {
			m.register()
			m.Tool("sync")
			return s.api.RowWrites()
		}, "2s", "500ms").Should(Equal(writes))

		By("its deletion")
		s.api.Delete(s.api.Row(m.name))
		await("policy", "Rejected")
	})
})
