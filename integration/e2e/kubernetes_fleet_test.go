//go:build e2e

package e2e_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"

	"ip-masq/integration/e2e/harness"
)

const (
	// selectingPolicy spares 10.240.0.0/16 for all, and the Internet for billing's exporters.
	selectingPolicy = `nonMasqueradeCIDRs: [10.240.0.0/16, kubernetes-pods]
workloads:
  - match: {K8S_POD_NAMESPACE: [billing, "shop*"]}
    namespaceSelector: {matchLabels: {team: billing}}
    podSelector: {matchExpressions: [{key: app, operator: In, values: [export, sftp]}]}
    nonMasqueradeCIDRs: [203.0.113.0/24]
`
	// editedPolicy alone spares Partner and not Intranet.
	editedPolicy = "nonMasqueradeCIDRs: [10.128.0.0/16, 10.244.0.0/16]"

	exposed = "metrics: {expose: true}\n"
)

// One cluster serves all, since it costs a minute. Each group leaves the nodes as it found them.
var _ = Describe("a fleet", Label("kubernetes", "fleet"), Ordered, func() {
	var (
		cluster *kubeCluster
		older   []kubePod // one on each node, from before any install
		streams map[*harness.Daemon]string
		before  map[*kubeNode][]string
	)
	expectStreamsGoOn := func() {
		GinkgoHelper()
		for stream, source := range streams {
			expectStreamGoesOn(stream, source)
		}
	}
	expectEditedPolicy := func() {
		GinkgoHelper()
		Expect(cluster.policy()).To(Equal(editedPolicy))
		for _, pod := range older {
			pod.node.Run("ip-masq", "sync")
			Expect(pod.seenBy(harness.Partner)).To(Equal(pod.addr))
			Expect(pod.seenBy(harness.Intranet)).To(Equal(pod.node.Addr))
		}
		expectStreamsGoOn()
	}
	edit := func() {
		GinkgoHelper()
		cluster.editPolicy(editedPolicy)
		for _, pod := range older {
			cluster.awaitSource(pod, harness.Intranet, pod.node.Addr)
		}
	}
	expectNodesAsBefore := func() {
		GinkgoHelper()
		for _, pod := range older {
			Expect(pod.node.state()).To(ConsistOf(before[pod.node]))
			Expect(pod.seenBy(harness.Partner)).To(Equal(pod.node.Addr))
		}
		expectStreamsGoOn()
	}

	BeforeAll(func() {
		cluster = newKubeCluster(dualStack)
		for _, node := range cluster.nodes {
			node.importImage(harness.ProjectPath("bin/dist/ip-masq-image.tar"))
		}
		older = cluster.startPods("older", "")
		cluster.expectServicesWork(older)
		streams, before = map[*harness.Daemon]string{}, map[*kubeNode][]string{}
		for _, pod := range older {
			streams[pod.openStream(harness.Intranet)] = pod.node.Addr
			streams[pod.openStream(harness.Internet)] = pod.node.Addr
			before[pod.node] = pod.node.state()
		}
		expectStreamsGoOn()
	})

	JustAfterEach(func() {
		if CurrentSpecReport().Failed() && cluster != nil {
			cluster.reportDaemonSet()
		}
	})

	Context("on the released manifests", func() {
		It("keeps an edited policy and open connections through an upgrade", func() {
			cluster.kubectl("apply", "-k", cluster.importReleased("0.1.0")+"/kubernetes")
			cluster.awaitAgents()
			Expect(older[0].node.Run("ip-masq", "version")).To(ContainSubstring("0.1.0"))
			edit()
			for _, pod := range older {
				streams[pod.openStream(harness.Partner)] = pod.addr
			}
			expectStreamsGoOn()

			By("the new image under the released manifests")
			image := regexp.MustCompile(`image: "(.*)"`).FindStringSubmatch(harness.ProjectFile("deploy/kubernetes/daemonset.yaml"))[1]
			cluster.kubectl("--namespace=kube-system", "set", "image", "daemonset/ip-masq", "agent="+image)
			cluster.awaitAgents()
			agent := cluster.running(cluster.agentPod(older[0].node), "agent")
			Expect(agent.node.Run(agent.exec("ip-masq", "list")...)).To(ContainSubstring(older[0].addr))
			expectEditedPolicy()

			By("the new manifests")
			cluster.kubectl("apply", "-k", harness.ProjectPath("deploy/kubernetes"))
			cluster.awaitAgents()
			Expect(older[0].node.Run("ip-masq", "version")).NotTo(ContainSubstring("0.1.0"))
			expectEditedPolicy()
			Eventually(cluster.events).WithArguments(older[0].node, "MasqueradeUnset").Should(HaveLen(1))
		})

		It("is put back by the overlay", func() {
			cluster.kubectl("apply", "-k", harness.ProjectPath("deploy/kubernetes-uninstall"))
			cluster.awaitAgents()
			cluster.kubectl("delete", "-k", harness.ProjectPath("deploy/kubernetes"), "--cascade=foreground", "--timeout=100s")
			expectNodesAsBefore()
			Expect(older[0].node.Run("ls", "/opt/cni/bin")).NotTo(ContainSubstring("ip-masq"))
			cluster.kubectl("--namespace=kube-system", "delete", "configmap/ip-masq")
			cluster.kubectl("delete", "events", "--field-selector=source=ip-masq")
		})
	})

	Context("under Helm, with a policy that selects by labels", func() {
		var exporter, other kubePod
		relabel := func(app string) {
			GinkgoHelper()
			cluster.kubectl("--namespace=billing", "label", "--overwrite", "pod/export-0", "app="+app)
		}

		It("tells of the connections that the install changes, and may do no more than it needs", func() {
			cluster.helmInstall(exposed + fmt.Sprintf("logFlows: stdout\nconfig: %q", selectingPolicy))
			for _, pod := range older {
				Eventually(cluster.events).WithArguments(pod.node, "ConnectionsAffected").
					Should(ConsistOf(MatchRegexp(`to %s: \d+ seen as %s; new ones are seen as %s`, harness.Intranet, pod.node.Addr, pod.addr)))
			}
			Expect(cluster.kubectl("describe", "node", older[0].node.Name)).To(ContainSubstring("ConnectionsAffected"))
			Expect(cluster.kubectl("get", "clusterrole/ip-masq", "--output=jsonpath={.rules}")).To(MatchJSON(`[
				{"apiGroups": [""], "resources": ["pods", "namespaces", "nodes"], "verbs": ["list", "watch"]},
				{"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
				{"apiGroups": ["ip-masq.internal"], "resources": ["ipmasqnodes"], "verbs": ["list", "watch", "create", "patch"]}]`))
			Expect(cluster.agentMay("patch", "nodes")).To(BeFalse())
		})

		It("gives 50 new pods the right source on their first connection, also under an old name", func() {
			cluster.apply("{apiVersion: v1, kind: Namespace, metadata: {name: billing, labels: {team: billing}}}")
			cluster.apply("{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: shop}}}")
			sets := []callerSet{
				{"billing", "promoted", "web", 5, false}, {"billing", "demoted", "sftp", 5, true},
				{"billing", "export", "export", 20, true}, {"billing", "web", "web", 10, false}, {"shop", "export", "export", 10, false},
			}
			for _, set := range sets {
				cluster.applySet(set)
			}
			for _, set := range sets {
				cluster.expectFirstSources(set)
			}

			By("the same names with each other's labels")
			sets[0].app, sets[0].keeps, sets[1].app, sets[1].keeps = "sftp", true, "web", false
			cluster.applySet(sets[0])
			cluster.applySet(sets[1])
			cluster.kubectl("--namespace=billing", "delete", "pods", "--selector=set in (promoted, demoted)", "--wait=false")
			cluster.expectFirstSources(sets[0])
			cluster.expectFirstSources(sets[1])

			exporter = cluster.running(cluster.pods("--namespace=billing", "--field-selector=metadata.name=export-0")[0], "caller")
			other = cluster.running(cluster.pods("--namespace=shop", "--field-selector=metadata.name=export-0")[0], "caller")
		})

		It("moves a running pod when its label changes, or its namespace's", func() {
			timeMove := func(what string, pod kubePod, source string, change func()) {
				GinkgoHelper()
				Expect(pod.seenBy(harness.Internet)).NotTo(Equal(source))
				start := time.Now()
				change()
				Eventually(pod.seenBy, "30s", "20ms").WithArguments(harness.Internet).Should(Equal(source))
				AddReportEntry("from kubectl's start to a connection with the new source, for "+what, time.Since(start))
			}
			for range 3 {
				timeMove("a pod's label", exporter, exporter.node.Addr, func() { relabel("web") })
				timeMove("a pod's label", exporter, exporter.addr, func() { relabel("export") })
			}
			timeMove("a namespace's", other, other.addr, func() { cluster.kubectl("label", "--overwrite", "namespace/shop", "team=billing") })
			timeMove("a namespace's", other, other.node.Addr, func() { cluster.kubectl("label", "--overwrite", "namespace/shop", "team=shop") })

			By("leaving two pods, so that the rest is quick")
			cluster.kubectl("--namespace=billing", "delete", "statefulsets", "promoted", "demoted", "web")
			for _, namespace := range []string{"billing", "shop"} {
				cluster.kubectl("--namespace="+namespace, "scale", "statefulset/export", "--replicas=1")
			}
			Eventually(func() string {
				return cluster.nodes[0].Run("ip-masq", "list") + cluster.nodes[1].Run("ip-masq", "list")
			}, "3m", "2s").ShouldNot(MatchRegexp(`export-[1-9]|web-|moted-`))
		})

		It("logs flows to the pod's log", func() {
			Expect(other.seenBy(harness.Internet)).To(Equal(other.node.Addr))
			Eventually(cluster.logOf).WithArguments(cluster.agentPod(other.node), "agent").
				Should(MatchRegexp(`(?m)^\{.*"namespace":"shop".*%s:%s.*\}$`, harness.Internet, harness.SourcePort))
		})

		It("gives the same answers in the pod as on the node", func() {
			node, inAgent := exporter.node, cluster.inAgent(exporter.node)
			for command, mentions := range map[string]string{
				"doctor": "the kernel agrees with the records of",
				"list":   exporter.addr,
				"explain billing/export-0 " + harness.Internet: "Verdict:    keep",
				"flows":       harness.Intranet,
				"sync --json": `"moved": []`,
				"policy":      "configmap-policy.yaml",
			} {
				expectSameAnswer(node, inAgent, command, mentions)
			}
			expectSameAnswer(node, inAgent, "trace billing/export-0 "+harness.Internet+":443", exporter.addr)

			kube := cluster.running(cluster.agentPod(node), "kube")
			_, err := node.Try(kube.exec("ip-masq", "doctor")...)
			Expect(err).To(MatchError(ContainSubstring(`run the command in the container "agent"`)))
		})

		It("shows a bad edit as one Event and in the metrics", func() {
			revision := func() string {
				text, _ := cluster.scrape(cluster.nodes[0])
				return regexp.MustCompile(`ip_masq_policy_info\{network="pods",revision="\w+"\} 1`).FindString(text)
			}
			good := revision()
			Expect(good).NotTo(BeEmpty())
			cluster.awaitMetric(cluster.nodes[0], `ip_masq_findings{check="policy",level="fault"} 0`)
			cluster.editPolicy("nonMasqueradeCIDRs: [10.0.0.0/33]")
			for _, node := range cluster.nodes {
				cluster.awaitMetric(node, `ip_masq_findings{check="policy",level="fault"} 1`)
				Eventually(cluster.events).WithArguments(node, "BadPolicy").Should(ConsistOf(ContainSubstring("10.0.0.0/33")))
			}
			Consistently(cluster.events, "5s", "1s").WithArguments(cluster.nodes[0], "BadPolicy").Should(HaveLen(1))
			Expect(revision()).To(Equal(good))
			Expect(exporter.seenBy(harness.Internet)).To(Equal(exporter.addr))

			cluster.editPolicy(selectingPolicy + "# mended\n")
			for _, node := range cluster.nodes {
				cluster.awaitMetric(node, `ip_masq_findings{check="policy",level="fault"} 0`)
			}
			Expect(revision()).NotTo(BeElementOf("", good))
		})

		It("shows a rival rule that beats ours as one Event and in the metrics", func() {
			pod := older[0]
			cluster.awaitMetric(pod.node, `ip_masq_findings{check="masqueraders",level="fault"} 0`)
			pod.node.Run("nft", "add table ip rival; add chain ip rival post { type nat hook postrouting priority 0; }; "+
				"add rule ip rival post ip saddr "+kubePodRange+" masquerade")
			Expect(pod.seenBy(harness.Intranet)).To(Equal(pod.node.Addr))
			cluster.awaitMetric(pod.node, `ip_masq_findings{check="masqueraders",level="fault"} 1`)
			rivals := func() []string {
				return slices.DeleteFunc(cluster.events(pod.node, "DoctorFault"), func(m string) bool { return !strings.HasPrefix(m, "masqueraders: ") })
			}
			Eventually(rivals).Should(ConsistOf(ContainSubstring("beats our exemptions")))
			Expect(cluster.events(older[1].node, "DoctorFault")).To(BeEmpty())

			pod.node.Run("nft", "delete table ip rival")
			cluster.awaitMetric(pod.node, `ip_masq_findings{check="masqueraders",level="fault"} 0`)
			Expect(rivals()).To(HaveLen(1))
		})

		It("shows a shadowed workload as an Event and in the metrics", func() {
			node := cluster.nodes[0]
			cluster.awaitMetric(node, `ip_masq_findings{check="configmap",level="warning"} 0`)
			cluster.editPolicy(selectingPolicy + "  - {match: {K8S_POD_NAME: a}, randomFully: true}\n  - {match: {K8S_POD_NAME: a}, randomFully: false}\n")
			cluster.awaitMetric(node, `ip_masq_findings{check="configmap",level="warning"} 1`)
			Eventually(cluster.events).WithArguments(node, "IneffectivePolicy").Should(ConsistOf(ContainSubstring("policy.yaml:8: this workload has no effect")))
		})

		It("starts unconcerned pods while the DaemonSet is stopped, and makes the others wait", func() {
			cluster.stopAgents()
			node := cluster.nodes[1]
			cluster.startCaller("billing", "waiting", "export", node)
			cluster.startCaller("default", "unconcerned", "export", node)
			cluster.expectFirstSources(callerSet{"default", "unconcerned", "export", 1, false})
			Eventually(cluster.kubectl, "1m", "1s").
				WithArguments("--namespace=billing", "get", "events", "--field-selector=involvedObject.name=waiting,reason=FailedCreatePodSandBox").
				Should(ContainSubstring("are not known on this node yet"))
			Expect(cluster.pods("--namespace=billing", "--selector=set=waiting")).To(ConsistOf(HaveField("Status.Phase", v1.PodPending)))

			cluster.helm("rollback", "ip-masq")
			cluster.expectFirstSources(callerSet{"billing", "waiting", "export", 1, true})
		})

		It("keeps running pods' sources while the API server is stopped", func() {
			cluster.apiServer.Kill()
			Expect(cluster.tryKubectl("get", "nodes")).Error().To(HaveOccurred())
			Consistently(func(g Gomega) {
				for pod, source := range map[kubePod]string{exporter: exporter.addr, other: other.node.Addr} {
					pod.node.Run("ip-masq", "sync")
					g.Expect(pod.seenBy(harness.Internet)).To(Equal(source))
				}
				g.Expect(older[0].seenByPod(older[1].addr)).To(Equal(older[0].addr))
			}, "8s", "1s").Should(Succeed())

			cluster.startAPIServer()
			cluster.awaitAPIServer()
			relabel("web")
			Eventually(exporter.seenBy, "2m", "1s").WithArguments(harness.Internet).Should(Equal(exporter.node.Addr))
		})

		It("keeps an edited policy and open connections through an upgrade and a rollback", func() {
			edit()
			cluster.helm(helmUpgrade("allowTrace=false,logFlows=/var/log/ip-masq/flows.log")...)
			expectEditedPolicy()
			pod := older[0]
			inAgent := cluster.inAgent(pod.node)
			_, err := pod.node.Try(inAgent("ip-masq", "trace", pod.addr, harness.Internet)...)
			Expect(err).To(MatchError(ContainSubstring("set the chart's value allowTrace")))
			Expect(pod.node.Run(inAgent("ip-masq", "doctor")...)).To(ContainSubstring("the kernel agrees with the records of"))
			Expect(pod.seenBy(harness.Internet)).To(Equal(pod.node.Addr))
			Eventually(pod.node.Try).WithArguments("cat", "/var/log/ip-masq/flows.log").Should(ContainSubstring(pod.addr))

			cluster.helm("rollback", "ip-masq")
			expectEditedPolicy()
		})

		It("replaces an edited policy with a new value only when told to", func() {
			_, err := cluster.tryHelm(helmUpgrade("config=nonMasqueradeCIDRs: rfc1918")...)
			Expect(err).To(MatchError(ContainSubstring("set overwriteEdits=true")))
			Expect(cluster.policy()).To(Equal(editedPolicy))
			cluster.helm(helmUpgrade("config=nonMasqueradeCIDRs: rfc1918,overwriteEdits=true")...)
			cluster.awaitSource(older[0], harness.Intranet, older[0].addr)
			cluster.helm(helmUpgrade("config=nonMasqueradeCIDRs: 10.0.0.0/8,overwriteEdits=false")...)
			Expect(cluster.policy()).To(Equal("nonMasqueradeCIDRs: 10.0.0.0/8"))
		})

		It("leaves each node's conflist and rules as they were when it is uninstalled", func() {
			// These pods' own rules, which are bridge's, were not there before.
			for _, namespace := range []string{"billing", "shop"} {
				cluster.kubectl("--namespace="+namespace, "delete", "statefulsets,pods", "--all", "--wait=false")
			}
			cluster.kubectl("delete", "pod/unconcerned")
			for _, node := range cluster.nodes {
				Eventually(node.Try, "2m", "1s").WithArguments("sh", "-c", "ls /var/lib/cni/results | grep -c ^pods-").Should(Equal("1"))
			}

			cluster.helm(helmUpgrade("uninstall=true")...)
			cluster.helmUninstall()
			expectNodesAsBefore()
			cluster.kubectl("--namespace=kube-system", "delete", "configmap/ip-masq")
		})
	})

	Context("with no policy", func() {
		expectPodsSeeEachOther := func(pods []kubePod) {
			GinkgoHelper()
			for _, from := range pods {
				for _, to := range slices.DeleteFunc(slices.Clone(pods), func(p kubePod) bool { return p == from }) {
					Eventually(from.seenByPod).WithArguments(to.addr).Should(Equal(from.addr))
					Eventually(from.seenByPod).WithArguments("[" + to.addr6 + "]").Should(Equal(from.addr6))
				}
				Expect(from.seenBy(harness.Internet)).To(Equal(from.node.Addr))
				Expect(from.seenBy(harness.Internet6)).To(Equal(from.node.Addr6))
			}
		}
		var joined *kubeNode // no Node until the second spec
		BeforeAll(func() {
			joined = cluster.addNode("joined", "nftables")
			joined.importImage(harness.ProjectPath("bin/dist/ip-masq-image.tar"))
		})

		It("lets pods on different nodes see each other's addresses in both families", func() {
			Expect(older[0].seenByPod("[" + older[1].addr6 + "]")).To(Equal(older[0].node.Addr6))
			cluster.helmInstall(exposed + "startupTaint: {enabled: true}")
			expectPodsSeeEachOther(older)
		})

		It("keeps a pod off a new node until the policy is in force there", func() {
			// The install waits for this file to be good, and so the test chooses its moment.
			const ownPolicy = "/etc/cni/ip-masq.d/own.yaml"
			joined.WriteFile(ownPolicy, "nonMasqueradeCIDRs: [not-yet]")
			cluster.startCaller("default", "early", "web", joined)
			cluster.join(joined, `{key: ip-masq/not-ready, effect: NoSchedule}, {key: theirs, effect: PreferNoSchedule}`)
			cluster.awaitReady(joined)

			cluster.awaitMetric(joined, `ip_masq_findings{check="agent",level="fault"} 1`)
			Eventually(cluster.events).WithArguments(joined, "BadPolicy").Should(ConsistOf(ContainSubstring("not-yet")))
			taints := func() string { return cluster.kubectl("get", "node/joined", "--output=jsonpath={.spec.taints[*].key}") }
			Eventually(taints).Should(Equal("ip-masq/not-ready theirs"))
			Consistently(cluster.pods, "5s", "1s").WithArguments("--selector=set=early").Should(ConsistOf(HaveField("Spec.NodeName", "")))

			// bridge's ipMasq would hide the pod from there, were it early.
			joined.WriteFile(ownPolicy, "nonMasqueradeCIDRs: [203.0.113.0/24]")
			cluster.expectFirstSources(callerSet{"default", "early", "web", 1, true})
			Expect(taints()).To(Equal("theirs"))
			joined.Sh(`rm "$1"; ip-masq sync`, ownPolicy)
		})

		It("lets them see a joined node's pods, and be seen", func() {
			cluster.apply(fmt.Sprintf(kubePodTemplate, "newest", joined.Name, ""))
			expectPodsSeeEachOther(append(older, cluster.awaitPod("newest", joined)))
			expectStreamsGoOn()
		})

		It("sends a pod by the other node's gateway from its first packet, also through a Service", Label("gateway"), func() {
			cluster.expectGatewaysWork(older)
			expectStreamsGoOn()
		})

		It("sends a pod to a name whose address keeps changing by a gateway, while the DaemonSet is rolled", Label("hosts"), func() {
			cluster.expectHostsWork(older)
			expectStreamsGoOn()
		})
	})
})

// expectSameAnswer tries again, because connections come and go between the two runs.
func expectSameAnswer(node *kubeNode, inAgent func(...string) []string, command, mentions string) {
	GinkgoHelper()
	argv := append([]string{"ip-masq"}, strings.Fields(command)...)
	// The probes of the pod's own health are connections too.
	tableSize := regexp.MustCompile(`(?m)^(ok +conntrack +)\D*\d+`)
	Eventually(func(g Gomega) {
		onNode, err := node.Try(argv...)
		g.Expect(err).NotTo(HaveOccurred())
		inPod, err := node.Try(inAgent(argv...)...)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(inPod).To(ContainSubstring(mentions))
		g.Expect(strings.Split(tableSize.ReplaceAllString(inPod, "$1"), "\n")).To(Equal(strings.Split(tableSize.ReplaceAllString(onNode, "$1"), "\n")))
	}, "30s", "1s").Should(Succeed(), command)
}
