package policy_test

import (
	"fmt"

	"github.com/coreos/go-iptables/iptables"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// plant appends a rule in both families, with the node's own variant of iptables.
func plant(node *lab.Node, backend lab.Backend, table, chain string, rule ...string) {
	GinkgoHelper()
	for protocol, command := range map[iptables.Protocol]string{iptables.ProtocolIPv4: "iptables", iptables.ProtocolIPv6: "ip6tables"} {
		Expect(node.Do(func() error {
			tool, err := iptables.New(iptables.IPFamily(protocol), iptables.Path(fmt.Sprintf("/usr/sbin/%s-%s", command, backend.Iptables)))
			if err != nil {
				return err
			}
			return tool.Append(table, chain, rule...)
		})).To(Succeed())
	}
}

var _ = InEachMode("a marked flow", func(backend lab.Backend) {
	const shaped = `{"nonMasqueradeCIDRs": ["10.240.0.0/16", "fd00:240::/32"], "masqueradeCIDRs": ["10.240.7.0/24"], "dropInvalid": true,
		"masqueradeInterfaces": ["eth0"], "snat": [{"to": "192.0.2.9", "destinations": ["10.128.0.0/16"]}]}`
	var node *lab.Node
	BeforeEach(func() { node = NewNode(backend) })
	markAll := func(mark string) {
		GinkgoHelper()
		plant(node, backend, "mangle", "PREROUTING", "-i", "cni0", "-j", "MARK", "--set-mark", mark)
	}

	DescribeTable("that no other rule takes gets its policy's verdict, as explain says", func(mark string) {
		markAll(mark)
		web := Must(node.RunContainer("web", Pods(backend, shaped)))
		ExpectSources(web, map[string]string{
			ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6, ExemptV4: PodV4, ExemptV6: PodV6,
			"10.240.7.9": lab.NodeV4, "10.128.0.9": "192.0.2.9", "172.31.0.9": PodV4, "169.254.10.1": PodV4,
		})
		Expect(node.Tool("explain", "web", "10.128.0.9", "--mark", mark, "--json").Stdout).To(
			MatchRegexp(`(?s)"verdict": ?"yield".*"otherwise": ?\{\s*"verdict": ?"snat",\s*"seenAs": ?"192.0.2.9"`))
	},
		Entry("with a VPN's mark", "0xca6c"),
		Entry("with kube-proxy's, whose rule is gone", "0x4000"),
		Entry("with every bit", "0xffffffff"),
	)

	It("goes to the rule that wants it, whatever the policy says", func() {
		markAll("0xca6c")
		plant(node, backend, "nat", "POSTROUTING", "-m", "mark", "--mark", "0xca6c", "-j", "MASQUERADE")
		ExpectSources(Must(node.RunContainer("web", Pods(backend, shaped))), map[string]string{
			ExemptV4: lab.NodeV4, ExemptV6: lab.NodeV6, "10.128.0.9": lab.NodeV4, "172.31.0.9": lab.SecondV4,
		})
	})

	It("to an exempt range is still there for a table that comes after all of ours", func() {
		markAll("0x4000")
		Expect(node.Sh(`nft 'table inet proxy { chain out { type nat hook postrouting priority 150; meta mark 0x4000 masquerade; }; }'`)).To(Succeed())
		ExpectSources(Must(node.RunContainer("web", Pods(backend, shaped))), map[string]string{
			ExemptV4: lab.NodeV4, ExemptV6: lab.NodeV6, "172.31.0.9": lab.SecondV4,
		})
	})

	It("does not get past dropInvalid", func() {
		markAll("0xca6c")
		web := Must(node.RunContainer("web", Pods(backend, shaped)))
		ExpectExempting(web)
		Expect(FirstRawPacket(web, node.Outside, "ip4:tcp", ElsewhereV4, ExemptV4)).To(Equal(RawPacket{From: PodV4, To: ExemptV4}))
	})
})
