package policy_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("Policy files", func(backend lab.Backend) {
	It("an ip-masq-agent ConfigMap works unchanged", func() {
		node := NewNode(backend)
		Expect(node.WriteFile(PolicyFile, `apiVersion: v1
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
		ExpectSources(Must(node.RunContainer("web", Pods(backend, `{}`))), map[string]string{
			"10.244.2.9": PodV4, "10.240.0.9": PodV4, "10.128.0.9": lab.NodeV4, "169.254.10.1": PodV4,
		})
	})

	DescribeTable("a wrapped policy decides", func(content string, sources map[string]string) {
		node := NewNode(backend)
		Expect(node.WriteFile(PolicyFile, content)).To(Succeed())
		ExpectSources(Must(node.RunContainer("web", Pods(backend, `{}`))), sources)
	},
		Entry("as ip-masq-agent would, in its ConfigMap with no list", `kind: ConfigMap
metadata: {name: ip-masq-agent}
data:
  config: "{masqLinkLocal: true, resyncInterval: 0s}"
  config-next: "nonMasqueradeCIDRs: [203.0.113.0/24]"`,
			map[string]string{"10.128.0.9": PodV4, "169.254.10.1": lab.NodeV4, ElsewhereV4: lab.NodeV4}),
		Entry("under a ConfigMap's only key", "kind: ConfigMap\ndata:\n  lan.yml: |\n    nonMasqueradeCIDRs: [10.240.0.0/16]\n",
			map[string]string{ExemptV4: PodV4, "10.128.0.9": lab.NodeV4}),
		Entry("in a chart resource's values", `kind: HelmChart
spec:
  valuesContent: |
    ipMasqAgent: {config: {nonMasqueradeCIDRs: [10.240.0.0/16]}}`,
			map[string]string{ExemptV4: PodV4, "10.128.0.9": lab.NodeV4}),
	)

	It("lists are joined, the last value wins, and hidden files and backups are skipped", func() {
		node := NewNode(backend)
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
		network := Pods(backend, `{"configPaths": ["/etc/cni/a", "/etc/cni/lone.yaml"], "nonMasqueradeCIDRs": ["10.0.0.0/16"]}`)
		ExpectSources(Must(node.RunContainer("web", network)), map[string]string{
			"10.0.0.9": PodV4, "10.1.0.9": PodV4, "10.2.0.9": PodV4, "10.5.0.9": PodV4,
			"10.3.0.9": lab.NodeV4, "10.4.0.9": lab.NodeV4, "10.6.0.9": lab.NodeV4, "169.254.10.1": lab.NodeV4,
		})
	})

	It("an edit reaches new containers, while running ones keep their policy and pass CHECK", func() {
		node, network := NewNode(backend), Pods(backend, `{}`)
		MountConfigMap(node, "first", ExemptingFile)
		web := Must(node.RunContainer("web", network))

		MountConfigMap(node, "second", "nonMasqueradeCIDRs: [203.0.113.0/24]\n")
		db := Must(node.RunContainer("db", network))
		ExpectSources(db, map[string]string{ExemptV4: lab.NodeV4, ElsewhereV4: db.V4()})
		ExpectExempting(web)
		Expect(web.Check(network)).To(Succeed())

		By("also when their rules are put back")
		Expect(node.Flush(backend)).To(Succeed())
		Must(node.RunContainer("cache", network))
		ExpectExempting(web)
	})

	DescribeTable("the last good policy stays in force, also after a reboot, when a file is", func(content string) {
		node, network := NewNode(backend), Pods(backend, `{"logFile": "/run/ip-masq.log"}`)
		Expect(node.WriteFile(PolicyFile, ExemptingFile)).To(Succeed())
		web := Must(node.RunContainer("web", network))
		Expect(web.Del(network)).To(Succeed())

		Expect(node.WriteFile(PolicyFile, content)).To(Succeed())
		db := Must(node.RunContainer("db", network))
		ExpectExempting(db)
		Expect(node.ReadFile("/run/ip-masq.log")).To(ContainSubstring(PolicyFile))
		Expect(node.Plugin(db.Call("STATUS", network)).Err()).To(Succeed())

		Expect(node.Reboot()).To(Succeed())
		ExpectExempting(Must(node.RunContainer("cache", network)))
	},
		Entry("emptied", ""),
		Entry("misspelt beyond recognition", "nonMasqCIDRs: [10.240.0.0/16, 'fd00:240::/32']"),
		Entry("cut short", "nonMasqueradeCIDRs: [10.240.0.0/16, fd00:2"),
	)

	It("with no good policy yet, ADD names file, line and value", func() {
		node, network := NewNode(backend), Pods(backend, `{}`)
		Expect(node.WriteFile(PolicyFile, "nonMasqueradeCIDRs:\n  - 10.240.0.0/16\n  - 10.1.2/8\n")).To(Succeed())
		web := StartWithout(node, "web", network)
		Expect(node.Plugin(web.Call("ADD", network))).To(FailWith(7, PolicyFile+":3", "10.1.2/8"))
		Expect(node.Plugin(web.Call("STATUS", network))).To(FailWith(0, PolicyFile))
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = Describe("validate with no argument", Label(lab.Nftables.Name), func() {
	It("checks the node's files, and finds an edit that the plugin refuses", func() {
		site := NewInstallSite(lab.Nftables, "10-pods.conflist", NetworkBeforeInstall(`{}`).JSON())
		site.HideMachinesConflists()
		Expect(site.WriteFile(ConfDir+"20-other.conflist", "{ not ours")).To(Succeed())
		site.MustInvoke("install")
		Expect(site.Tool("validate", "--strict")).To(And(HaveField("Code", 0),
			HaveField("Stdout", MatchRegexp(`^ok: `+site.Conflist+`: 2 ranges kept.*\nok: `+lab.PolicyDir+`: .*\n$`))))

		Expect(site.WriteFile(lab.PolicyDir+"/exempt.json", `{"nonMasqCIDRs": ["10.240.0.0/16"]}`)).To(Succeed())
		Expect(site.Tool("validate")).To(And(HaveField("Code", 1), HaveField("Stdout", MatchRegexp(`error: .*exempt.json:1: the unknown key "nonMasqCIDRs"`))))

		Expect(site.WriteFile(site.Conflist, `{"plugins": [{"type": "ip-masq"},]}`)).To(Succeed())
		Expect(site.Tool("validate").Stdout).To(ContainSubstring("10-pods.conflist:1: not valid JSON"))

		Expect(site.Sh("rm -r /etc/cni/*")).To(Succeed())
		Expect(site.Tool("validate")).To(And(HaveField("Code", 1), HaveField("Stderr", ContainSubstring("name the files to check"))))
	})
})
