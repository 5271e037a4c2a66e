package diagnosis_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("doctor gives no good news", func() {
	It("of rules that it cannot read", Label(lab.Legacy.Name), NeedsRealIptables, func() {
		c := newClinic(lab.Legacy, clinicNetwork(lab.Legacy, Exempting))
		defer HideSbin(c.Node)()
		c.Path = []string{"/bin"}
		result := c.Tool("doctor")
		Expect(result.Code).To(Equal(1))
		Expect(result.Stdout).To(And(MatchRegexp(`\nok +drift +not checked: .*iptables`), Not(ContainSubstring("the kernel agrees"))))
	})

	It("of what no trace has shown", Label(lab.Nftables.Name), func() {
		c := newEmptyClinic(lab.Nftables, clinicNetwork(lab.Nftables, Exempting))

		By("other masqueraders, with no container")
		c.find("ok", "masqueraders", "not checked")

		By("a firewall that the trace does not reach")
		c.admit()
		c.sh("sysctl -w net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0")
		c.find("ok", "filter", "not checked: a trace from "+PodV4)
		c.sh("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")

		By("rp_filter, which drops a container's packets once a VPN's table has its range")
		c.sh(`sysctl -w net.ipv4.conf.all.rp_filter=1 net.ipv4.conf.cni0.rp_filter=1
			ip route add ` + SubnetV4 + ` dev eth0 table 51; ip rule add lookup 51`)
		c.sh(c.find("warning", "filter", "is dropped by rp_filter on cni0").Remedy)
		c.cure("warning", "replies", "would leave by eth0")
		ExpectExempting(c.web)

		By("rules whose policy is lost")
		c.write(PolicyFile, "sweep: [")
		c.sh("rm -r /var/lib/cni/ip-masq/policies")
		Expect(c.Tool("doctor").Stdout).To(MatchRegexp(`\nok +drift +not checked: the policy of .* is lost`))
	})

	It("of a NOTRACK rule that does no harm", Label(lab.Nftables.Name), func() {
		c := newClinic(lab.Nftables, clinicNetwork(lab.Nftables, `{"masquerade": false}`))
		c.sh(nativeRaw("ip saddr 10.244.0.0/16 notrack"))
		c.find("ok", "tracking", "its policy translates none")
	})
})
