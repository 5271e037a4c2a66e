package repair_test

import (
	"net"
	"strconv"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// With ip6tables-legacy 1.8.9, portmap takes any old rule in its chain for the new one.
var _ = Describe("A container that returns after a reboot with saved rules, on ip6tables-legacy,", Label(lab.Legacy.Name, "cleanup"), NeedsRealIptables, func() {
	var (
		node    *lab.Node
		network lab.Network
	)
	// boot starts a job on the first address, and reboots.
	boot := func(main lab.Config, portmapFirst bool) {
		GinkgoHelper()
		ours := lab.Legacy.Plugin(`{"capabilities": {"portMappings": true}}`)
		network = lab.NewNetwork("pods", main, ours, lab.Portmap())
		if portmapFirst {
			network = lab.NewNetwork("pods", main, lab.Portmap(), ours)
		}
		keepLeasesIn("/run/leases", network)
		node = NewNode(lab.Legacy)
		Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", network.JSON())).To(Succeed())
		Expect(Must(node.NewContainer("web")).Publish(lab.TCP, 8080).Add(network)).To(Succeed())
		restore := Must(node.SaveRules(lab.Legacy))
		Expect(node.Reboot()).To(Succeed())
		Expect(restore()).To(Succeed())
	}
	web := func(ports ...int) *lab.Container {
		GinkgoHelper()
		c := Must(node.NewContainer("web"))
		for _, port := range ports {
			c.Publish(lab.TCP, port)
		}
		Expect(c.Listen(lab.Port)).To(Succeed())
		return c
	}
	expectAnswer := func(from *lab.Host, port int, name string) {
		GinkgoHelper()
		Expect(node.Listen(uint16(port))).To(Succeed())
		flow := lab.Flow{To: net.JoinHostPort(lab.NodeV6, strconv.Itoa(port))}
		Expect(from.Probe(flow)).To(HaveField("By", name), "from %s to port %d", from.Name, port)
	}

	DescribeTable("has its host ports", func(main lab.Config, portmapFirst bool, address string, ports []int) {
		boot(main, portmapFirst)
		c := web(ports...).Pin(address)
		Expect(c.Add(network)).To(Succeed())
		for _, port := range ports {
			expectAnswer(node.Outside, port, "web")
			expectAnswer(c.Host, port, "web")
		}
		if ports[0] != 8080 {
			expectAnswer(node.Outside, 8080, node.Name)
		}
		Expect(c.Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring(PortmapChain("pods", "web")))
	},
		Entry("on another address", lab.Bridge("cni0", SubnetV6), true, "fd00:244:1::9", []int{8080}),
		Entry("on its old address, with other ports", lab.Bridge("cni0", SubnetV6), true, PodV6, []int{8081, 8082}),
		Entry("with both changed, on ptp", lab.PTP(SubnetV6), true, "fd00:244:1::9", []int{8081}),
		Entry("with both changed, if our entry is before portmap's", lab.Bridge("cni0", SubnetV6), false, "fd00:244:1::9", []int{8081}),
	)

	It("has its host port if another's ADD sweeps between portmap's and ours", func() {
		boot(lab.Bridge("cni0", SubnetV6), true)
		c := web(8080).Pin("fd00:244:1::9")
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())

		heir := Must(node.NewContainer("heir")).Pin(PodV6)
		Expect(heir.Listen(lab.Port)).To(Succeed())
		Expect(heir.Add(network)).To(Succeed())
		expectAnswer(node.Outside, 8080, node.Name)

		add := c.Call("ADD", network)
		add.Input["runtimeConfig"] = lab.Config{"portMappings": c.Capabilities["portMappings"]}
		Expect(node.Plugin(add).Err()).To(Succeed())
		expectAnswer(node.Outside, 8080, "web")
	})
})
