package diagnosis_test

import (
	"encoding/json"
	"net/netip"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
	"ip-masq/integration/lab/generate"
	"ip-masq/pkg/policy"
)

// explanation holds the fields of explain --json that scripts may rely on.
type explanation struct {
	ContainerID, IfName, Verdict, SeenAs, Setting, Layer, Range, File string
	Line                                                              int
	Late                                                              bool
	SourcePorts                                                       []struct{ First, Last uint16 }
	Pool                                                              policy.Pool
	Drift, Notes                                                      []string
}

func explainOn(node *lab.Node, args ...string) (e explanation, err error) {
	result := node.Tool(append([]string{"explain", "--json"}, args...)...)
	if err = result.Err(); err == nil {
		err = json.Unmarshal([]byte(result.Stdout), &e)
	}
	return e, err
}

var _ = OnEachBackend("explain", func(backend lab.Backend) {
	It("agrees with packets for random policies", func() {
		// A rival that takes whatever reaches it shows yield, and a late masquerade.
		const rivalV4, rivalV6 = "192.0.2.200", "2001:db8:1::200"
		alone, contested := NewNode(backend), NewNode(backend)
		Expect(contested.Sh(`
			iptables -t nat -A POSTROUTING -j SNAT --to-source ` + rivalV4 + `
			ip6tables -t nat -A POSTROUTING -o e+ -j SNAT --to-source ` + rivalV6)).To(Succeed())

		verdicts := map[string]int{}
		rapid.Check(GinkgoTB(), func(t *rapid.T) {
			g, c, node := NewWithT(t), generate.Draw(t), alone
			if rapid.Bool().Draw(t, "rival") {
				node = contested
			}
			web, network, err := c.Run(node, backend, "web")
			defer func() { g.Expect(web.Del(network)).To(Succeed()) }()
			g.Expect(err).NotTo(HaveOccurred())

			for range 8 {
				flow := c.DrawTrip(t, web).Flow
				said, err := explainOn(node, "web", flow.To, "--protocol", flow.Protocol)
				g.Expect(err).NotTo(HaveOccurred(), "%s", c)
				seen, err := web.Probe(flow)
				g.Expect(err).NotTo(HaveOccurred(), "%s", c)
				verdicts[said.Verdict]++

				own, rival := web.V4(), rivalV4
				if netip.MustParseAddrPort(flow.To).Addr().Is6() {
					own, rival = web.V6(), rivalV6
				}
				want := said.SeenAs
				if node == contested && (said.Late || said.Verdict == "yield") {
					want = rival
				} else if said.Verdict == "yield" {
					want = own
				} else if said.Pool.Rotates && said.Pool.Has(seen.Source.Addr()) {
					want = seen.Source.Addr().String()
				}
				g.Expect(seen.Source.Addr().String()).To(Equal(want), "%+v: %+v with %s", flow, said, c)
				holdsPort := func(r struct{ First, Last uint16 }) bool {
					return r.First <= seen.Source.Port() && seen.Source.Port() <= r.Last
				}
				g.Expect(said.SourcePorts == nil || slices.ContainsFunc(said.SourcePorts, holdsPort)).To(BeTrue(), "%v: %+v", seen, said)
			}
		})
		Expect(verdicts).To(And(HaveKey("keep"), HaveKey("masquerade"), HaveKey("snat"), HaveKey("yield")))
	})

	It("says when the kernel has drifted, and repairs nothing", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend, Exempting)))
		Expect(node.Sh("iptables -t nat -F; nft flush ruleset")).To(Succeed())
		result := node.Tool("explain", "web", ElsewhereV4)
		Expect(result.Code).To(Equal(1))
		Expect(result.Stdout).To(MatchRegexp(`Drift: +the kernel's rules differ.*\nRemedy: +ip-masq sync\n$`))
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(PodV4))
	})
})

