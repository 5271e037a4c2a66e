package integration_test

import (
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

const (
	exportSource, billingSource, zoneSource = "192.0.2.9", "192.0.2.10", "192.0.2.11"

	selectingFile = `workloads:
- namespaceSelector: {matchLabels: {team: billing}}
  podSelector: {matchExpressions: [{key: app, operator: In, values: [export, sftp]}]}
  snat: [{to: 192.0.2.9}]
- namespaceSelector: {matchLabels: {team: billing}}
  snat: [{to: 192.0.2.10}]
- match: {K8S_POD_NAMESPACE: [shop, "shop-*"]}
  nodeSelector: {matchLabels: {zone: a}}
  allowRequests: {snatTo: [192.0.2.11]}
`
)

var (
	exporting = labelSet{"app": "export"}
	billing   = labelSet{"team": "billing"}
	payPod    = knownPod{UID: "uid-1", Namespace: "pay", Name: "api-0"}
)

var _ = onEachBackend("Labels", func(backend lab.Backend) {
	var (
		node *lab.Node
		view *clusterView
	)
	network := pods(backend, `{}`)
	BeforeEach(func() {
		node = newNode(backend)
		Expect(node.WriteFile(policyFile, selectingFile)).To(Succeed())
		view = newClusterView(node)
		view.setNamespace("pay", billing)
	})
	startExporting := func() *lab.Container {
		GinkgoHelper()
		view.setPod(payPod.with(exporting))
		c := payPod.start(node, network)
		Expect(c.SeenBy(elsewhereV4)).To(Equal(exportSource))
		return c
	}

	It("choose the workload by the pod, its namespace and its node", func() {
		startExporting()
		plain := knownPod{UID: "uid-2", Namespace: "pay", Name: "db-0"}
		stranger := knownPod{UID: "uid-3", Namespace: "shop-eu", Name: "api-0", Labels: exporting}
		view.nodeLabels = labelSet{"zone": "b"}
		view.setNamespace("shop-eu", labelSet{})
		view.setPod(plain)
		view.setPod(stranger)
		Expect(plain.start(node, network).SeenBy(elsewhereV4)).To(Equal(billingSource))

		asking := stranger.sandbox(node).Arg("IP_MASQ_SNAT_TO", zoneSource)
		Expect(asking.Add(network)).To(MatchError(ContainSubstring("outside allowRequests")))
		Expect(asking.Del(network)).To(Succeed())
		view.nodeLabels["zone"] = "a"
		view.write()
		Expect(asking.Add(network)).To(Succeed())
		Expect(asking.SeenBy(elsewhereV4)).To(Equal(zoneSource))

		view.nodeLabels["zone"] = "b"
		view.write()
		Expect(node.Tool("sync").Stderr).To(ContainSubstring("withdrawn"))
		Expect(asking.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("that a container was given hold for CHECK and repair, until a sync", func() {
		c := startExporting()
		view.setPod(payPod.with(labelSet{"app": "web"}))
		Expect(c.Check(network)).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		must(node.RunContainer("repairer", network))
		Expect(c.SeenBy(elsewhereV4)).To(Equal(exportSource))
		Expect(node.Tool("explain", "pay/api-0", elsewhereV4).Stdout).To(And(
			ContainSubstring("workloads[0] ("+policyFile+":2): the namespace's labels fit team=billing; the pod's labels fit app in (export,sftp)"),
			ContainSubstring("by today's labels this container has another workload")))
		Expect(node.Tool("doctor").Stdout).To(And(ContainSubstring("have changed for 1 pod"), ContainSubstring("ip-masq-kube is not running")))
		Expect(node.Tool("list", "--json").Stdout).To(MatchRegexp(`"app": *"export"`))

		Expect(node.Tool("sync", "--dry-run").Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(exportSource))
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(billingSource))
		Expect(c.Check(network)).To(Succeed())
	})

	It("that change move a running pod under sync --watch", func() {
		c := startExporting()
		startWatching(node)
		view.setPod(payPod)
		Eventually(c.SeenBy).WithArguments(elsewhereV4).Should(Equal(billingSource))
		view.setNamespace("pay", labelSet{})
		Eventually(c.SeenBy).WithArguments(elsewhereV4).Should(Equal(lab.NodeV4))
	})

	It("are found by name where the runtime sends no UID", func() {
		view.setPod(payPod.with(exporting))
		c := payPod.nameOnly(node)
		Expect(c.Add(network)).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(exportSource))
		Expect(c.Check(network)).To(Succeed())

		view.setPod(payPod)
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(billingSource))
	})

	if backend != lab.Nftables {
		return
	}

	It("of a pod with no UID are waited for, unless it is named as a static pod is", func() {
		view.nodeLabels = labelSet{}
		view.write()
		static := knownPod{UID: "uid-2", Namespace: "pay", Name: "etcd-node"}.nameOnly(node)
		Expect(static.Add(network)).To(Succeed())
		Expect(static.SeenBy(elsewhereV4)).To(Equal(billingSource))

		c := payPod.nameOnly(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		add := must(node.Start(node.Command(c.Call("ADD", network))))
		awaitLabelPolls(add)
		view.setPod(payPod.with(exporting))
		Expect(add.Wait().Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(exportSource))
	})

	It("reach a pod with no UID once ip-masq-kube has run, and until then doctor has a fault", func() {
		Expect(node.Sh("rm -r " + lab.DataDir + "/cluster")).To(Succeed())
		c := payPod.nameOnly(node)
		Expect(c.Add(network)).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
		Expect(node.Tool("doctor").Stdout).To(MatchRegexp(`fault +cluster +no selector can match 1 pod`))

		startWatching(node)
		view.setPod(payPod.with(exporting))
		Eventually(c.SeenBy).WithArguments(elsewhereV4).Should(Equal(exportSource))
	})

	It("that are missing make an ADD wait outside the lock, for this UID and no other", func() {
		first := startExporting()
		Expect(first.Del(network)).To(Succeed())
		returning := knownPod{UID: "uid-2", Namespace: "pay", Name: "api-0"}
		c := returning.sandbox(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		add := must(node.Start(node.Command(c.Call("ADD", network))))
		awaitLabelPolls(add)
		Expect(node.Sh("flock --nonblock " + nodeLock + " true")).To(Succeed())

		view.setPod(returning)
		Expect(add.Wait().Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(billingSource))
	})

	It("that change while an ADD queues for the lock are the ones that it gets", func() {
		startExporting()
		queued := knownPod{UID: "uid-2", Namespace: "pay", Name: "api-1"}
		view.setPod(queued.with(exporting))
		c := queued.sandbox(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		holder := holdLock(node, nodeLock)
		add := must(node.Start(node.Command(c.Call("ADD", network))))
		awaitLockWaiter(node, nodeLock)
		view.setPod(queued)
		holder.Kill()
		Expect(add.Wait().Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(billingSource))
	})

	It("that never come fail the ADD with code 11, and leave nothing", slow, func() {
		c := payPod.sandbox(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		result := node.Plugin(c.Call("ADD", network))
		Expect(result).To(failWith(11, "the pod's labels", "podSelector at "+policyFile+":3", "pay/api-0", "ip-masq-kube"))
		Expect(result.Elapsed).To(BeNumerically(">=", 5*time.Second))
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("are not waited for by a container that no selector can concern", func() {
		view.setNamespace("tools", labelSet{})
		ruledOut := knownPod{UID: "uid-2", Namespace: "tools", Name: "a"}.start(node, network)
		noPod := must(node.NewContainer("task")).Arg("K8S_POD_NAMESPACE", "pay")
		Expect(noPod.Add(network)).To(Succeed())
		Expect(ruledOut.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
		Expect(noPod.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("are not waited for by a static pod, which moves once its mirror is known", func() {
		static := knownPod{UID: "0123456789abcdef0123456789abcdef", Namespace: "pay", Name: "etcd-node"}
		c := static.start(node, network)
		Expect(c.SeenBy(elsewhereV4)).To(Equal(billingSource))
		Expect(node.Tool("explain", "etcd-node", elsewhereV4).Stdout).To(ContainSubstring("the pod's labels are not known yet"))
		startWatching(node)
		view.setPod(static.with(exporting))
		Eventually(c.SeenBy).WithArguments(elsewhereV4).Should(Equal(exportSource))
	})

	It("stay with a running pod when the store loses them, also under a new policy", func() {
		c := startExporting()
		Expect(node.Sh("rm -r " + lab.DataDir + "/cluster")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(exportSource))
		Expect(node.WriteFile(policyFile, "workloads: [{podSelector: {matchLabels: {app: export}}, snat: [{to: "+zoneSource+"}]}]")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(elsewhereV4)).To(Equal(zoneSource))
	})

	It("that a new policy needs keep a running pod on the old one until they come", func() {
		Expect(node.WriteFile(policyFile, swappedFile)).To(Succeed())
		c := payPod.start(node, network)
		watcher := startWatching(node)
		Expect(node.WriteFile(policyFile, selectingFile)).To(Succeed())
		Eventually(watcher.Output).Should(ContainSubstring("stays on its policy"))
		Expect(c.SeenBy(elsewhereV4)).To(Equal(podV4))
		Expect(node.Tool("doctor").Stdout).To(MatchRegexp(`fault +cluster +1 pod cannot have the policy`))
		view.setPod(payPod.with(exporting))
		Eventually(c.SeenBy).WithArguments(elsewhereV4).Should(Equal(exportSource))
		holdLock(node, lab.DataDir+"/cluster/lock")
		Expect(node.Tool("doctor").Stdout).To(MatchRegexp(`ok +cluster +ip-masq-kube is running`))
	})

	It("that concern no running pod cause no sync", func() {
		c := startExporting()
		startWatching(node)
		synced := lastSync(node)
		view.setNamespace("far", billing)
		view.setPod(payPod.with(labelSet{"app": "sftp"}))
		Consistently(lastSync, "600ms").WithArguments(node).Should(Equal(synced))
		view.setPod(payPod)
		Eventually(c.SeenBy).WithArguments(elsewhereV4).Should(Equal(billingSource))
		Eventually(lastSync).WithArguments(node).ShouldNot(Equal(synced))
	})

	It("can be tried with explain before a pod runs", func() {
		const conflist = "/etc/cni/net.d/pods.conflist"
		Expect(node.WriteFile(conflist, network.JSON())).To(Succeed())
		explain := func(flags ...string) lab.Result {
			return node.Tool(append([]string{"explain", "--conflist", conflist, podV4, elsewhereV4}, flags...)...)
		}
		Expect(explain("--namespace-label", "team=billing", "--pod-label", "app=sftp").Stdout).To(ContainSubstring("Seen as:    " + exportSource))
		Expect(explain("--namespace-label", "team=billing").Stdout).To(ContainSubstring("Seen as:    " + billingSource))
		Expect(explain().Stdout).To(ContainSubstring("selectors match only pods"))
		Expect(explain("--pod-label", "app").Code).To(Equal(2))
	})
})

var _ = Describe("Labels of running pods", Label(lab.Nftables.Name), func() {
	It("are waited for by the agent, which adopts each pod once they are known and then follows them", slow, func() {
		stock := networkBeforeInstall(`{}`)
		site := newInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		Expect(site.WriteFile(site.Dir+"/configmap/config", selectingFile)).To(Succeed())
		view, latePod := newClusterView(site.Node), knownPod{UID: "uid-2", Namespace: "pay", Name: "late"}
		view.setNamespace("pay", billing)
		view.setPod(payPod.with(exporting))
		view.setRanges([]string{subnetV4}, nil)
		known, late := payPod.start(site.Node, stock), latePod.start(site.Node, stock)

		agent := must(site.Start(lab.Command{Args: []string{
			site.Binary, "agent", "--policy-from", site.Dir + "/configmap", "--conflist", site.conflist, "--bin-dir", site.binDir,
		}}))
		Eventually(agent.Output, "30s").Should(ContainSubstring("not every running container has the policy"))
		Expect(known.SeenBy(elsewhereV4)).To(Equal(exportSource))
		Expect(late.SeenBy(elsewhereV4)).To(Equal(late.V4()))

		view.setPod(latePod)
		Eventually(late.SeenBy).WithArguments(elsewhereV4).Should(Equal(billingSource))
		view.setPod(latePod.with(exporting))
		Eventually(late.SeenBy).WithArguments(elsewhereV4).Should(Equal(exportSource))
	})
})
