//go:build e2e

package e2e_test

import (
	"fmt"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

func describeHelmUpgrade(running func() *kubeCluster) {
	Context("and then helm upgrade from 0.2.0", func() {
		var (
			cluster      *kubeCluster
			chart        string
			destinations []string
			pods         []kubePod
		)
		// every returns each nth destination's /24, from the first on.
		every := func(n, first int) (ranges []string) {
			for i := first; i < len(destinations); i += n {
				ranges = append(ranges, destinations[i][:strings.LastIndex(destinations[i], ".")]+".0/24")
			}
			return ranges
		}
		BeforeAll(func() {
			cluster = running()
			destinations = cluster.randomDestinations()
			// 0.2.0 overruled this masquerader, and masquerade: auto would not.
			cluster.renew(func(*kubeNode) (rules []string) {
				for _, spared := range append(every(2, 0), kubePodRange) {
					rules = append(rules, "-d "+spared+" -j RETURN")
				}
				return append(rules, "-s "+kubePodRange+" -j MASQUERADE")
			})
			chart = cluster.importReleased("0.2.0") + "/helm/ip-masq"
			pods = cluster.startPods("upgraded", "")
		})
		configMap := func() string {
			return cluster.kubectl("--namespace=kube-system", "get", "configmap/ip-masq", "--output=jsonpath={.data}")
		}

		DescribeTable("changes no source", func(name string, hasConfigMap bool) {
			unmanaged := cluster.survey(pods, destinations)
			policy := "nonMasqueradeCIDRs: [rfc1918, kubernetes-pods, kubernetes-nodes]"
			if hasConfigMap {
				policy = fmt.Sprintf("nonMasqueradeCIDRs: [kubernetes-pods, %s]", strings.Join(every(3, 1), ", "))
				cluster.setPolicy("ip-masq", "policy.yaml", policy)
			}
			cluster.helm("install", "ip-masq", chart, "--set=maxUnavailable=100%")
			before := cluster.survey(pods, destinations)
			Expect(before).NotTo(Equal(unmanaged))
			stream := pods[0].openStream(harness.Internet)
			expectStreamGoesOn(stream, pods[0].node.Addr)

			cluster.helm("upgrade", "ip-masq", harness.ProjectPath(chartDir), "--reuse-values")
			Expect(cluster.policy()).To(Equal(policy))
			Expect(configMap()).To(ContainSubstring(`masquerade: true\n`))
			for _, node := range cluster.nodes {
				Expect(node.Run("ip-masq", "version")).NotTo(ContainSubstring("0.2.0"))
				node.Run("ip-masq", "sync")
				Expect(cluster.events(node, "MasqueradeUnset")).To(BeEmpty())
				Eventually(cluster.tryKubectl, "2m", "1s").WithArguments("get", "ipmasqnode/"+node.Name).Should(ContainSubstring(node.Name))
			}
			Expect(cluster.survey(pods, destinations)).To(Equal(before))
			expectStreamGoesOn(stream, pods[0].node.Addr)

			By("new pods, after the conflist is written again")
			cluster.rewriteConflists()()
			Expect(cluster.survey(cluster.startPods(name, ""), destinations)).To(Equal(before))

			if hasConfigMap {
				By("a rollback, as the changelog has it")
				cluster.helm("rollback", "ip-masq")
				for _, node := range cluster.nodes {
					Expect(node.Run("ip-masq", "version")).To(ContainSubstring("0.2.0"))
					node.Sh("rm /etc/cni/net.d/*-ip-masq.conflist")
					Eventually(node.Try).WithArguments("cat", kubeConflist).Should(ContainSubstring("ip-masq"))
					node.Run("ip-masq", "sync")
				}
				Expect(cluster.survey(pods, destinations)).To(Equal(before))
				Expect(cluster.survey(cluster.startPods("rolled-back", ""), destinations)).To(Equal(before))
				expectStreamGoesOn(stream, pods[0].node.Addr)
			}

			By("a config, which keeps masquerade: true until it has a key of its own")
			cluster.helm(helmUpgrade("config=sweep: true,skipValidation=true,overwriteEdits=" + fmt.Sprint(hasConfigMap))...)
			Expect(configMap()).To(And(ContainSubstring(`masquerade: true\n`), ContainSubstring("sweep")))
			cluster.helm(helmUpgrade("config=masquerade: auto")...)
			Expect(configMap()).To(MatchJSON(`{"policy.yaml": "masquerade: auto\n"}`))

			cluster.helmRemove()
			Expect(cluster.survey(pods, destinations)).To(Equal(unmanaged))
		},
			Entry("without a ConfigMap", "default", false),
			Entry("with a ConfigMap", "listed", true))
	})
}
