package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

const policyFile = lab.PolicyDir + "/policy.yaml"

// exemptingFile is the policy `exempting` as a file.
const exemptingFile = "nonMasqueradeCIDRs:\n  - 10.240.0.0/16\n  - fd00:240::/32\n"

// mountConfigMap publishes one file in the policy folder as kubelet does: by
// swapping the ..data link.
func mountConfigMap(node *lab.Node, revision, content string) {
	GinkgoHelper()
	Expect(node.WriteFile(lab.PolicyDir+"/.."+revision+"/config", content)).To(Succeed())
	Expect(node.Sh(`cd ` + lab.PolicyDir + `
		ln -s ..` + revision + ` ..data_tmp; mv -T ..data_tmp ..data
		[ -L config ] || ln -s ..data/config config`)).To(Succeed())
}

var _ = onEachBackend("Policy files", func(backend lab.Backend) {
	It("an ip-masq-agent ConfigMap works unchanged", func() {
		node := newNode(backend)
		Expect(node.WriteFile(policyFile, `apiVersion: v1
kind: ConfigMap
metadata:
  name: ip-masq-agent
  namespace: kube-system
data:
  config: |
    nonMasqueradeCIDRs:
      - 10.244.0.0/16 # pods
      - 10.240.0.0/16 # nodes
    masqLinkLocal: false
    resyncInterval: 60s
    cidrLimit: 1
`)).To(Succeed())
		expectSources(must(node.RunContainer("web", pods(backend, `{}`))), map[string]string{
			"10.244.2.9": podV4, "10.240.0.9": podV4, "10.128.0.9": lab.NodeV4, "169.254.10.1": podV4,
		})
	})

	DescribeTable("a wrapped policy decides", func(content string, sources map[string]string) {
		node := newNode(backend)
		Expect(node.WriteFile(policyFile, content)).To(Succeed())
		expectSources(must(node.RunContainer("web", pods(backend, `{}`))), sources)
	},
		Entry("as ip-masq-agent would, in its ConfigMap with no list", `kind: ConfigMap
metadata: {name: ip-masq-agent}
data:
  config: "{masqLinkLocal: true, resyncInterval: 0s}"
  config-next: "nonMasqueradeCIDRs: [203.0.113.0/24]"`,
			map[string]string{"10.128.0.9": podV4, "169.254.10.1": lab.NodeV4, elsewhereV4: lab.NodeV4}),
		Entry("under a ConfigMap's only key", "kind: ConfigMap\ndata:\n  lan.yml: |\n    nonMasqueradeCIDRs: [10.240.0.0/16]\n",
			map[string]string{exemptV4: podV4, "10.128.0.9": lab.NodeV4}),
		Entry("in a chart resource's values", `kind: HelmChart
spec:
  valuesContent: |
    ipMasqAgent: {config: {nonMasqueradeCIDRs: [10.240.0.0/16]}}`,
			map[string]string{exemptV4: podV4, "10.128.0.9": lab.NodeV4}),
	)

	It("lists are joined, the last value wins, and hidden files and backups are skipped", func() {
		node := newNode(backend)
		for name, content := range map[string]string{
			"a/10-net.yaml":  "nonMasqueradeCIDRs: [10.1.0.0/16]\nmasquerade: false\nmasqLinkLocal: true\n",
			"a/20-team.json": `{"NonMasqueradeCIDRs": ["10.2.0.0/16"], "masquerade": true, "masqLinkLocal": false}`,
			"a/.hidden.yaml": "nonMasqueradeCIDRs: [10.3.0.0/16]\n",
			"a/10-net.yaml~": "nonMasqueradeCIDRs: [10.4.0.0/16]\n",
			"lone.yaml":      "\ufeffnonMasqueradeCIDRs:\r\n- 10.5.0.0/16\r\n",
			// configPaths replaces the default folder.
			"ip-masq.d/policy.yaml": "nonMasqueradeCIDRs: [10.6.0.0/16]\n",
		} {
			Expect(node.WriteFile("/etc/cni/"+name, content)).To(Succeed())
		}
		network := pods(backend, `{"configPaths": ["/etc/cni/a", "/etc/cni/lone.yaml"], "nonMasqueradeCIDRs": ["10.0.0.0/16"]}`)
		expectSources(must(node.RunContainer("web", network)), map[string]string{
			"10.0.0.9": podV4, "10.1.0.9": podV4, "10.2.0.9": podV4, "10.5.0.9": podV4,
			"10.3.0.9": lab.NodeV4, "10.4.0.9": lab.NodeV4, "10.6.0.9": lab.NodeV4, "169.254.10.1": lab.NodeV4,
		})
	})

	It("an edit reaches new containers, while running ones keep their policy and pass CHECK", func() {
		node, network := newNode(backend), pods(backend, `{}`)
		mountConfigMap(node, "first", exemptingFile)
		web := must(node.RunContainer("web", network))

		mountConfigMap(node, "second", "nonMasqueradeCIDRs: [203.0.113.0/24]\n")
		db := must(node.RunContainer("db", network))
		expectSources(db, map[string]string{exemptV4: lab.NodeV4, elsewhereV4: db.V4()})
		expectExempting(web)
		Expect(web.Check(network)).To(Succeed())

		By("also when their rules are put back")
		Expect(node.Flush(backend)).To(Succeed())
		must(node.RunContainer("cache", network))
		expectExempting(web)
	})

	DescribeTable("the last good policy stays in force, also after a reboot, when a file is", func(content string) {
		node, network := newNode(backend), pods(backend, `{"logFile": "/run/ip-masq.log"}`)
		Expect(node.WriteFile(policyFile, exemptingFile)).To(Succeed())
		web := must(node.RunContainer("web", network))
		Expect(web.Del(network)).To(Succeed())

		Expect(node.WriteFile(policyFile, content)).To(Succeed())
		db := must(node.RunContainer("db", network))
		expectExempting(db)
		Expect(node.ReadFile("/run/ip-masq.log")).To(ContainSubstring(policyFile))
		Expect(node.Plugin(db.Call("STATUS", network)).Err()).To(Succeed())

		Expect(node.Reboot()).To(Succeed())
		expectExempting(must(node.RunContainer("cache", network)))
	},
		Entry("emptied", ""),
		Entry("misspelt beyond recognition", "nonMasqCIDRs: [10.240.0.0/16, 'fd00:240::/32']"),
		Entry("cut short", "nonMasqueradeCIDRs: [10.240.0.0/16, fd00:2"),
	)

	It("with no good policy yet, ADD names file, line and value", func() {
		node, network := newNode(backend), pods(backend, `{}`)
		Expect(node.WriteFile(policyFile, "nonMasqueradeCIDRs:\n  - 10.240.0.0/16\n  - 10.1.2/8\n")).To(Succeed())
		web := startWithout(node, "web", network)
		Expect(node.Plugin(web.Call("ADD", network))).To(failWith(7, policyFile+":3", "10.1.2/8"))
		Expect(node.Plugin(web.Call("STATUS", network))).To(failWith(0, policyFile))
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = Describe("validate with no argument", Label(lab.Nftables.Name), func() {
	It("checks the node's files, and finds an edit that the plugin refuses", func() {
		site := newInstallSite(lab.Nftables, "10-pods.conflist", networkBeforeInstall(`{}`).JSON())
		site.hideMachinesConflists()
		Expect(site.WriteFile(confDir+"20-other.conflist", "{ not ours")).To(Succeed())
		site.mustRun("install")
		Expect(site.Tool("validate", "--strict")).To(And(HaveField("Code", 0),
			HaveField("Stdout", MatchRegexp(`^ok: `+site.conflist+`: 2 ranges kept.*\nok: `+lab.PolicyDir+`: .*\n$`))))

		Expect(site.WriteFile(lab.PolicyDir+"/exempt.json", `{"nonMasqCIDRs": ["10.240.0.0/16"]}`)).To(Succeed())
		Expect(site.Tool("validate")).To(And(HaveField("Code", 1), HaveField("Stdout", MatchRegexp(`error: .*exempt.json:1: the unknown key "nonMasqCIDRs"`))))

		Expect(site.WriteFile(site.conflist, `{"plugins": [{"type": "ip-masq"},]}`)).To(Succeed())
		Expect(site.Tool("validate").Stdout).To(ContainSubstring("10-pods.conflist:1: not valid JSON"))

		Expect(site.Sh("rm -r /etc/cni/*")).To(Succeed())
		Expect(site.Tool("validate")).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring("name the files to check"))))
	})
})