var _ = Describe("explain", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	network := Pods(lab.Nftables, "{}")
	BeforeEach(func() { node = NewNode(lab.Nftables) })

	It("names the file and line, and tells of files that have changed or gone bad", func() {
		const file = lab.PolicyDir + "/10-lan.yaml"
		Expect(node.WriteFile(file, "nonMasqueradeCIDRs:\n- 10.0.0.0/8\n- 10.240.0.0/16\n")).To(Succeed())
		RunNamedPod(node, network, "c1", "shop", "web-0")
		Expect(node.Tool("explain", "web-0", ExemptV4+":443").Stdout).To(Equal(`Container:  shop/web-0 (c1), eth0 on network pods
Connection: tcp from 10.244.1.2 to 10.240.0.9:443, out by eth0
Verdict:    keep
Seen as:    10.244.1.2, the container's own address
Because:    nonMasqueradeCIDRs has 10.240.0.0/16 (network layer, /etc/cni/ip-masq.d/10-lan.yaml:3)
`))
		for content, note := range map[string]string{"{}": "ip-masq sync applies them", "sweep: [": "the policy files are bad: " + file} {
			Expect(node.WriteFile(file, content)).To(Succeed())
			said := Must(explainOn(node, "web-0", ExemptV4))
			Expect(said.Notes).To(ConsistOf(ContainSubstring(note)))
			said.Notes = nil
			Expect(said).To(Equal(explanation{
				ContainerID: "c1", IfName: "eth0", Verdict: "keep", SeenAs: PodV4, Setting: "nonMasqueradeCIDRs", Layer: "network",
				Range: "10.240.0.0/16", File: file, Line: 3, Drift: []string{},
			}))
		}
	})

	It("finds a container by ID, prefix, name or address, and never guesses", func() {
		RunNamedPod(node, network, "abc", "shop", "web")
		second := RunNamedPod(node, network, "abcdef", "billing", "web")
		for query, want := range map[string]string{"abc": "abc", "abcd": "abcdef", "shop/web": "abc", PodV4: "abc", second.V6(): "abcdef"} {
			Expect(explainOn(node, query, ElsewhereV4)).To(HaveField("ContainerID", want), query)
		}
		for query, want := range map[string]string{"ab": "fits 2 containers", "web": `"abc"; "abcdef"`, "db": "no running container", "": "no running container"} {
			Expect(explainOn(node, query, ElsewhereV4)).Error().To(MatchError(ContainSubstring(want)), query)
		}
		Expect(node.Tool("__complete", "explain", "").Stdout).To(HavePrefix("shop/web\nabc\nbilling/web\nabcdef\n"))
	})

	It("follows the node's routes as the kernel does", func() {
		web := Must(node.RunContainer("web", network))
		Expect(node.Listen(lab.Port)).To(Succeed())
		Expect(node.Sh(`
			ip route add 203.0.113.0/25 via ` + lab.OutsideV4 + ` dev eth0 onlink src ` + lab.SpareV4 + `
			ip route add 203.0.113.128/25 via 198.51.100.254 dev ens1 onlink table 7
			ip rule add from ` + PodV4 + ` lookup 7`)).To(Succeed())
		for to, want := range map[string]string{"203.0.113.9": lab.NodeV4, "203.0.113.200": lab.SecondV4, lab.NodeV4: PodV4} {
			Expect(web.SeenBy(to)).To(Equal(want), to)
			Expect(explainOn(node, "web", to)).To(HaveField("SeenAs", want), to)
		}
	})

	It("chooses the interface whose subnet holds the destination", func() {
		web := Must(node.RunContainer("web", network))
		storage := lab.Bridge("cni1", "10.50.0.0/24")
		storage["ipam"] = lab.Config{"type": "host-local", "subnet": "10.50.0.0/24"}
		Expect(web.Interface("eth1").Add(lab.NewNetwork("storage", storage, lab.Nftables.Plugin("{}")))).To(Succeed())
		Expect(explainOn(node, "web", "10.50.0.77")).To(And(HaveField("IfName", "eth1"), HaveField("Setting", "own subnet")))
		Expect(explainOn(node, "web", ElsewhereV4)).To(HaveField("IfName", "eth0"))
		Expect(explainOn(node, "10.50.0.2", ElsewhereV4)).To(HaveField("IfName", "eth1"))
	})
})
