package kubernetes_test

import (
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

const electedV4, electedV6 = "10.2.1.100", "2001:db8:2::100"

var _ = Describe("an elected floating address", OnGateways, Slow, func() {
	var (
		s       *segment
		w, a, b *member
		open    *lab.Conn
		first   lab.Answer
		leaks   func() int
	)
	leaseHolder := func() *string { return s.api.Lease("ip-masq-leases", electedV4).Spec.HolderIdentity }
	holders := func() (names []string) {
		for _, m := range s.members {
			if m.has(electedV4) || m.has(electedV6) {
				names = append(names, m.name)
			}
		}
		return names
	}
	expectServed := func() {
		GinkgoHelper()
		for _, m := range s.members {
			m.awaitSources(electedV4, electedV6)
		}
		Expect(open.AskWithin(patience)).To(Equal(first))
		Expect(leaks()).To(BeZero())
	}
	// expectMove reports the time to a connection by the new holder, for which the contract has a limit.
	expectMove := func(what string, to *member, change func()) {
		GinkgoHelper()
		By(what)
		began := time.Now()
		change()
		Eventually(to.has, patience, "50ms").WithArguments(electedV4).Should(BeTrue())
		Eventually(w.pod.SeenAs, patience).WithArguments(lab.Flow{To: SSHV4, Timeout: NoAnswer}).Should(Equal(electedV4))
		AddReportEntry(what, time.Since(began))
	}
	expectHandOver := func(what string, to *member, change func()) {
		GinkgoHelper()
		expectMove(what, to, change)
		Eventually(holders, patience).Should(ConsistOf(to.name))
		expectServed()
	}
	// expectRefusal returns once a standby has found the Lease free, and has left the address alone.
	expectRefusal := func(standby *member, address string) {
		GinkgoHelper()
		Eventually(standby.kube.Output, patience).Should(ContainSubstring("a host answers ARP for " + address))
		Expect(standby.has(address)).To(BeFalse())
	}

	BeforeEach(func() {
		s = newSegment(sshBy(selectingNodes + `, floating: [` + electedV4 + `, "` + electedV6 + `"], check: "` + TLSV4 + `"`))
		s.api.DefineRows()
		v4, v6 := Count(s.Router, "ip saddr != "+electedV4+" tcp dport 22"), Count(s.Router, "ip6 saddr != "+electedV6+" tcp dport 22")
		leaks = func() int { return v4() + v6() }
		a, w = s.join("gateway-a", true), s.join("worker", false)
		Eventually(leaseHolder, patience).Should(HaveValue(Equal(a.name)))
		b = s.join("gateway-b", true)
		Eventually(b.kube.Output, patience).Should(ContainSubstring("attempting to acquire"))
		w.awaitSources(electedV4, electedV6)
		open = Must(w.pod.Dial(lab.Flow{To: SSHV4}))
		first = Must(open.Ask())
		expectServed()
	})

	It("is handed over by a holder that is cordoned, is deselected, fails its check or cannot forward", func() {
		Eventually(a.status, patience).Should(And(HaveKeyWithValue("gateways", "partner"), HaveKeyWithValue("holds", electedV4)))
		expectHandOver("a cordoned holder", b, func() { a.cordon(true) })
		Eventually(b.status, patience).Should(HaveKeyWithValue("holds", electedV4))
		Eventually(a.status, patience).Should(And(HaveKeyWithValue("gateways", "partner"), Not(HaveKey("holds"))))
		a.cordon(false)
		expectHandOver("a deselected holder", a, func() { b.label(false) })

		b.label(true)
		Eventually(b.Run, patience).WithArguments("cat", lab.DataDir+"/state.json").Should(ContainSubstring(`"candidate":"` + b.addr))
		expectHandOver("a holder that fails its check", b, func() {
			Expect(a.NFT("table ip fault { chain out { type filter hook output priority 0; tcp dport 443 drop; }; }")).To(Succeed())
		})
		Expect(a.NFT("delete table ip fault")).To(Succeed())
		Eventually(a.agent.Output, patience).Should(ContainSubstring("check passes again"))
		expectMove("a holder that cannot forward", a, func() { Expect(b.Sysctl("ipv4/ip_forward", "0")).To(Succeed()) })
		Expect(b.Sysctl("ipv4/ip_forward", "1")).To(Succeed())
		expectServed()

		By("no Node")
		b.label(false)
		a.label(false)
		Eventually(holders, patience).Should(BeEmpty())
		w.awaitDropped()
		Expect(leaks()).To(BeZero())
	})

	It("stays while the holder's pod is away, leaves a silent holder, and is let go by that one with no API server", func() {
		a.stopPod()
		expectRefusal(b, electedV4)
		expectServed()
		a.startPod()
		renewed := s.api.Lease("ip-masq-leases", electedV4).ResourceVersion
		Eventually(s.api.Lease, patience).WithArguments("ip-masq-leases", electedV4).ShouldNot(HaveField("ResourceVersion", renewed))
		Expect(leaseHolder()).To(HaveValue(Equal(a.name)))
		Eventually(a.status, patience).Should(HaveKey("holds"))

		expectMove("a silent holder", b, func() { a.plug(false) })
		Eventually(a.status, patience).ShouldNot(HaveKey("holds"))
		Expect(holders()).To(ConsistOf(a.name, b.name))
		s.api.Stop()
		a.plug(true)
		Eventually(holders, patience).Should(ConsistOf(b.name))
		Eventually(a.agent.Output, patience).Should(ContainSubstring("announces it"))
		expectServed()
	})

	It("is no address of the host's, and goes with its gateway and with an uninstall", func() {
		Expect(a.Listen(lab.Port)).To(Succeed())
		for own, elected := range map[string]string{a.addr: electedV4, a.addr6: electedV6} {
			Expect(s.Router.SeenBy(own)).Error().NotTo(HaveOccurred())
			Expect(s.Router.Probe(lab.Flow{To: elected, Timeout: NoAnswer})).Error().To(HaveOccurred())
		}
		for _, host := range []*lab.Host{a.Host, a.pod.Host} {
			Expect(host.SeenBy(ServerV4)).To(Equal(a.addr))
			Expect(host.SeenBy(ServerV6)).To(Equal(a.addr6))
		}

		By("another program's removing it")
		Expect(a.IP("addr del " + electedV4 + "/32 dev " + lab.Uplink)).To(Succeed())
		expectServed()

		expectMove("an uninstall", b, func() {
			a.stopPod()
			a.startAgent("--uninstall")
		})
		Expect(holders()).To(ConsistOf(b.name))

		By("an edit that names the worker's own address")
		s.members = []*member{w, b}
		s.apply(sshBy(selectingNodes + ", floating: " + w.addr))
		Eventually(holders, patience).Should(BeEmpty())
		expectRefusal(b, w.addr)
		Eventually(Diagnose, patience).WithArguments(w.Node).Should(ContainElement(BeFinding("fault", "gateways", "is a Node's own address")))
		Expect(w.Listen(lab.Port)).To(Succeed())
		Expect(s.Router.SeenBy(w.addr)).To(Equal(segmentRouter))
	})
})
