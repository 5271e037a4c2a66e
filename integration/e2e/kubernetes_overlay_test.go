//go:build e2e

package e2e_test

import (
	"fmt"
	"maps"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"

	"ip-masq/integration/e2e/harness"
)

// useOverlay joins the pods by VXLAN and masquerades them, as flannel does. The
// outside has no route to them, and the nodes check reverse paths strictly.
func (c *kubeCluster) useOverlay() {
	GinkgoHelper()
	c.renew(func(node *kubeNode) []string {
		return []string{
			"-m mark --mark 0x4000/0x4000 -j RETURN",
			fmt.Sprintf("-s %s -d %s -j RETURN", node.podRange, kubePodRange),
			fmt.Sprintf("-s %s -d %s -j RETURN", kubePodRange, node.podRange),
			fmt.Sprintf("! -s %s -d %s -j RETURN", kubePodRange, node.podRange),
			fmt.Sprintf("-s %s ! -d 224.0.0.0/4 -j MASQUERADE --random-fully", kubePodRange),
			fmt.Sprintf("! -s %[1]s -d %[1]s -j MASQUERADE --random-fully", kubePodRange),
		}
	})
	end := func(i int) (addr, mac string) {
		return strings.TrimSuffix(c.nodes[i].podRange, "/24"), fmt.Sprintf("02:00:00:00:01:%02x", i)
	}
	for i, node := range c.nodes {
		own, ownMAC := end(i)
		other, otherMAC := end(1 - i)
		node.Sh(`ip link add overlay address "$2" up type vxlan id 1 dev "$6" dstport 8472 nolearning
			ip address add "$1/32" dev overlay
			ip neighbour add "$3" lladdr "$4" dev overlay
			bridge fdb add "$4" dev overlay dst "$5"
			ip route replace "$3/24" via "$3" dev overlay onlink
			echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter`, own, ownMAC, other, otherMAC, c.nodes[1-i].Addr, harness.Uplink)
		c.outside.Run("ip", "route", "delete", node.podRange)
	}
}

func describeOverlay(running func() *kubeCluster) {
	Context("and then the chart, on an overlay with its own masquerader", func() {
		const misspelt = "config=snat: {gateway: partnre}"
		var (
			cluster      *kubeCluster
			destinations []string
			older        []kubePod
			before       sourcesSeen
			streams      map[*harness.Daemon]string
			fixed, _     = fixedAddresses(1)
		)
		expectAll := func(want sourcesSeen, pods []kubePod) {
			GinkgoHelper()
			Expect(cluster.survey(pods, destinations)).To(Equal(want))
			for _, pod := range pods {
				By("the API server, through its Service")
				pod.node.Run(pod.command("nc -w 3 10.96.0.1 443 -e true")...)
				Eventually(pod.seenByPod).WithArguments(pod.clusterIP).Should(Equal(pod.node.bridgeAddr()))
			}
			for stream, source := range streams {
				expectStreamGoesOn(stream, source)
			}
		}
		BeforeAll(func() {
			cluster = running()
			cluster.useOverlay()
			destinations = append(cluster.randomDestinations(), harness.Intranet, harness.Internet)
			older = cluster.startPods("overlaid", "")
			before = cluster.survey(older, destinations)
			streams = map[*harness.Daemon]string{}
			for _, pod := range older {
				Expect(before).To(HaveKeyWithValue(pod.node.Name+" to pod", "pod"))
				Expect(before).To(HaveKeyWithValue(pod.node.Name+" to "+harness.Intranet, pod.node.Addr))
				streams[pod.openStream(harness.Partner)] = pod.node.Addr
			}
			expectAll(before, older)
		})

		It("is not installed with a bad config, and shows validate's message", func() {
			_, err := cluster.tryHelm("install", "ip-masq", harness.ProjectPath(chartDir), "--set", misspelt)
			Expect(err).To(MatchError(MatchRegexp(`error: /config/policy.yaml:1: .*partnre`)))
			Expect(cluster.kubectl("--namespace=kube-system", "get", "configmap/ip-masq", "daemonset/ip-masq", "--ignore-not-found")).To(BeEmpty())
			Expect(cluster.tryHelm("uninstall", "ip-masq")).Error().NotTo(HaveOccurred())
		})

		It("changes no source and breaks no connection when installed with no values", func() {
			cluster.helm("install", "ip-masq", harness.ProjectPath(chartDir))
			newer := cluster.startPods("joining", "")
			for i, node := range cluster.nodes {
				Expect(node.Run("ip-masq", "list")).To(And(ContainSubstring(older[i].addr), ContainSubstring(newer[i].addr)))
				expectHealthy(&node.Machine, installedPlugin)
				Expect(cluster.events(node, "ConnectionsAffected")).To(BeEmpty())
			}
			expectAll(before, older)
			expectAll(before, newer)
		})

		It("changes only what a gateway entry names", func() {
			gateway := holdFixedAddresses(cluster.outside, &cluster.nodes[0].Machine, 1)
			cluster.nodes[0].WriteFile("/run/policy.yaml", fmt.Sprintf(
				"gateways: [{name: partner, from: 192.0.2.0/24, nodes: [%s]}]\nsnat: [{gateway: partner, destinations: [%s]}]\n", gateway, harness.Internet))
			cluster.helm("upgrade", "ip-masq", harness.ProjectPath(chartDir), "--set-file=config=/run/policy.yaml")
			want := maps.Clone(before)
			for _, pod := range older {
				cluster.awaitSource(pod, harness.Internet, fixed)
				want[pod.node.Name+" to "+harness.Internet] = fixed
			}
			expectAll(want, older)
		})

		It("is not upgraded to a bad config", func() {
			good := cluster.policy()
			_, err := cluster.tryHelm(append(helmUpgrade(misspelt), "--wait")...)
			Expect(err).To(MatchError(MatchRegexp(`error: /config/policy.yaml:1: .*partnre`)))
			Expect(cluster.policy()).To(Equal(good))
			Expect(older[1].seenBy(harness.Internet)).To(Equal(fixed))
		})

		DescribeTable("gives 50 pods the right first connection while the conflist is rewritten", func(name string, stopped bool) {
			if stopped {
				cluster.stopAgents()
			}
			set := callerSet{namespace: "default", name: name, app: "web", replicas: 50}
			stop := cluster.rewriteConflists()
			cluster.applySet(set)
			cluster.expectCallersSeenAs(set, func(v1.Pod) string { return fixed })
			stop()
			// The next 50 then start on idle nodes.
			if !stopped {
				cluster.kubectl("delete", "statefulset/"+name, "--cascade=foreground", "--timeout=110s")
			}
		},
			Entry("with the agent running", "watched", false),
			Entry("with the agent stopped", "unwatched", true))
	})
}
