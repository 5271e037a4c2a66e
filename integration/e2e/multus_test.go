//go:build e2e

package e2e_test

import (
	"cmp"
	"encoding/json"
	"os"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// multusVariable may name a real Multus, to run in place of the stand-in.
const multusVariable = "IP_MASQ_E2E_MULTUS"

var _ = Describe("containerd with a meta-plugin that delegates as Multus does", Label("containerd", "multus"), func() {
	DescribeTable("starts and stops containers, with our entry", func(inDelegate, inOuter bool) {
		outside := harness.NewOutside()
		host := outside.NewHost("multus")
		host.InstallPlugin()
		host.Run("install", cmp.Or(os.Getenv(multusVariable), harness.ProjectPath("bin/metaplugin")), "/opt/cni/bin/multus")
		outside.Route("10.88.0.0/16", host)
		outside.Route("fd00:88::/64", host)
		host.StartContainerd("default")

		delegate := exampleConflist("containerd")
		last := len(delegate.Plugins) - 1
		entry := delegate.Plugins[last]
		if !inDelegate {
			delegate.Plugins = delegate.Plugins[:last]
		}
		outer := conflist{CNIVersion: delegate.CNIVersion, Name: "multus-cni-network", Plugins: []map[string]any{
			{"type": "multus", "delegates": []json.RawMessage{json.RawMessage(delegate.text())}},
		}}
		if inOuter {
			outer.Plugins = append(outer.Plugins, entry)
		}
		host.WriteFile("/etc/cni/net.d/00-multus.conflist", outer.text())
		host.WriteFile("/etc/cni/net.d/10-containerd.conflist", delegate.text())

		sources := func() []string {
			GinkgoHelper()
			const script = `for listener; do nc -w 5 $listener ` + harness.SourcePort + ` || echo none; done`
			return strings.Fields(host.Run("ctr", "run", "--rm", "--cni", harness.Image, "brief", "sh", "-c", script, "sh",
				harness.Intranet, harness.Internet, harness.Intranet6, harness.Internet6))
		}
		Expect(sources()).To(Equal([]string{"10.88.0.2", "192.0.2.10", "fd00:88::2", "2001:db8::10"}))
		expectNothingOfOurs(&host.Machine)

		By("stopping one beside another that goes on")
		host.Run("ctr", "run", "--detach", "--null-io", "--cni", harness.Image, "lasting")
		Expect(sources()).To(Equal([]string{"10.88.0.4", "192.0.2.10", "fd00:88::4", "2001:db8::10"}))
		workload{&host.Machine, []string{"ctr", "tasks", "exec", "--exec-id", "probe", "lasting"}}.expectExempting("10.88.0.3")
		Expect(rulesOn(&host.Machine)).NotTo(ContainSubstring("10.88.0.4"))
		Expect(host.Run(installedPlugin, "doctor")).NotTo(ContainSubstring("warning"))
		expectTrace(&host.Machine, "10.88.0.3", harness.Internet, host.Addr)
	},
		Entry("in the delegate", true, false),
		Entry("after the meta-plugin", false, true),
		Entry("in both", true, true),
	)
})
