package integration_test

import (
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// The control for all other specs: what listeners see with no ip-masq.
var _ = Describe("The lab", func() {
	DescribeTable("translates nothing until a rule says so", func(main lab.Config) {
		node := newNode(lab.NFT)
		web := must(node.RunContainer("web", lab.NewNetwork("pods", main)))
		expectSources(web, map[string]string{elsewhereV4: podV4, elsewhereV6: podV6, "172.31.0.9:22": podV4, "2001:db8:ffff::9": podV6})

		Expect(node.Sh("iptables -t nat -A POSTROUTING -j MASQUERADE; ip6tables -t nat -A POSTROUTING -j MASQUERADE")).To(Succeed())
		expectSources(web, map[string]string{
			elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6, "192.0.2.77": lab.NodeV4, "2001:db8:1::8": lab.NodeV6,
			"172.31.0.9:22": lab.SecondV4, "2001:db8:ffff::9": lab.SecondV6,
		})
	},
		Entry("after bridge", lab.Bridge("cni0", subnetV4, subnetV6)),
		Entry("after ptp", lab.PTP(subnetV4, subnetV6)),
	)

	It("plugs a container into a bridge without the plugin", func() {
		node := newNode(lab.NFT)
		must(node.RunContainer("first", lab.NewNetwork("pods", lab.Bridge("cni0", subnetV4))))
		web := must(node.NewContainer("web"))
		Expect(web.PlugInto("cni0", netip.MustParsePrefix("10.244.1.77/24"))).To(Succeed())
		Expect(node.Listen(lab.Port)).To(Succeed())
		Expect(web.SeenBy(gatewayV4)).To(And(Equal(web.V4()), Equal("10.244.1.77")))
	})

	It("keeps the disk over a reboot, and nothing else", func() {
		node := newNode(lab.Legacy)
		bootID := must(node.ReadFile("/proc/sys/kernel/random/boot_id"))
		Expect(node.Sh("touch /run/note /var/lib/cni/note /etc/cni/note; iptables -N CNI-IPM-NOTE")).To(Succeed())
		Expect(node.Leftovers()).To(HaveLen(1))
		Expect("/var/lib/cni/note").NotTo(BeAnExistingFile())

		Expect(node.Reboot()).To(Succeed())
		Expect(node.ReadFile("/proc/sys/kernel/random/boot_id")).NotTo(Equal(bootID))
		Expect(node.Sh("test ! -e /run/note -a -e /var/lib/cni/note -a -e /etc/cni/note")).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
