package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = onEachBackend("The cluster's ranges", func(backend lab.Backend) {
	const (
		namingFile                     = "nonMasqueradeCIDRs: [kubernetes-pods, kubernetes-nodes]\n"
		farPodV4, farPodV6, joinedPod  = "10.244.2.9", "fd00:244:2::9", "10.244.3.9"
		farNodeV4, farNodeV6, neighbor = "198.51.100.2", "2001:db8:100::2", "198.51.100.3"
		copies                         = lab.DataDir + "/ranges/*"
	)
	podRanges, nodeRanges := []string{subnetV4, "10.244.2.0/24", "fd00:244:2::/64"}, []string{farNodeV4 + "/32", farNodeV6 + "/128"}
	var (
		node *lab.Node
		view *clusterView
	)
	network := pods(backend, `{}`)
	BeforeEach(func() {
		node = newNode(backend)
		view = newClusterView(node)
		Expect(node.WriteFile(policyFile, namingFile)).To(Succeed())
	})

	It("hold in both families, stay as given until a sync, and follow the cluster under --watch", func() {
		view.setRanges(podRanges, nodeRanges)
		c := payPod.start(node, network)
		expectSources(c, map[string]string{farPodV4: podV4, farPodV6: podV6, farNodeV4: podV4, farNodeV6: podV6, neighbor: lab.NodeV4, joinedPod: lab.NodeV4})

		view.setRanges([]string{"10.244.3.0/24"}, nodeRanges)
		Expect(c.Check(network)).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		newer := must(node.RunContainer("newer", network))
		expectSources(c, map[string]string{farPodV4: podV4, joinedPod: lab.NodeV4})
		expectSources(newer, map[string]string{farPodV4: lab.NodeV4, joinedPod: newer.V4()})
		Expect(node.Tool("explain", "api-0", joinedPod).Stdout).To(ContainSubstring("Nodes have changed"))

		startWatching(node)
		expectSources(c, map[string]string{farPodV4: lab.NodeV4, joinedPod: podV4})
		view.setRanges(podRanges, nil)
		Eventually(c.SeenBy).WithArguments(farPodV6).Should(Equal(podV6))
		Eventually(c.SeenBy).WithArguments(farNodeV4).Should(Equal(lab.NodeV4))
		Eventually(node.Glob).WithArguments(copies).Should(HaveLen(1))
	})

	It("serve as snat destinations, in a workload and in a request", func() {
		Expect(node.WriteFile(policyFile, `snat: [{to: 192.0.2.9, destinations: [kubernetes-nodes]}]
workloads: [{match: {K8S_POD_NAME: api-0}, nonMasqueradeCIDRs: [kubernetes-pods]}]
allowRequests: {nonMasqueradeCIDRs: [kubernetes-nodes]}`)).To(Succeed())
		c := payPod.start(node, network)
		expectSources(c, map[string]string{farNodeV4: lab.NodeV4, farPodV4: lab.NodeV4, elsewhereV4: lab.NodeV4})
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("for 1 pod, kubernetes-pods and kubernetes-nodes stand for nothing"))

		view.setRanges(podRanges, nodeRanges)
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectSources(c, map[string]string{farNodeV4: "192.0.2.9", farNodeV6: lab.NodeV6, farPodV4: podV4, elsewhereV4: lab.NodeV4})
		asking := must(node.NewContainer("asking")).Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "kubernetes-nodes")
		Expect(asking.Add(network)).To(Succeed())
		expectSources(asking, map[string]string{farNodeV4: asking.V4(), farPodV4: lab.NodeV4})
		Expect(asking.Check(network)).To(Succeed())
	})

	if backend != lab.Nftables {
		return
	}

	It("are asked for by the first ADD, which has them at once if ip-masq-kube runs", func() {
		view.ranges = lab.Config{"pods": podRanges, "nodes": nodeRanges}
		writer := must(node.Start(view.command(true)))
		Eventually(writer.Output).Should(ContainSubstring("running"))
		Expect(payPod.start(node, network).SeenBy(farPodV6)).To(Equal(podV6))
	})

	It("are not asked for under masquerade: auto on a node without ip-masq-kube", func() {
		stock := networkBeforeInstall(`{}`)
		site := newInstallSite(backend, "10-pods.conflist", stock.JSON())
		Expect(site.WriteFile(lab.PolicyDir+"/auto.yaml", "masquerade: auto")).To(Succeed())
		c := payPod.start(site.Node, stock)
		site.mustRun("install")
		expectExempting(c)
		Expect(site.Glob(rangesWanted)).To(BeEmpty())
		Expect(site.Tool("doctor").Stdout).NotTo(ContainSubstring("ip-masq-kube"))
	})

	It("wake sync --watch on a node with no container", func() {
		startWatching(node)
		synced := lastSync(node)
		view.setRanges(podRanges, nodeRanges)
		Eventually(lastSync).WithArguments(node).ShouldNot(Equal(synced))
	})

	It("stay with a running pod when the store loses them", func() {
		view.setRanges(podRanges, nodeRanges)
		c := payPod.start(node, network)
		Expect(node.Sh("rm -r " + lab.DataDir + "/cluster")).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(farPodV4)).To(Equal(podV4))
		Expect(node.Glob(rangesWanted)).To(HaveLen(1))

		Expect(node.WriteFile(lab.DataDir+"/cluster/ranges.json", `{"version": 2}`)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(farPodV4)).To(Equal(podV4))
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("ranges.json has format version 2"))
	})

	It("keep a running pod on its old policy until they are known, and are released when no policy names them", func() {
		Expect(node.WriteFile(policyFile, "nonMasqueradeCIDRs: [10.244.0.0/16]")).To(Succeed())
		c, task := payPod.start(node, network), must(node.RunContainer("task", network))
		Expect(node.Glob(rangesWanted)).To(BeEmpty())
		Expect(node.WriteFile(policyFile, namingFile)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(MatchError(ContainSubstring("running pods stay on their policy")))
		Expect(c.SeenBy(joinedPod)).To(Equal(podV4))
		Expect(task.SeenBy(joinedPod)).To(Equal(lab.NodeV4))
		Expect(node.Glob(rangesWanted)).To(HaveLen(1))

		view.setRanges(podRanges, nodeRanges)
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectSources(c, map[string]string{farPodV4: podV4, joinedPod: lab.NodeV4})

		Expect(node.WriteFile(policyFile, "{}")).To(Succeed())
		Expect(node.Sh("touch -d '1 minute ago' " + rangesWanted)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.Glob(rangesWanted)).To(BeEmpty())
		Expect(node.Glob(copies)).To(BeEmpty())
	})
})
