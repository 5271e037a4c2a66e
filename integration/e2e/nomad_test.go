//go:build e2e

package e2e_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("Nomad", Label("nomad"), func() {
	var (
		web  = nomadJob{name: "web", mode: "bridge", port: 8080}
		shop = nomadJob{name: "shop", mode: "bridge", port: 8081}
		node *nomadNode
		tool string
	)
	BeforeEach(func() { node, tool = newNomadNode(), harness.ProjectPath("bin/ip-masq") })

	It("gives unchanged bridge-mode jobs the node's policy, and others their own", func() {
		node.installWrapper()
		node.WriteFile(defaultPolicyFile, exemptIntranet+`
workloads:
- match: {NOMAD_NAMESPACE: default, NOMAD_JOB_ID: "billing*"}
  nonMasqueradeCIDRs: [10.128.0.0/16]
allowRequests: {masqueradeCIDRs: [10.240.0.0/16]}`)
		node.start()

		plain := node.run(web)
		plain.expectExempting("172.26.64.2")
		plain.expectReachable()
		Expect(plain.seenBy(harness.Partner)).To(Equal(node.Addr))

		billing := node.run(nomadJob{name: "billing", mode: "bridge", port: 8081})
		billing.expectExempting("172.26.64.3")
		Expect(billing.seenBy(harness.Partner)).To(Equal("172.26.64.3"))

		By("asking in the job, which cannot pass itself off as another")
		asking := node.run(nomadJob{name: "asking", mode: "bridge", port: 8082, network: `cni {
			args = {IP_MASQ_MASQUERADE_CIDRS = "10.240.0.0/24", NOMAD_JOB_ID = "billing", nomad_job_id = "billing"}
		}`})
		Expect(asking.seenBy(harness.Intranet)).To(Equal(node.Addr))
		Expect(asking.seenBy(harness.Partner)).To(Equal(node.Addr))

		expectHealthy(&node.Machine, tool)
		Expect(chainsOn(&node.Machine, bridgeChains)).To(BeEmpty())
		for _, a := range []allocation{plain, billing, asking} {
			a.stop()
		}
		expectNothingOfOurs(&node.Machine)
		Expect(chainsOn(&node.Machine, portmapChains)).To(BeEmpty())
	})

	It("keeps allocations through agent restarts, from install to uninstall", func() {
		node.start()
		older := node.run(web)
		Expect(older.seenBy(harness.Intranet)).To(Equal(node.Addr))

		By("sending the conflist that the guests' specs take for Nomad's")
		Expect(parseConflist(node.Sh(`sed 's/.*"config":"\([^"]*\)".*/\1/' /var/lib/cni/results/nomad-* | base64 -d`))).
			To(Equal(parseConflist(nomadBridgeConflist)))

		By("installing the wrapper")
		node.WriteFile(defaultPolicyFile, exemptIntranet)
		node.installWrapper()
		node.restartAgent(older)
		older.expectExempting("172.26.64.2")
		newer := node.run(shop)
		newer.expectExempting("172.26.64.3")
		expectHealthy(&node.Machine, tool)

		By("flushing our rules")
		node.Run("nft", "delete", "table", "inet", "cni_ip_masq")
		Expect(newer.seenBy(harness.Internet)).To(Equal("172.26.64.3"))
		node.restartAgent(older, newer)
		older.expectExempting("172.26.64.2")
		newer.expectExempting("172.26.64.3")

		By("editing the policy, which reaches running allocations only by sync")
		node.WriteFile(defaultPolicyFile, "nonMasqueradeCIDRs: [10.128.0.0/16]")
		node.restartAgent(older, newer)
		newer.expectExempting("172.26.64.3")
		node.Run(tool, "sync")
		Expect(newer.seenBy(harness.Partner)).To(Equal("172.26.64.3"))
		Expect(newer.seenBy(harness.Intranet)).To(Equal(node.Addr))

		By("uninstalling")
		node.Run(tool, "uninstall", "--nomad")
		expectNothingOfOurs(&node.Machine)
		Expect(newer.seenBy(harness.Internet)).To(Equal(node.Addr))
		node.cniPath = stockCNIPath
		node.restartAgent(older, newer)
		for _, a := range []allocation{older, newer} {
			Expect(a.seenBy(harness.Internet)).To(Equal(node.Addr))
			a.stop()
		}
		Expect(chainsOn(&node.Machine, bridgeChains+"|"+portmapChains)).To(BeEmpty())
	})

	It("removes bridge's chain of an allocation that is older than the wrapper", func() {
		node.start()
		older := node.run(web)
		Expect(chainsOn(&node.Machine, bridgeChains)).To(HaveLen(1))
		node.installWrapper()
		node.restartAgent(older)
		Expect(older.seenBy(harness.Intranet)).To(Equal(node.Addr), "with no policy, nothing changes")

		older.stop()
		Expect(chainsOn(&node.Machine, bridgeChains)).To(BeEmpty())
		expectNothingOfOurs(&node.Machine)
	})

	DescribeTable("after a reboot that restores the old rules, a new allocation on the same static port",
		func(wrapped bool) {
			if wrapped {
				node.installWrapper()
				node.WriteFile(defaultPolicyFile, exemptIntranet)
			}
			node.start()
			// The next boot hands out addresses from the start again. With this job
			// first, the dead rule points at an address that the new job does not get.
			first := node.run(shop)
			old := node.run(web)
			old.expectReachable()
			first.stop()
			restore := saveRules(&node.Machine)
			deadChain := chainsOn(&node.Machine, portmapChains)
			old.stop()

			node.Reboot()
			restore()
			Expect(chainsOn(&node.Machine, portmapChains)).To(And(HaveLen(1), Equal(deadChain)))
			node.start()
			successor := node.run(nomadJob{name: "successor", mode: "bridge", port: web.port})

			if !wrapped {
				_, err := successor.fetch()
				Expect(err).To(HaveOccurred())
				return
			}
			successor.expectReachable()
			successor.expectExempting("172.26.64.2")
			Expect(chainsOn(&node.Machine, portmapChains)).NotTo(ContainElements(deadChain))
			successor.stop()
			expectNothingOfOurs(&node.Machine)
		},
		Entry("is unreachable without the wrapper", false),
		Entry("is reachable with it", true),
	)

	It(`runs the example for mode = "cni/nomad" beside bridge-mode jobs`, func() {
		node.InstallPlugin()
		node.WriteFile("/opt/cni/config/nomad.conflist", harness.ProjectFile("conflist-examples/nomad.conflist"))
		node.start()

		stock := node.run(web)
		chained := node.run(nomadJob{name: "chained", mode: "cni/nomad", port: 8081})
		chained.expectExempting("172.26.64.3")
		chained.expectReachable()
		Expect(stock.seenBy(harness.Intranet)).To(Equal(node.Addr))

		node.restartAgent(stock, chained)
		chained.expectExempting("172.26.64.3")
		chained.stop()
		expectNothingOfOurs(&node.Machine)
		stock.expectReachable()
	})
})
