package kubernetes_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("The cluster's ranges", func(backend lab.Backend) {
	const (
		namingFile                     = "nonMasqueradeCIDRs: [kubernetes-pods, kubernetes-nodes]\n"
		farPodV4, farPodV6, joinedPod  = "10.244.2.9", "fd00:244:2::9", "10.244.3.9"
		farNodeV4, farNodeV6, neighbor = "198.51.100.2", "2001:db8:100::2", "198.51.100.3"
		copies                         = lab.DataDir + "/ranges/*"
	)
	podRanges, nodeRanges := []string{SubnetV4, "10.244.2.0/24", "fd00:244:2::/64"}, []string{farNodeV4 + "/32", farNodeV6 + "/128"}
	var (
		node *lab.Node
		view *ClusterView
	)
	network := Pods(backend, `{}`)
	BeforeEach(func() {
		node = NewNode(backend)
		view = NewClusterView(node)
		Expect(node.WriteFile(PolicyFile, namingFile)).To(Succeed())
	})

	It("hold in both families, stay as given until a sync, and follow the cluster under --watch", func() {
		view.SetRanges(podRanges, nodeRanges)
		c := payPod.Start(node, network)
		ExpectSources(c, map[string]string{farPodV4: PodV4, farPodV6: PodV6, farNodeV4: PodV4, farNodeV6: PodV6, neighbor: lab.NodeV4, joinedPod: lab.NodeV4})

		view.SetRanges([]string{"10.244.3.0/24"}, nodeRanges)
		Expect(c.Check(network)).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		newer := Must(node.RunContainer("newer", network))
		ExpectSources(c, map[string]string{farPodV4: PodV4, joinedPod: lab.NodeV4})
		ExpectSources(newer, map[string]string{farPodV4: lab.NodeV4, joinedPod: newer.V4()})
		Expect(node.Tool("explain", "api-0", joinedPod).Stdout).To(ContainSubstring("Nodes have changed"))

		StartWatching(node)
		ExpectSources(c, map[string]string{farPodV4: lab.NodeV4, joinedPod: PodV4})
		view.SetRanges(podRanges, nil)
		Eventually(c.SeenBy).WithArguments(farPodV6).Should(Equal(PodV6))
		Eventually(c.SeenBy).WithArguments(farNodeV4).Should(Equal(lab.NodeV4))
		Eventually(node.Glob).WithArguments(copies).Should(HaveLen(1))
	})

	It("serve as snat destinations, in a workload and in a request", func() {
		Expect(node.WriteFile(PolicyFile, `snat: [{to: 192.0.2.9, destinations: [kubernetes-nodes]}]
workloads: [{match: {K8S_POD_NAME: api-0}, nonMasqueradeCIDRs: [kubernetes-pods]}]
allowRequests: {nonMasqueradeCIDRs: [kubernetes-nodes]}`)).To(Succeed())
		c := payPod.Start(node, network)
		ExpectSources(c, map[string]string{farNodeV4: lab.NodeV4, farPodV4: lab.NodeV4, ElsewhereV4: lab.NodeV4})
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("for 1 pod, kubernetes-pods and kubernetes-nodes stand for nothing"))

		view.SetRanges(podRanges, nodeRanges)
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectSources(c, map[string]string{farNodeV4: "192.0.2.9", farNodeV6: lab.NodeV6, farPodV4: PodV4, ElsewhereV4: lab.NodeV4})
		asking := Must(node.NewContainer("asking")).Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "kubernetes-nodes")
		Expect(asking.Add(network)).To(Succeed())
		ExpectSources(asking, map[string]string{farNodeV4: asking.V4(), farPodV4: lab.NodeV4})
		Expect(asking.Check(network)).To(Succeed())
	})

	if backend != lab.Nftables {
		return
	}

	It("are asked for by the first ADD, which has them at once if ip-masq-kube runs", func() {
		view.Ranges = lab.Config{"pods": podRanges, "nodes": nodeRanges}
		writer := Must(node.Start(view.Command(true)))
		Eventually(writer.Output).Should(ContainSubstring("running"))
		Expect(payPod.Start(node, network).SeenBy(farPodV6)).To(Equal(PodV6))
	})

	It("are not asked for under masquerade: auto on a node without ip-masq-kube", func() {
		stock := NetworkBeforeInstall(`{}`)
		site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
		Expect(site.WriteFile(lab.PolicyDir+"/auto.yaml", "masquerade: auto")).To(Succeed())
		c := payPod.Start(site.Node, stock)
		site.MustInvoke("install")
		ExpectExempting(c)
		Expect(site.Glob(RangesWanted)).To(BeEmpty())
		Expect(site.Tool("doctor").Stdout).NotTo(ContainSubstring("ip-masq-kube"))
	})

	It("wake sync --watch on a node with no container", func() {
		StartWatching(node)
		synced := LastSync(node)
		view.SetRanges(podRanges, nodeRanges)
		Eventually(LastSync).WithArguments(node).ShouldNot(Equal(synced))
	})

	It("stay with a running pod when the store loses them", func() {
		view.SetRanges(podRanges, nodeRanges)
		c := payPod.Start(node, network)
		Expect(node.Sh("rm -r " + lab.DataDir + "/cluster")).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(farPodV4)).To(Equal(PodV4))
		Expect(node.Glob(RangesWanted)).To(HaveLen(1))

		Expect(node.WriteFile(lab.DataDir+"/cluster/ranges.json", `{"version": 2}`)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(farPodV4)).To(Equal(PodV4))
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("ranges.json has format version 2"))
	})

	It("keep a running pod on its old policy until they are known, and are released when no policy names them", func() {
		Expect(node.WriteFile(PolicyFile, "nonMasqueradeCIDRs: [10.244.0.0/16]")).To(Succeed())
		c, task := payPod.Start(node, network), Must(node.RunContainer("task", network))
		Expect(node.Glob(RangesWanted)).To(BeEmpty())
		Expect(node.WriteFile(PolicyFile, namingFile)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(MatchError(ContainSubstring("running pods stay on their policy")))
		Expect(c.SeenBy(joinedPod)).To(Equal(PodV4))
		Expect(task.SeenBy(joinedPod)).To(Equal(lab.NodeV4))
		Expect(node.Glob(RangesWanted)).To(HaveLen(1))

		view.SetRanges(podRanges, nodeRanges)
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectSources(c, map[string]string{farPodV4: PodV4, joinedPod: lab.NodeV4})

		Expect(node.WriteFile(PolicyFile, "{}")).To(Succeed())
		Expect(node.Sh("touch -d '1 minute ago' " + RangesWanted)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.Glob(RangesWanted)).To(BeEmpty())
		Expect(node.Glob(copies)).To(BeEmpty())
	})
})
