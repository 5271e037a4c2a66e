package kubernetes_test

import (
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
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
	exporting = LabelSet{"app": "export"}
	billing   = LabelSet{"team": "billing"}
	payPod    = KnownPod{UID: "uid-1", Namespace: "pay", Name: "api-0"}
)

var _ = OnEachBackend("Labels", func(backend lab.Backend) {
	var (
		node *lab.Node
		view *ClusterView
	)
	network := Pods(backend, `{}`)
	BeforeEach(func() {
		node = NewNode(backend)
		Expect(node.WriteFile(PolicyFile, selectingFile)).To(Succeed())
		view = NewClusterView(node)
		view.SetNamespace("pay", billing)
	})
	startExporting := func() *lab.Container {
		GinkgoHelper()
		view.SetPod(payPod.With(exporting))
		c := payPod.Start(node, network)
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(exportSource))
		return c
	}

	It("choose the workload by the pod, its namespace and its node", func() {
		startExporting()
		plain := KnownPod{UID: "uid-2", Namespace: "pay", Name: "db-0"}
		stranger := KnownPod{UID: "uid-3", Namespace: "shop-eu", Name: "api-0", Labels: exporting}
		view.NodeLabels = LabelSet{"zone": "b"}
		view.SetNamespace("shop-eu", LabelSet{})
		view.SetPod(plain)
		view.SetPod(stranger)
		Expect(plain.Start(node, network).SeenBy(ElsewhereV4)).To(Equal(billingSource))

		asking := stranger.Sandbox(node).Arg("IP_MASQ_SNAT_TO", zoneSource)
		Expect(asking.Add(network)).To(MatchError(ContainSubstring("outside allowRequests")))
		Expect(asking.Del(network)).To(Succeed())
		view.NodeLabels["zone"] = "a"
		view.Write()
		Expect(asking.Add(network)).To(Succeed())
		Expect(asking.SeenBy(ElsewhereV4)).To(Equal(zoneSource))

		view.NodeLabels["zone"] = "b"
		view.Write()
		Expect(node.Tool("sync").Stderr).To(ContainSubstring("withdrawn"))
		Expect(asking.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("that a container was given hold for CHECK and repair, until a sync", func() {
		c := startExporting()
		view.SetPod(payPod.With(LabelSet{"app": "web"}))
		Expect(c.Check(network)).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		Must(node.RunContainer("repairer", network))
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(exportSource))
		Expect(node.Tool("explain", "pay/api-0", ElsewhereV4).Stdout).To(And(
			ContainSubstring("workloads[0] ("+PolicyFile+":2): the namespace's labels fit team=billing; the pod's labels fit app in (export,sftp)"),
			ContainSubstring("by today's labels this container has another workload")))
		Expect(node.Tool("doctor").Stdout).To(And(ContainSubstring("have changed for 1 pod"), ContainSubstring("ip-masq-kube is not running")))
		Expect(node.Tool("list", "--json").Stdout).To(MatchRegexp(`"app": *"export"`))

		Expect(node.Tool("sync", "--dry-run").Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(exportSource))
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(billingSource))
		Expect(c.Check(network)).To(Succeed())
	})

	It("that change move a running pod under sync --watch", func() {
		c := startExporting()
		StartWatching(node)
		view.SetPod(payPod)
		Eventually(c.SeenBy).WithArguments(ElsewhereV4).Should(Equal(billingSource))
		view.SetNamespace("pay", LabelSet{})
		Eventually(c.SeenBy).WithArguments(ElsewhereV4).Should(Equal(lab.NodeV4))
	})

	It("are found by name where the runtime sends no UID", func() {
		view.SetPod(payPod.With(exporting))
		c := payPod.NameOnly(node)
		Expect(c.Add(network)).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(exportSource))
		Expect(c.Check(network)).To(Succeed())

		view.SetPod(payPod)
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(billingSource))
	})

	if backend != lab.Nftables {
		return
	}

	It("of a pod with no UID are waited for, unless it is named as a static pod is", func() {
		view.NodeLabels = LabelSet{}
		view.Write()
		static := KnownPod{UID: "uid-2", Namespace: "pay", Name: "etcd-node"}.NameOnly(node)
		Expect(static.Add(network)).To(Succeed())
		Expect(static.SeenBy(ElsewhereV4)).To(Equal(billingSource))

		c := payPod.NameOnly(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		add := Must(node.Start(node.Command(c.Call("ADD", network))))
		AwaitLabelPolls(add)
		view.SetPod(payPod.With(exporting))
		Expect(add.Wait().Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(exportSource))
	})

	It("reach a pod with no UID once ip-masq-kube has run, and until then doctor has a fault", func() {
		Expect(node.Sh("rm -r " + lab.DataDir + "/cluster")).To(Succeed())
		c := payPod.NameOnly(node)
		Expect(c.Add(network)).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		Expect(node.Tool("doctor").Stdout).To(MatchRegexp(`fault +cluster +no selector can match 1 pod`))

		StartWatching(node)
		view.SetPod(payPod.With(exporting))
		Eventually(c.SeenBy).WithArguments(ElsewhereV4).Should(Equal(exportSource))
	})

	It("that are missing make an ADD wait outside the lock, for this UID and no other", func() {
		first := startExporting()
		Expect(first.Del(network)).To(Succeed())
		returning := KnownPod{UID: "uid-2", Namespace: "pay", Name: "api-0"}
		c := returning.Sandbox(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		add := Must(node.Start(node.Command(c.Call("ADD", network))))
		AwaitLabelPolls(add)
		Expect(node.Sh("flock --nonblock " + NodeLock + " true")).To(Succeed())

		view.SetPod(returning)
		Expect(add.Wait().Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(billingSource))
	})

	It("that change while an ADD queues for the lock are the ones that it gets", func() {
		startExporting()
		queued := KnownPod{UID: "uid-2", Namespace: "pay", Name: "api-1"}
		view.SetPod(queued.With(exporting))
		c := queued.Sandbox(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		holder := HoldLock(node, NodeLock)
		add := Must(node.Start(node.Command(c.Call("ADD", network))))
		AwaitLockWaiter(node, NodeLock)
		view.SetPod(queued)
		holder.Kill()
		Expect(add.Wait().Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(billingSource))
	})

	It("that never come fail the ADD with code 11, and leave nothing", Slow, func() {
		c := payPod.Sandbox(node)
		Expect(c.Add(network.Without("ip-masq"))).To(Succeed())
		result := node.Plugin(c.Call("ADD", network))
		Expect(result).To(FailWith(11, "the pod's labels", "podSelector at "+PolicyFile+":3", "pay/api-0", "ip-masq-kube"))
		Expect(result.Elapsed).To(BeNumerically(">=", 5*time.Second))
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("are not waited for by a container that no selector can concern", func() {
		view.SetNamespace("tools", LabelSet{})
		ruledOut := KnownPod{UID: "uid-2", Namespace: "tools", Name: "a"}.Start(node, network)
		noPod := Must(node.NewContainer("task")).Arg("K8S_POD_NAMESPACE", "pay")
		Expect(noPod.Add(network)).To(Succeed())
		Expect(ruledOut.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		Expect(noPod.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("are not waited for by a static pod, which moves once its mirror is known", func() {
		static := KnownPod{UID: "0123456789abcdef0123456789abcdef", Namespace: "pay", Name: "etcd-node"}
		c := static.Start(node, network)
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(billingSource))
		Expect(node.Tool("explain", "etcd-node", ElsewhereV4).Stdout).To(ContainSubstring("the pod's labels are not known yet"))
		StartWatching(node)
		view.SetPod(static.With(exporting))
		Eventually(c.SeenBy).WithArguments(ElsewhereV4).Should(Equal(exportSource))
	})

	It("stay with a running pod when the store loses them, also under a new policy", func() {
		c := startExporting()
		Expect(node.Sh("rm -r " + lab.DataDir + "/cluster")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(exportSource))
		Expect(node.WriteFile(PolicyFile, "workloads: [{podSelector: {matchLabels: {app: export}}, snat: [{to: "+zoneSource+"}]}]")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(zoneSource))
	})

	It("that a new policy needs keep a running pod on the old one until they come", func() {
		Expect(node.WriteFile(PolicyFile, SwappedFile)).To(Succeed())
		c := payPod.Start(node, network)
		watcher := StartWatching(node)
		Expect(node.WriteFile(PolicyFile, selectingFile)).To(Succeed())
		Eventually(watcher.Output).Should(ContainSubstring("stays on its policy"))
		Expect(c.SeenBy(ElsewhereV4)).To(Equal(PodV4))
		Expect(node.Tool("doctor").Stdout).To(MatchRegexp(`fault +cluster +1 pod cannot have the policy`))
		view.SetPod(payPod.With(exporting))
		Eventually(c.SeenBy).WithArguments(ElsewhereV4).Should(Equal(exportSource))
		HoldLock(node, lab.DataDir+"/cluster/lock")
		Expect(node.Tool("doctor").Stdout).To(MatchRegexp(`ok +cluster +ip-masq-kube is running`))
	})

	It("that concern no running pod cause no sync", func() {
		c := startExporting()
		StartWatching(node)
		synced := LastSync(node)
		view.SetNamespace("far", billing)
		view.SetPod(payPod.With(LabelSet{"app": "sftp"}))
		Consistently(LastSync, "600ms").WithArguments(node).Should(Equal(synced))
		view.SetPod(payPod)
		Eventually(c.SeenBy).WithArguments(ElsewhereV4).Should(Equal(billingSource))
		Eventually(LastSync).WithArguments(node).ShouldNot(Equal(synced))
	})

	It("can be tried with explain before a pod runs", func() {
		const conflist = "/etc/cni/net.d/pods.conflist"
		Expect(node.WriteFile(conflist, network.JSON())).To(Succeed())
		explain := func(flags ...string) lab.Result {
			return node.Tool(append([]string{"explain", "--conflist", conflist, PodV4, ElsewhereV4}, flags...)...)
		}
		Expect(explain("--namespace-label", "team=billing", "--pod-label", "app=sftp").Stdout).To(ContainSubstring("Seen as:    " + exportSource))
		Expect(explain("--namespace-label", "team=billing").Stdout).To(ContainSubstring("Seen as:    " + billingSource))
		Expect(explain().Stdout).To(ContainSubstring("selectors match only pods"))
		Expect(explain("--pod-label", "app").Code).To(Equal(2))
	})
})

var _ = Describe("Labels of running pods", Label(lab.Nftables.Name), func() {
	It("are waited for by the agent, which adopts each pod once they are known and then follows them", Slow, func() {
		stock := NetworkBeforeInstall(`{}`)
		site := NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		Expect(site.WriteFile(site.Dir+"/configmap/config", selectingFile)).To(Succeed())
		view, latePod := NewClusterView(site.Node), KnownPod{UID: "uid-2", Namespace: "pay", Name: "late"}
		view.SetNamespace("pay", billing)
		view.SetPod(payPod.With(exporting))
		view.SetRanges([]string{SubnetV4}, nil)
		known, late := payPod.Start(site.Node, stock), latePod.Start(site.Node, stock)

		agent := Must(site.Start(lab.Command{Args: []string{
			site.Binary, "agent", "--policy-from", site.Dir + "/configmap", "--conflist", site.Conflist, "--bin-dir", site.BinDir,
		}}))
		Eventually(agent.Output, "30s").Should(ContainSubstring("not every running container has the policy"))
		Expect(known.SeenBy(ElsewhereV4)).To(Equal(exportSource))
		Expect(late.SeenBy(ElsewhereV4)).To(Equal(late.V4()))

		view.SetPod(latePod)
		Eventually(late.SeenBy).WithArguments(ElsewhereV4).Should(Equal(billingSource))
		view.SetPod(latePod.With(exporting))
		Eventually(late.SeenBy).WithArguments(ElsewhereV4).Should(Equal(exportSource))
	})
})
