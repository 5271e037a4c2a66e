//go:build e2e

package e2e_test

import (
	"fmt"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("containerd", Label("containerd"), func() {
	const conflistFile = "/etc/cni/net.d/10-containerd.conflist"
	var (
		host    *harness.Host
		example conflist
	)
	BeforeEach(func() {
		outside := harness.NewOutside()
		host = outside.NewHost("containerd")
		host.InstallPlugin()
		outside.Route("10.88.0.0/16", host)
		outside.Route("fd00:88::/64", host)
		host.StartContainerd("default")
		example = exampleConflist("containerd")
	})

	runOnce := func(id string, command ...string) string {
		GinkgoHelper()
		return host.Run(append([]string{"ctr", "run", "--rm", "--cni", harness.Image, id}, command...)...)
	}
	sourcesAt := func(listeners ...string) []string {
		GinkgoHelper()
		const script = `for listener; do nc -w 5 $listener ` + harness.SourcePort + ` || echo none; done`
		return strings.Fields(runOnce("web", append([]string{"sh", "-c", script, "sh"}, listeners...)...))
	}
	startDetached := func(id string) workload {
		GinkgoHelper()
		host.Run("ctr", "run", "--detach", "--null-io", "--cni", harness.Image, id)
		return workload{&host.Machine, []string{"ctr", "tasks", "exec", "--exec-id", "probe", id}}
	}

	DescribeTable("shows `ctr run --rm --cni` to one listener as itself and to another as the node",
		func(settings, backend string) {
			host.WriteFile(conflistFile, example.with("ip-masq", settings).text())
			Expect(sourcesAt(harness.Intranet, harness.Internet, harness.Intranet6, harness.Internet6)).
				To(Equal([]string{"10.88.0.2", "192.0.2.10", "fd00:88::2", "2001:db8::10"}))
			expectNothingOfOurs(&host.Machine)

			By("reusing the ID")
			Expect(sourcesAt(harness.Intranet, harness.Internet)).To(Equal([]string{"10.88.0.3", "192.0.2.10"}))
			expectNothingOfOurs(&host.Machine)

			startDetached("lasting").expectExempting("10.88.0.4")
			Expect(backendsInUse(&host.Machine)).To(ConsistOf(backend))
			expectHealthy(&host.Machine, installedPlugin)
			expectTrace(&host.Machine, "10.88.0.4", harness.Intranet, "10.88.0.4")
		},
		Entry("with the example as shipped", `{}`, "nftables"),
		Entry("on iptables-nft", `{"backend": "iptables-nft"}`, "iptables-nft"),
		Entry("on iptables-legacy", `{"backend": "iptables-legacy"}`, "iptables-legacy"),
	)

	Context("with bridge's ipMasq on", func() {
		BeforeEach(func() { example = example.with("bridge", `{"ipMasq": true}`) })

		DescribeTable("leaves, after 20 runs and `ip-masq gc`, only the live container's chain",
			func(chained bool) {
				if !chained {
					example.Plugins = example.Plugins[:len(example.Plugins)-1]
				}
				host.WriteFile(conflistFile, example.text())
				live := startDetached("lasting")
				liveChain := chainsOn(&host.Machine, bridgeChains)
				Expect(liveChain).To(HaveLen(1))

				for i := range 20 {
					runOnce(fmt.Sprint("brief-", i), "true")
				}
				// An ADD sweeps once a minute, so in the chain only the last leak is certain.
				leaked := BeNumerically(">=", 1)
				if !chained {
					leaked = Equal(20)
				}
				Expect(len(chainsOn(&host.Machine, bridgeChains)) - 1).To(leaked)

				host.Run("ip-masq", "gc")
				Expect(chainsOn(&host.Machine, bridgeChains)).To(Equal(liveChain))
				Expect(live.seenBy(harness.Internet)).To(Equal(host.Addr))
				if chained {
					live.expectExempting("10.88.0.2")
				}
			},
			Entry("with ip-masq in the conflist", true),
			Entry("on a node that never had it there", false),
		)
	})
})
