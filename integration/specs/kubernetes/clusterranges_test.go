package kubernetes_test

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// scattered returns the pods' ranges of some dual-stack Nodes, of which no two are neighbours.
func scattered(nodes int) (ranges []string) {
	for i := range nodes {
		ranges = append(ranges, fmt.Sprintf("10.%d.%d.0/24", 100+2*i>>8, 2*i&255), fmt.Sprintf("fd00:100:%x::/64", 2*i))
	}
	return ranges
}

func dial(c *lab.Container, protocol, to string) *lab.Conn {
	GinkgoHelper()
	conn := Must(c.Dial(lab.Flow{Protocol: protocol, To: to}))
	DeferCleanup(conn.Close)
	Must(conn.Ask())
	return conn
}

func sourceOf(conn *lab.Conn) string {
	GinkgoHelper()
	return Must(conn.Ask()).Source.Addr().String()
}

func residentKiB(p *lab.Process) int {
	GinkgoHelper()
	status := Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid())))
	return Must(strconv.Atoi(string(regexp.MustCompile(`RssAnon:\s+(\d+)`).FindSubmatch(status)[1])))
}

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
		ExpectSources(newer, map[string]string{farPodV4: newer.V4(), joinedPod: lab.NodeV4})
		Expect(node.Tool("explain", "api-0", joinedPod).Stdout).To(ContainSubstring("Nodes have changed"))
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("Nodes have changed for 1 pod"))

		StartWatching(node)
		ExpectSources(c, map[string]string{farPodV4: lab.NodeV4, joinedPod: PodV4})
		ExpectSources(newer, map[string]string{farPodV4: lab.NodeV4, joinedPod: newer.V4()})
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
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("for 1 pod, kubernetes-pods and kubernetes-nodes are empty"))

		view.SetRanges(podRanges, nodeRanges)
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectSources(c, map[string]string{farNodeV4: "192.0.2.9", farNodeV6: lab.NodeV6, farPodV4: PodV4, ElsewhereV4: lab.NodeV4})
		asking := Must(node.NewContainer("asking")).Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "kubernetes-nodes")
		Expect(asking.Add(network)).To(Succeed())
		ExpectSources(asking, map[string]string{farNodeV4: asking.V4(), farPodV4: lab.NodeV4})
		Expect(asking.Check(network)).To(Succeed())
	})

	It("change in place, in a list of any length, and spare open connections", func() {
		const top = "255.0.0.0/8"
		sync := func(pods ...string) {
			GinkgoHelper()
			view.SetRanges(pods, nil)
			Expect(node.Tool("sync")).To(And(HaveField("Code", 0), HaveField("Stdout", Not(ContainSubstring("epaired")))))
		}
		view.SetRanges(scattered(300), nil)
		c, other := payPod.Start(node, network), Must(node.RunContainer("other", network))
		record := Must(node.ReadFile(RecordOf(node, c)))
		// A policy's chains are named by a hash of all that they lead to.
		programs := func() []string {
			ours := regexp.MustCompile(`(early|late)[46]_\w+|-s [\w.:/]+ .*-g CNI-IPMS-\w+`).FindAllString(Must(node.Rules()), -1)
			return slices.Compact(slices.Sorted(slices.Values(ours)))
		}
		before := programs()
		open := dial(c, lab.TCP, "10.100.1.9")
		ExpectSources(c, map[string]string{"10.100.0.9": PodV4, "10.100.1.9": lab.NodeV4, "10.102.86.9": PodV4, "fd00:100::9": PodV6})

		By("a Node whose range joins two others")
		joined := append(scattered(300), "10.100.1.0/24", top)
		view.SetRanges(joined, nil)
		Expect(node.Tool("sync", "--dry-run").Stdout).To(ContainSubstring("10.100.1."))
		Expect(c.SeenBy("10.100.1.9")).To(Equal(lab.NodeV4))
		sync(joined...)
		ExpectSources(c, map[string]string{"10.100.0.9": PodV4, "10.100.1.9": PodV4, "10.100.2.9": PodV4, "10.100.3.9": lab.NodeV4})
		Expect(sourceOf(open)).To(Equal(lab.NodeV4))
		Expect(programs()).To(And(Not(BeEmpty()), Equal(before)))
		Expect(c.Check(network)).To(Succeed())

		By("Nodes that leave")
		sync("10.100.1.0/24", "254.0.0.0/7")
		ExpectSources(c, map[string]string{"10.100.0.9": lab.NodeV4, "10.100.1.9": PodV4, "10.102.86.9": lab.NodeV4, "fd00:100::9": lab.NodeV6})
		sync()
		Expect(other.Del(network)).To(Succeed())
		Expect(c.Check(network)).To(Succeed())
		Expect(c.SeenBy("10.100.1.9")).To(Equal(lab.NodeV4))

		By("and come back")
		sync(scattered(300)...)
		ExpectSources(c, map[string]string{"10.102.86.9": PodV4, "fd00:100::9": PodV6})
		Expect(node.ReadFile(RecordOf(node, c))).To(Equal(record))
	})

	It("end the flows that they outdate under --flush-conntrack", func() {
		view.SetRanges(podRanges, nil)
		c := payPod.Start(node, network)
		changed := dial(c, lab.UDP, joinedPod)
		Expect(sourceOf(changed)).To(Equal(lab.NodeV4))
		Expect(sourceOf(dial(c, lab.UDP, farPodV4))).To(Equal(PodV4))
		view.SetRanges(append(podRanges, "10.244.3.0/24"), nil)
		Expect(node.Tool("sync", "--flush-conntrack").Err()).To(Succeed())
		Expect(node.Run("conntrack", "--dump", "--orig-dst", farPodV4)).To(ContainSubstring("udp"))
		Expect(sourceOf(changed)).To(Equal(PodV4))
	})

	It("are missed by CHECK and put back by sync when old rules are restored", func() {
		view.SetRanges(podRanges, nil)
		c := payPod.Start(node, network)
		restore := Must(node.SaveRules(backend))
		view.SetRanges([]string{"10.244.3.0/24"}, nil)
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(restore()).To(Succeed())
		Expect(c.Check(network)).To(MatchError(ContainSubstring("differ from its record")))
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.Check(network)).To(Succeed())
		ExpectSources(c, map[string]string{farPodV4: lab.NodeV4, farPodV6: lab.NodeV6, joinedPod: PodV4})
	})

	It("stay as the previous release gave them to each pod, until a sync", func() {
		upgrade := UseReleased(node)
		view.SetRanges(podRanges, nodeRanges)
		first := payPod.Start(node, network)
		view.SetRanges([]string{"10.244.3.0/24"}, nodeRanges)
		second := Must(node.RunContainer("second", network))
		view.SetRanges([]string{"10.244.4.0/24"}, nodeRanges)
		upgrade()
		third := Must(node.RunContainer("third", network))
		exempt := map[*lab.Container]string{first: farPodV4, second: joinedPod, third: "10.244.4.9"}
		expectExempt := func() {
			GinkgoHelper()
			for c, own := range exempt {
				Expect(c.Check(network)).To(Succeed())
				sources := map[string]string{farPodV4: lab.NodeV4, joinedPod: lab.NodeV4, "10.244.4.9": lab.NodeV4, farNodeV4: c.V4()}
				sources[own] = c.V4()
				ExpectSources(c, sources)
			}
		}
		expectExempt()

		Expect(node.Tool("sync").Err()).To(Succeed())
		exempt[first], exempt[second] = exempt[third], exempt[third]
		expectExempt()
		Expect(node.Glob(copies)).To(HaveLen(1))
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

	DescribeTable("are put right in a set that was edited by hand", func(edit string) {
		view.SetRanges(podRanges, nil)
		c := payPod.Start(node, network)
		set := "inet cni_ip_masq " + regexp.MustCompile(`cidrs4_\w+`).FindString(Must(node.Rules()))
		Must(node.Run("nft", strings.ReplaceAll(edit, "SET", set)))
		Expect(c.Check(network)).To(MatchError(ContainSubstring("cidrs4_")))
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(c.Check(network)).To(Succeed())
		ExpectSources(c, map[string]string{farPodV4: PodV4, joinedPod: lab.NodeV4, ElsewhereV4: lab.NodeV4})
	},
		Entry("emptied", "flush set SET"),
		Entry("with a range that touches ours", "add element SET { 10.244.3.0/24 }"),
		Entry("with a range that has no end", "add element SET { 128.0.0.0/1 }"),
		Entry("with every address", "flush set SET; add element SET { 0.0.0.0/0 }"),
	)

	It("do not pile up in a gateway's watcher", Slow, func() {
		Expect(node.WriteFile(PolicyFile, namingFile+"snat: [{gateway: out}]\n"+
			"gateways: [{name: out, from: [192.0.2.0/24], nodes: [{address: "+lab.NodeV4+"}]}]\n")).To(Succeed())
		view.SetRanges(scattered(5000), nil)
		watcher := StartWatching(node)
		Expect(node.Paths()).NotTo(BeEmpty())
		followed := func() string {
			state, _ := node.ReadFile(lab.DataDir + "/state.json")
			return gjson.Get(state, "paths.rangesID").String()
		}
		early := math.MaxInt
		for i := range 50 {
			before := followed()
			view.SetRanges(scattered(5001+i), nil)
			Eventually(followed, "1m").ShouldNot(BeElementOf("", before))
			if i < 8 {
				early = min(early, residentKiB(watcher))
			}
		}
		// Garbage goes once the sync has ended.
		Eventually(residentKiB, "1m").WithArguments(watcher).Should(BeNumerically("<", early+6<<10))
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

var _ = Describe("An entry with a gateway and no destinations", OnGateways, func() {
	It("does not divert the cluster's Nodes, and follows them", func() {
		f := NewFleet()
		view := NewClusterView(f.W1)
		view.SetRanges(nil, []string{ServerV4 + "/32"})
		f.Apply(FleetPolicy(FixedNodes))
		pod := payPod.Start(f.W1, Jobs())
		Expect(f.W1.Glob(RangesWanted)).To(HaveLen(1))
		Expect(pod.SeenBy(TLSV4)).To(Equal(f.W1.Name))
		Expect(ExitTo(pod, lab.Flow{To: TLSV6})).To(Equal(3))

		view.SetRanges(nil, []string{"198.51.100.8/32"})
		Expect(f.W1.Tool("sync").Err()).To(Succeed())
		Expect(ExitTo(pod, lab.Flow{To: TLSV4})).To(Equal(3))
		Expect(pod.Check(Jobs())).To(Succeed())
	})
})
