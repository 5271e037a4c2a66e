package diagnosis_test

import (
	"fmt"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func expectNoReply(c *lab.Container, to string) {
	GinkgoHelper()
	Expect(c.Probe(lab.Flow{To: to, Timeout: 200 * time.Millisecond})).Error().To(HaveOccurred())
}

var _ = OnEachBackend("trace and doctor", func(backend lab.Backend) {
	It("see a reply come back, and neither end hears of it", func() {
		c := newClinic(backend, clinicNetwork(backend, Exempting))
		c.sh("iptables -t nat -A PREROUTING -d 10.96.0.77 -p udp -j DNAT --to-destination " + ElsewhereV4 + ":53")
		inside, outside := tap(c.web.Host), tap(c.Outside)
		for _, to := range []string{ExemptV4, ElsewhereV4, ElsewhereV6} {
			Expect(traceOn(c.Node, "web", to)).To(HaveField("Reply.Outcome", "returns"))
		}
		Expect(traceOn(c.Node, "web", "10.96.0.77:5353", "-p", "udp")).To(HaveField("Reply.Outcome", "returns"))
		Expect(traceOn(c.Node, "web", ElsewhereV4, "-p", "icmp")).To(HaveField("Reply.Outcome", "not followed"))
		c.find("ok", "replies", "comes back")
		Expect(append(inside(), outside()...)).To(BeEmpty())
	})
})

var _ = Describe("trace and doctor", Label(lab.Nftables.Name), func() {
	var c *clinic
	BeforeEach(func() { c = newClinic(lab.Nftables, clinicNetwork(lab.Nftables, Exempting)) })

	DescribeTable("find what keeps a reply from its container", func(harm, to, words string) {
		c.sh(harm)
		expectNoReply(c.web, to)
		Expect(traceOn(c.Node, "web", to)).To(And(HaveField("Outcome", "left"), HaveField("Agrees", false), HaveField("Reply.Reason", ContainSubstring(words))))
		c.cure("warning", "replies", words)
		ExpectExempting(c.web)
	},
		Entry("a VPN's table", "ip route add default via 192.0.2.254 dev eth0 onlink table 52; ip rule add pref 5270 lookup 52", ElsewhereV4, "would leave by eth0"),
		Entry("the same for IPv6", "ip route add default via fe80::1 dev eth0 table 52; ip -6 rule add pref 5270 lookup 52", ElsewhereV6, "would leave by eth0"),
		Entry("a route that is gone", "ip route del 10.244.1.0/24 dev cni0", ExemptV4, "would leave by eth0"),
		Entry("a rule", "iptables -A FORWARD -i eth0 -j REJECT", ElsewhereV4, "-A FORWARD -i eth0 -j REJECT"),
		Entry("a policy", nativeForward(`policy drop; meta nfproto ipv4 accept; iifname cni0 accept`), ElsewhereV6, "the policy of chain through"),
		Entry("a policy in iptables-legacy", NeedsRealIptables, Slow, "iptables-legacy -P FORWARD DROP; iptables-legacy -A FORWARD -i cni0 -j ACCEPT", ElsewhereV4, "forward hook"),
	)

	It("send no refusal to the server that a reply seems to come from", func() {
		c.sh("iptables -A FORWARD -i eth0 -j REJECT; ip6tables -A FORWARD -i eth0 -p tcp -j REJECT --reject-with tcp-reset")
		refusals := Count(c.Outside, "meta l4proto { icmp, tcp }")
		for _, to := range []string{ElsewhereV4, ElsewhereV6} {
			Expect(traceOn(c.Node, "web", to)).To(HaveField("Reply.Outcome", "lost"))
		}
		Expect(refusals()).To(BeZero())
	})

	It("do not judge a reply that conntrack keeps in a zone", func() {
		c.sh("iptables -t raw -A PREROUTING -j CT --zone 5")
		Expect(c.web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		Expect(traceOn(c.Node, "web", ElsewhereV4)).To(And(HaveField("Agrees", true), HaveField("Reply.Outcome", "not followed")))
		c.expectContent()
	})

	It("tell of an exempt range that never answers, until it does", func() {
		Expect(c.Outside.NFT("table ip far { chain in { type filter hook prerouting priority 0; ip saddr 10.244.0.0/16 drop; }; }")).To(Succeed())
		for host := 1; host <= 3; host++ {
			c.expectContent()
			expectNoReply(c.web, fmt.Sprint("10.240.0.", host))
		}
		const words = "none of 3 recent connections to 10.240.0.0/16 was answered"
		Expect(c.find("warning", "replies", words).Remedy).To(ContainSubstring("route 10.244.1.0/24 to this node"))
		Expect(traceOn(c.Node, "web", ExemptV4)).To(HaveField("Notes", ConsistOf(ContainSubstring(words))))

		Expect(c.Outside.NFT("delete table ip far")).To(Succeed())
		Expect(c.web.SeenBy(ExemptV4)).To(Equal(PodV4))
		c.expectContent()
	})
})
