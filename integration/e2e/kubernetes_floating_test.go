//go:build e2e

package e2e_test

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"

	"ip-masq/integration/e2e/harness"
)

const (
	partnerAddress = "192.0.2.100"
	egressLabel    = "node-restriction.kubernetes.io/egress"

	partnerPolicy = `gateways:
  - name: partner
    nodeSelector: {matchLabels: {` + egressLabel + `: ""}}
    floating: ` + partnerAddress + `
workloads:
  - match: {K8S_POD_NAMESPACE: billing}
    snat: [{gateway: partner, destinations: [` + harness.Internet + `]}]
`
	// stoppable lets a label take the DaemonSet's pod off one Node.
	stoppable = `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: stopped, operator: DoesNotExist}]}]}}}
`
)

// It mostly waits, so it starts early and runs beside the others.
var _ = Describe("a floating address on Nodes chosen by label", Label("kubernetes", "gateway", "floating"), Ordered, SpecPriority(1), func() {
	var (
		cluster             *kubeCluster
		worker, a, b, spare *kubeNode
		exporter            kubePod
		stream, dialer      *harness.Daemon
	)
	has := func(node *kubeNode) bool {
		return strings.Contains(node.Run("ip", "-o", "address"), " "+partnerAddress+"/")
	}
	lease := func(field string) (string, error) {
		return cluster.tryKubectl("--namespace=ip-masq-leases", "get", "lease/"+partnerAddress, "--output=jsonpath={.spec."+field+"}")
	}
	// awaitRow takes the columns from POLICY on.
	awaitRow := func(node *kubeNode, columns string) {
		GinkgoHelper()
		Eventually(cluster.tryKubectl, "2m", "1s").WithArguments("get", "ipmasqnodes", "--output=wide").Should(MatchRegexp(`(?m)^%s +%s`, node.Name, columns))
	}
	const holding, standingBy = `InForce +\w{8} +\d+ +partner +` + partnerAddress, `InForce +\w{8} +\d+ +partner *([a-z].*)?$`
	awaitStandby := func(node *kubeNode) {
		GinkgoHelper()
		awaitRow(node, standingBy)
		Eventually(cluster.logOf).WithArguments(cluster.agentPod(node), "kube").Should(ContainSubstring("attempting to acquire"))
	}
	startExporter := func(name string, node *kubeNode) kubePod {
		GinkgoHelper()
		cluster.startCaller("billing", name, "export", node)
		cluster.expectCallersSeenAs(callerSet{namespace: "billing", name: name, app: "export", replicas: 1}, func(v1.Pod) string { return partnerAddress })
		return cluster.running(cluster.pods("--namespace=billing", "--selector=set="+name)[0], "caller")
	}
	kill := func(node *kubeNode) {
		GinkgoHelper()
		cluster.nodes = slices.DeleteFunc(cluster.nodes, func(n *kubeNode) bool { return n == node })
		node.Kill()
	}
	// remove spares the minute that the pod garbage collector would wait.
	remove := func(node *kubeNode) {
		GinkgoHelper()
		cluster.kubectl("delete", "node", node.Name)
		cluster.kubectl("delete", "pods", "--all-namespaces", "--field-selector=spec.nodeName="+node.Name, "--force", "--ignore-not-found")
	}
	expectMove := func(what string, to *kubeNode, change func()) {
		GinkgoHelper()
		began := time.Now()
		change()
		Eventually(has, "1m", "100ms").WithArguments(to).Should(BeTrue())
		Eventually(exporter.seenBy).WithArguments(harness.Internet).Should(Equal(partnerAddress))
		AddReportEntry("until a connection by the new holder, "+what, time.Since(began))
		Expect(lease("holderIdentity")).To(Equal(to.Name))
		awaitRow(to, holding)
		expectStreamGoesOn(stream, partnerAddress)
	}
	// expectNoFailure has the exporter connect again and again during an outage, and until the holder renews its Lease after it.
	expectNoFailure := func(holder, standby *kubeNode, outage func()) {
		GinkgoHelper()
		moves, err := lease("leaseTransitions")
		Expect(err).NotTo(HaveOccurred())
		before := len(dialer.Log())
		outage()
		renewed, err := lease("renewTime")
		Expect(err).NotTo(HaveOccurred())
		Eventually(lease, "2m", "1s").WithArguments("renewTime").ShouldNot(Equal(renewed))
		Expect(lease("leaseTransitions")).To(Equal(moves))
		Expect(has(holder)).To(BeTrue())
		Expect(has(standby)).To(BeFalse())
		answers := strings.Fields(dialer.Log()[before:])
		Expect(answers).To(HaveEach(partnerAddress))
		Expect(len(answers)).To(BeNumerically(">", 10))
		AddReportEntry("connections, of which none failed", len(answers))
		expectStreamGoesOn(stream, partnerAddress)
	}

	BeforeAll(func() {
		cluster = newKubeCluster(ipv4Only)
		worker, a, b, spare = cluster.nodes[0], cluster.nodes[1], cluster.addNode("second", "nftables"), cluster.addNode("replacement", "nftables")
		cluster.join(b, "")
		for _, node := range cluster.nodes {
			node.importImage(harness.ProjectPath("bin/dist/ip-masq-image.tar"))
		}
		cluster.awaitReady(b)
		cluster.outside.Run("nft", "add table ip partner; add chain ip partner in { type filter hook input priority 0; }; "+
			"add rule ip partner in ip daddr "+harness.Internet+" ip saddr != "+partnerAddress+" counter")
		cluster.apply("{apiVersion: v1, kind: Namespace, metadata: {name: billing}}")
		cluster.helmInstall(stoppable + fmt.Sprintf("checkInterval: 1m\nconfig: %q", partnerPolicy))
	})

	JustAfterEach(func() {
		if CurrentSpecReport().Failed() && cluster != nil {
			cluster.reportDaemonSet()
			return
		}
		Expect(cluster.outside.Run("nft", "list table ip partner")).To(ContainSubstring("counter packets 0 "), "the partner has seen another source")
	})

	It("tells that no Node matches, and gives billing's pods the address from their first packet once one does", func() {
		Eventually(cluster.events).WithArguments(worker, "NoGatewayNodes").Should(ConsistOf(ContainSubstring("the gateway partner")))
		cluster.kubectl("label", "node", a.Name, egressLabel+"=")
		awaitRow(a, holding)
		cluster.kubectl("label", "node", b.Name, egressLabel+"=")
		awaitStandby(b)

		exporter = startExporter("export", worker)
		Expect(exporter.seenBy(harness.Intranet)).To(Equal(worker.Addr))
		awaitRow(worker, `InForce +\w{8} +1\b`)
		stream = exporter.openStream(harness.Internet)
		expectStreamGoesOn(stream, partnerAddress)
		AddReportEntry("kubectl get ipmasqnodes", "\n"+cluster.kubectl("get", "ipmasqnodes"))
	})

	It("answers for no NodePort on the address, and may touch no other Lease", func() {
		cluster.apply(fmt.Sprintf(kubePodTemplate, "web", a.Name, ""))
		web := cluster.awaitPod("web", a)
		Eventually(web.seesOutsideClient).WithArguments(cluster.outside).Should(Equal(harness.Gateway))
		Expect(cluster.outside.Fetch(partnerAddress, web.nodePort)).Error().To(MatchError(MatchRegexp("^dial .*timeout")))

		for namespace, answer := range map[string]string{"ip-masq-leases": "yes", "kube-system": "no", "kube-node-lease": "no"} {
			got, _ := cluster.tryKubectl("auth", "can-i", "update", "leases", "--namespace="+namespace, "--as=system:serviceaccount:kube-system:ip-masq") // "no" is a failure
			Expect(got).To(Equal(answer), namespace)
		}
	})

	It("is handed over by a cordoned holder", func() {
		expectMove("from the start of kubectl cordon", b, func() { cluster.kubectl("cordon", a.Name) })
		awaitRow(a, standingBy)
		Expect(has(a)).To(BeFalse())
		cluster.kubectl("uncordon", a.Name)
	})

	It("leaves a holder that is killed", func() {
		expectMove("from the kill", a, func() { kill(b) })
		awaitRow(b, standingBy)
		remove(b)
		cluster.join(spare, "")
		cluster.kubectl("label", "node", spare.Name, egressLabel+"=")
		startExporter("after-kill", worker)
		cluster.awaitReady(spare)
		awaitStandby(spare)
		Eventually(cluster.kubectl, "2m", "1s").WithArguments("get", "ipmasqnodes").ShouldNot(ContainSubstring(b.Name))
	})

	It("fails no connection while the holder's DaemonSet pod is away for 20 s", func() {
		dialer = worker.Start("dialer", exporter.command(fmt.Sprintf(
			"while :; do nc -w 5 %s %s -e sh -c 'cat >&2' || echo failed; sleep 0.25; done", harness.Internet, harness.SourcePort))...)
		expectNoFailure(a, spare, func() {
			cluster.kubectl("label", "node", a.Name, "stopped=yes")
			Eventually(func() string { return cluster.kubectl(agentPods("get", "--output=wide")...) }, "2m", "1s").ShouldNot(ContainSubstring(a.Name))
			Consistently(has, "20s", "2s").WithArguments(a).Should(BeTrue())
			Eventually(cluster.logOf).WithArguments(cluster.agentPod(spare), "kube").Should(ContainSubstring("a host answers ARP"))
			cluster.kubectl("label", "node", a.Name, "stopped-")
		})
	})

	It("fails no connection while the API server is stopped for a minute", func() {
		expectNoFailure(a, spare, func() {
			cluster.apiServer.Kill()
			Consistently(has, "60s", "2s").WithArguments(a).Should(BeTrue())
			cluster.startAPIServer()
			cluster.awaitAPIServer()
		})
	})

	It("goes to a new Node with another address when the last of the old ones is gone", func() {
		expectMove("from the kill", spare, func() { kill(a) })
		remove(a)
		startExporter("on-replacement", spare)
		startExporter("after-replacement", worker)
		Expect(cluster.policy()).To(Equal(strings.TrimSpace(partnerPolicy)))
	})

	It("shows an edit arriving, and a bad one", func() {
		watch := worker.Start("rows", "kubectl", "--kubeconfig="+kubeconfig, "get", "ipmasqnodes", "--watch")
		Eventually(watch.Log).Should(ContainSubstring("InForce"))
		revision := func() string {
			return cluster.kubectl("get", "ipmasqnode/"+worker.Name, "--output=jsonpath={.status.revision}")
		}
		first := revision()
		hurry := func() string {
			// A controller that is behind may have made a pod for a Node that is gone, and delete it meanwhile.
			_, _ = cluster.tryKubectl(agentPods("annotate", "--overwrite", "refresh="+rand.Text())...)
			return cluster.kubectl("get", "ipmasqnode/"+worker.Name, "--no-headers")
		}

		cluster.editPolicy(partnerPolicy + "nonMasqueradeCIDRs: [10.240.0.0/16]\n")
		Eventually(watch.Log).Should(MatchRegexp(`Pending +\w{8}`))
		Eventually(hurry, "2m", "2s").Should(And(ContainSubstring("InForce"), Not(ContainSubstring(first))))
		Eventually(exporter.seenBy).WithArguments(harness.Intranet).Should(Equal(exporter.addr))

		good := revision()
		cluster.editPolicy("nonMasqueradeCIDRs: [10.0.0.0/33]")
		Eventually(hurry, "2m", "2s").Should(ContainSubstring("Rejected"))
		awaitRow(worker, `Rejected +`+good+` .*policy.*10\.0\.0\.0/33`)
		awaitRow(spare, `Rejected +\w{8} +1 +partner +`+partnerAddress)
		AddReportEntry("kubectl get ipmasqnodes --watch", "\n"+watch.Log())
		expectStreamGoesOn(stream, partnerAddress)
	})

	It("goes with an uninstall", func() {
		// They would go out directly.
		cluster.kubectl("--namespace=billing", "delete", "pods", "--all")
		Expect(has(spare)).To(BeTrue())
		Expect(cluster.tryHelm(helmUpgrade("uninstall=true")...)).Error().NotTo(HaveOccurred())
		Eventually(has, "4m", "1s").WithArguments(spare).Should(BeFalse())
	})
})
