//go:build e2e

package e2e_test

import (
	"fmt"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("Nomad's static ports", Label("nomad"), func() {
	const bridgeMode, cniMode, conflistFile = "bridge", "cni/nomad", "/opt/cni/config/nomad.conflist"
	var node *nomadNode
	BeforeEach(func() { node = newNomadNode() })

	install := func(mode string) {
		GinkgoHelper()
		if mode == bridgeMode {
			node.installWrapper()
			node.WriteFile(defaultPolicyFile, exemptIntranet)
			return
		}
		node.InstallPlugin()
		node.WriteFile(conflistFile, exampleConflist("nomad").text())
	}
	startJobs := func(mode string, count int) (allocations []allocation) {
		GinkgoHelper()
		node.start()
		var jobs []nomadJob
		for i := range count {
			jobs = append(jobs, nomadJob{name: fmt.Sprint("job", i), mode: mode, port: 8080 + i})
			node.submit(jobs[i])
		}
		for _, job := range jobs {
			allocations = append(allocations, node.await(job))
		}
		return allocations
	}
	expectWorking := func(allocations []allocation) {
		GinkgoHelper()
		for _, a := range allocations {
			a.expectReachable()
			a.expectExempting(a.address())
		}
	}
	addressesOf := func(allocations []allocation) (addresses []string) {
		for _, a := range allocations {
			addresses = append(addresses, a.address())
		}
		return addresses
	}

	DescribeTable("each reach their own job through five reboots with saved rules", func(mode string, savedBeforeInstall bool) {
		if savedBeforeInstall {
			stock := exampleConflist("nomad").with("bridge", `{"ipMasq": true}`)
			stock.Plugins = slices.DeleteFunc(stock.Plugins, func(entry map[string]any) bool { return entry["type"] == "ip-masq" })
			node.WriteFile(conflistFile, stock.text())
		} else {
			install(mode)
		}
		allocations := startJobs(mode, 4)
		restore := saveRules(&node.Machine)
		if savedBeforeInstall {
			install(mode)
		}

		for boot := 1; boot <= 5; boot++ {
			By(fmt.Sprint("reboot ", boot))
			before := addressesOf(allocations)
			node.Reboot()
			restore()
			Expect(chainsOn(&node.Machine, portmapChains)).To(HaveLen(4))
			// Allocations return in any order, so by chance in the old one. Starting
			// one address further on keeps that from making a boot prove nothing.
			node.WriteFile("/var/run/cni/nomad/last_reserved_ip.0", fmt.Sprint("172.26.64.", 1+boot))
			node.start()
			for i, old := range allocations {
				allocations[i] = node.await(old.nomadJob)
				Expect(allocations[i].id).To(Equal(old.id))
			}
			Expect(addressesOf(allocations)).NotTo(Equal(before))
			expectWorking(allocations)
			if !savedBeforeInstall {
				restore = saveRules(&node.Machine)
			}
		}
	},
		Entry("in bridge mode", SpecPriority(1), bridgeMode, false),
		Entry("in cni/nomad", SpecPriority(1), cniMode, false),
		Entry("in bridge mode, when the rules are older than the plugin", SpecPriority(1), bridgeMode, true),
		Entry("in cni/nomad, when the rules are older than the plugin", SpecPriority(1), cniMode, true),
	)

	DescribeTable("and allocations outlive a flush of all rules, by sync or by an agent restart", func(mode string) {
		node.installWrapper()
		install(mode)
		allocations := startJobs(mode, 2)
		flush := func() {
			GinkgoHelper()
			node.Run("nft", "flush", "ruleset")
			_, err := allocations[0].fetch()
			Expect(err).To(HaveOccurred(), "the flush takes the port away")
		}

		flush()
		node.Run(harness.ProjectPath("bin/ip-masq"), "sync")
		expectWorking(allocations)
		node.restartAgent(allocations...)

		flush()
		node.restartAgent(allocations...)
		expectWorking(allocations)

		for _, a := range allocations {
			a.stop()
		}
		expectNothingOfOurs(&node.Machine)
		Expect(chainsOn(&node.Machine, portmapChains)).To(BeEmpty())
	},
		Entry("in bridge mode", bridgeMode),
		Entry("in cni/nomad, with the wrapper in cni_path", cniMode),
	)
})
