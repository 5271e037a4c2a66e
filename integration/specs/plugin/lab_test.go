package plugin_test

import (
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// The control for all other specs: what listeners see with no ip-masq.
var _ = Describe("The lab", func() {
	DescribeTable("translates nothing until a rule says so", func(main lab.Config) {
		node := NewNode(lab.NFT)
		web := Must(node.RunContainer("web", lab.NewNetwork("pods", main)))
		ExpectSources(web, map[string]string{ElsewhereV4: PodV4, ElsewhereV6: PodV6, "172.31.0.9:22": PodV4, "2001:db8:ffff::9": PodV6})

		Expect(node.Sh("iptables -t nat -A POSTROUTING -j MASQUERADE; ip6tables -t nat -A POSTROUTING -j MASQUERADE")).To(Succeed())
		ExpectSources(web, map[string]string{
			ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6, "192.0.2.77": lab.NodeV4, "2001:db8:1::8": lab.NodeV6,
			"172.31.0.9:22": lab.SecondV4, "2001:db8:ffff::9": lab.SecondV6,
		})
	},
		Entry("after bridge", lab.Bridge("cni0", SubnetV4, SubnetV6)),
		Entry("after ptp", lab.PTP(SubnetV4, SubnetV6)),
	)

	It("plugs a container into a bridge without the plugin", func() {
		node := NewNode(lab.NFT)
		Must(node.RunContainer("first", lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4))))
		web := Must(node.NewContainer("web"))
		Expect(web.PlugInto("cni0", netip.MustParsePrefix("10.244.1.77/24"))).To(Succeed())
		Expect(node.Listen(lab.Port)).To(Succeed())
		Expect(web.SeenBy(GatewayV4)).To(And(Equal(web.V4()), Equal("10.244.1.77")))
	})

	It("keeps the disk over a reboot, and nothing else", func() {
		node := NewNode(lab.Legacy)
		bootID := Must(node.ReadFile("/proc/sys/kernel/random/boot_id"))
		Expect(node.Sh("touch /run/note /var/lib/cni/note /etc/cni/note; iptables -N CNI-IPM-NOTE")).To(Succeed())
		Expect(node.Leftovers()).To(HaveLen(1))
		Expect("/var/lib/cni/note").NotTo(BeAnExistingFile())

		Expect(node.Reboot()).To(Succeed())
		Expect(node.ReadFile("/proc/sys/kernel/random/boot_id")).NotTo(Equal(bootID))
		Expect(node.Sh("test ! -e /run/note -a -e /var/lib/cni/note -a -e /etc/cni/note")).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
