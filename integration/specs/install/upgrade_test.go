package install_test

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var releases = []string{"0.1.0", PreviousRelease}

// holdOpen opens TCP connections, and returns the proof that they still answer
// with the source that they had.
func holdOpen(c *lab.Container, destinations ...string) (expectOpen func()) {
	GinkgoHelper()
	first := map[*lab.Conn]lab.Answer{}
	for _, to := range destinations {
		conn := Must(c.Dial(lab.Flow{To: to}))
		DeferCleanup(conn.Close)
		first[conn] = Must(conn.Ask())
	}
	return func() {
		GinkgoHelper()
		for conn, answer := range first {
			Expect(conn.Ask()).To(Equal(answer), "%s to %s", c.ID, conn.RemoteAddr())
		}
	}
}

// policyEdition returns a policy file that uses every kind of setting. Edition
// N alone exempts 10.N.0.0/16 and fd00:N::/32, so packets tell which is in force.
func policyEdition(n int) string {
	return fmt.Sprintf(`
nonMasqueradeCIDRs: [10.%[1]d.0.0/16, "fd00:%[1]d::/32", 172.20.0.0/16]
masqueradeCIDRs: [172.20.5.0/24]
masqLinkLocal: true
masqueradeInterfaces: [eth*]
toPorts: 20000-20999,30000-30999
dropInvalid: true
yieldMark: "0x6100"
snat:
- {to: 192.0.2.2%[1]d, protocol: tcp, ports: [22, 8000-8100]}
- {to: "2001:db8:1::9", destinations: ["2001:db8:5::/48"]}
workloads:
- match: {K8S_POD_NAMESPACE: bill*}
  nonMasqueradeCIDRs: [10.10%[1]d.0.0/16]
  snat: [{to: 192.0.2.3%[1]d, destinations: [198.18.0.0/15]}]
allowRequests: {nonMasqueradeCIDRs: [10.50.0.0/16], snatTo: [192.0.2.9]}
`, n)
}

const policyEditions = 3

// tenant is a container that lives through an upgrade.
type tenant struct {
	*lab.Container
	network           lab.Network
	edition           int
	workload, request bool
	// expectOpen is about the connections that it opened at its start.
	expectOpen func()
}

func (t *tenant) start(node *lab.Node, id string) *tenant {
	GinkgoHelper()
	t.Container = Must(node.NewContainer(id))
	if t.workload {
		t.Arg("K8S_POD_NAMESPACE", "billing").Arg("K8S_POD_NAME", id)
	}
	if t.request {
		t.Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "10.50.0.0/24").Arg("IP_MASQ_SNAT_TO", lab.SpareV4)
	}
	Expect(t.Add(t.network)).To(Succeed())
	t.expectOpen = holdOpen(t.Container, ElsewhereV4, ElsewhereV6, ElsewhereV4+":22", "2001:db8:5::9", "172.20.0.9")
	return t
}

// expectPolicy proves with packets that t has its edition, and no other.
func (t *tenant) expectPolicy() {
	GinkgoHelper()
	masqueraded, ssh := lab.NodeV4, fmt.Sprint("192.0.2.2", t.edition)
	if t.request {
		masqueraded, ssh = lab.SpareV4, lab.SpareV4
	}
	sources := map[string]string{
		"172.20.0.9": t.V4(), "172.31.0.9": t.V4(), "2001:db8:5::9": lab.SpareV6, ElsewhereV4 + ":22": ssh,
		"172.20.5.9": masqueraded, "169.254.10.1": masqueraded, "10.50.0.9": masqueraded, "198.18.0.9": masqueraded,
	}
	for n := 1; n <= policyEditions; n++ {
		sources[fmt.Sprintf("10.%d.0.9", n)] = masqueraded
		sources[fmt.Sprintf("10.10%d.0.9", n)] = masqueraded
		sources[fmt.Sprintf("fd00:%d::9", n)] = lab.NodeV6
	}
	sources[fmt.Sprintf("10.%d.0.9", t.edition)] = t.V4()
	sources[fmt.Sprintf("fd00:%d::9", t.edition)] = t.V6()
	if t.workload {
		sources[fmt.Sprintf("10.10%d.0.9", t.edition)] = t.V4()
		sources["198.18.0.9"] = fmt.Sprint("192.0.2.3", t.edition)
	}
	if t.request {
		sources["10.50.0.9"] = t.V4()
	}
	for to, source := range sources {
		Expect(t.SeenBy(to)).To(Equal(source), "%s, on edition %d, to %s", t.ID, t.edition, to)
	}
	port := Must(t.Probe(lab.Flow{To: ElsewhereV4})).Source.Port()
	Expect(port/1000).To(BeElementOf(uint16(20), uint16(30)), "%s left from port %d", t.ID, port)
}

func init() {
	for _, release := range releases {
		InEachMode("An upgrade from "+release, func(backend lab.Backend) { upgradeSpecs(release, backend) })
	}
}

