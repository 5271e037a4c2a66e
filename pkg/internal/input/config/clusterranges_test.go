package config

import (
	"encoding/json"
	"testing"

	. "github.com/onsi/gomega"
)

const namingCluster = `nonMasqueradeCIDRs: [Kubernetes-Pods, kubernetes-pods, 192.0.2.2]
masqueradeCIDRs: [kubernetes-nodes, 10.244.2.0/24]
snat: [{to: 192.0.2.9, destinations: kubernetes-nodes}, {to: "2001:db8::9", destinations: kubernetes-nodes}]
allowRequests: {nonMasqueradeCIDRs: [kubernetes-nodes, "::/0"], snatTo: kubernetes-nodes}
workloads: [{match: {}, masqueradeCIDRs: kubernetes-pods}]
`

func twoNodes() *ClusterRanges {
	return &ClusterRanges{Pods: prefixes("10.244.1.0/24", "10.244.2.0/24", "fd00:1::/64"), Nodes: prefixes("192.0.2.1/32", "192.0.2.2/32")}
}

func TestTheClustersRangesStandInEveryList(t *testing.T) {
	g, settings, c := NewWithT(t), mustLoad(t, "{}", namingCluster), Container{Ranges: twoNodes()}
	p, err := settings.Policy(c)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(shown(p.Network.Keep)).To(Equal("10.244.1.0/24 fd00:1::/64 192.0.2.2/32"))
	g.Expect(shown(p.Network.Masquerade)).To(Equal("192.0.2.1/32 10.244.2.0/24"))
	g.Expect(p.Network.Masquerade[0].Origin.Line).To(Equal(2))
	g.Expect(p.Workload.Masquerade).To(HaveLen(3))
	g.Expect(p.SNAT).To(ConsistOf(HaveField("Destinations", c.Ranges.Nodes)))

	again, _ := settings.Policy(c)
	g.Expect(&again.Network.Keep[0]).To(BeIdenticalTo(&p.Network.Keep[0]))
	g.Expect(listed(g, "{}", namingCluster)).To(ContainElements("masqueradeCIDRs kubernetes-nodes (a:2)",
		"snat {to: 192.0.2.9, destinations: [kubernetes-nodes]} (a:3)", "allowRequests.snatTo kubernetes-nodes (a:4)"))
	g.Expect(mustLoad(t, `{"enableIPv6": false, "nonMasqueradeCIDRs": "kubernetes-pods"}`).Ineffective(nil)).To(BeEmpty())
}

func TestUnknownRangesStandForNothing(t *testing.T) {
	g := NewWithT(t)
	p, err := mustLoad(t, "{}", namingCluster).Policy(Container{})
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(shown(p.Network.Keep)).To(Equal("192.0.2.2/32"))
	g.Expect(p.SNAT).To(BeEmpty())
}

func TestARequestMayNameWhatIsAllowedByName(t *testing.T) {
	settings := mustLoad(t, "{}", namingCluster)
	for args, allowed := range map[string]bool{
		"IP_MASQ_NON_MASQUERADE_CIDRS=kubernetes-nodes": true, "IP_MASQ_NON_MASQUERADE_CIDRS=192.0.2.1": true, "IP_MASQ_SNAT_TO=192.0.2.2": true,
		"IP_MASQ_NON_MASQUERADE_CIDRS=kubernetes-pods": false, "IP_MASQ_SNAT_TO=192.0.2.3": false,
	} {
		g := NewWithT(t)
		c, err := Call{}.Container(args)
		g.Expect(err).NotTo(HaveOccurred())
		text, _ := json.Marshal(c)
		g.Expect(string(text)).NotTo(ContainSubstring("ffff"))
		stored := Container{Ranges: twoNodes()}
		g.Expect(json.Unmarshal(text, &stored)).To(Succeed())
		g.Expect(stored.Request).To(Equal(c.Request))
		p, err := settings.Policy(stored)
		g.Expect(err == nil).To(Equal(allowed), args)
		g.Expect(shown(p.Request.Keep)).NotTo(ContainSubstring("ffff"))
	}
}

func TestANameIsRefusedWhereItCannotHold(t *testing.T) {
	for text, want := range map[string]string{
		"{nonMasqueradeCIDRs: kubernetes-pods, masqueradeCIDRs: kubernetes-pods}":  "kubernetes-pods is in both",
		"gateways: [{name: a, from: kubernetes-pods, nodes: {address: 10.2.1.2}}]": "use kubernetes-nodes",
		"nonMasqueradeCIDRs: " + podsStandIn.String():                              "without ::ffff:",
	} {
		_, _, err := load("{}", text)
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(want)))
	}
}