func upgradeSpecs(release string, backend lab.Backend) {
	It("keeps each container's own policy and the last good one, and then syncs and deletes them all", Slow, func() {
		node := NewNode(backend)
		upgrade := UseRelease(node, release)
		WrapPlugins(node)
		chained := OtherPods(backend, `{"nonMasqueradeCIDRs": ["10.240.0.0/16"]}`)
		// portmap's own CHECK fails for a container with a port and both families.
		wrapped := NomadBridge().Without("firewall").Without("portmap")
		WriteBackendFile(node, backend)

		By("starting containers with the released binary, on two editions of the policy")
		Expect(node.WriteFile(PolicyFile, policyEdition(1))).To(Succeed())
		tenants := []*tenant{
			(&tenant{network: chained, edition: 1}).start(node, "plain"),
			(&tenant{network: chained, edition: 1, workload: true}).start(node, "billing"),
			(&tenant{network: chained, edition: 1, request: true}).start(node, "asking"),
			(&tenant{network: wrapped, edition: 1, workload: true}).start(node, "wrapped-billing"),
			(&tenant{network: wrapped, edition: 1, request: true}).start(node, "wrapped-asking"),
		}
		Expect(node.WriteFile(PolicyFile, policyEdition(2))).To(Succeed())
		tenants = append(tenants,
			(&tenant{network: chained, edition: 2}).start(node, "later"),
			(&tenant{network: wrapped, edition: 2}).start(node, "wrapped-later"))
		Expect(node.WriteFile(PolicyFile, "nonMasqueradeCIDRs: [10.3.0.0/16")).To(Succeed())
		expectAllWell := func() {
			GinkgoHelper()
			for _, t := range tenants {
				t.expectPolicy()
			}
			for _, t := range tenants {
				Expect(t.Check(t.network)).To(Succeed(), t.ID)
			}
			Expect(tenants[0].SeenBy(ExemptV4)).To(Equal(tenants[0].V4()), "by the conflist's own entry")
		}

		By("upgrading, which changes no rule")
		before := Must(node.Rules())
		upgrade()
		Expect(node.Rules()).To(Equal(before))

		By("checking them, which moves each to the new rules once")
		expectAllWell()
		before = Must(node.Rules())
		expectAllWell()
		Expect(node.Rules()).To(Equal(before))
		for _, t := range tenants {
			t.expectOpen()
		}

		By("repairing a flush, and starting others on the last good policy")
		Expect(node.Flush(backend)).To(Succeed())
		ExpectUntranslated(tenants[0].Container)
		tenants = append(tenants,
			(&tenant{network: chained, edition: 2, workload: true}).start(node, "new"),
			(&tenant{network: wrapped, edition: 2}).start(node, "wrapped-new"))
		expectAllWell()

		By("moving them to a mended file")
		Expect(node.WriteFile(PolicyFile, policyEdition(3))).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		for _, t := range tenants {
			t.edition = 3
		}
		expectAllWell()

		for _, t := range tenants {
			Expect(t.Del(t.network)).To(Succeed())
		}
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("adds beside, syncs and deletes the very rules that the released binary left", Slow, func() {
		node, network := NewNode(backend), Pods(backend, `{}`)
		upgrade := UseRelease(node, release)
		WrapPlugins(node)
		wrapped := NomadBridge()
		wrapped.Name = "nomad"
		wrapped.Plugins[1] = lab.Bridge("nomad", "172.26.64.0/20", "fd00:26::/64").With(`{"ipMasq": true}`)
		WriteBackendFile(node, backend)
		Expect(node.WriteFile(PolicyFile, policyEdition(1))).To(Succeed())
		leaving := (&tenant{network: network, edition: 1, workload: true}).start(node, "leaving")
		staying := (&tenant{network: network, edition: 1, request: true}).start(node, "staying")
		job := &tenant{Container: Serve(node, "job", 443, wrapped), network: wrapped, edition: 1}
		Expect(Must(node.RunContainer("dead", network)).Kill()).To(Succeed())

		upgrade()
		Expect(leaving.Del(network)).To(Succeed())
		tenants := []*tenant{staying, job, (&tenant{network: network, edition: 1}).start(node, "new")}
		for _, t := range tenants {
			t.expectPolicy()
		}
		staying.expectOpen()

		Expect(node.WriteFile(PolicyFile, policyEdition(2))).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectServes(node, "job", 443)
		staying.expectOpen()
		Expect(staying.Check(network)).To(Succeed())
		for _, t := range tenants {
			t.edition = 2
			t.expectPolicy()
			Expect(t.Del(t.network)).To(Succeed())
		}
		Expect(node.Leftovers()).To(BeEmpty())
		Expect(node.Rules()).NotTo(ContainSubstring(PortmapChain("nomad", "job")))
	})
}
