//go:build e2e

package e2e_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const chartDir = "deploy/helm/ip-masq"

// These need no cluster, and run no program that does more than read files.
var _ = Describe("the chart", Label("kubernetes", "chart"), func() {
	try := func(program string, args ...string) (string, error) {
		cmd := exec.Command(program, args...)
		cmd.Dir = harness.ProjectPath(".")
		cmd.Env = append(os.Environ(), "HELM=.cache/conda/bin/helm", "HOME="+GinkgoT().TempDir(), "KUBECONFIG=/dev/null")
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	run := func(program string, args ...string) string {
		GinkgoHelper()
		out, err := try(program, args...)
		Expect(err).NotTo(HaveOccurred(), out)
		return out
	}
	helm := func() string { return harness.ProjectPath(".cache/conda/bin/helm") }
	render := func(flags ...string) string {
		GinkgoHelper()
		return run(helm(), append([]string{"template", "ip-masq", chartDir}, flags...)...)
	}
	save := func(text string) string {
		GinkgoHelper()
		path := filepath.Join(GinkgoT().TempDir(), "saved.yaml")
		Expect(os.WriteFile(path, []byte(text), 0o600)).To(Succeed())
		return path
	}

	It("agrees with deploy/kubernetes, and with the program's version", func() {
		dir := GinkgoT().TempDir()
		run("scripts/generate-manifests", dir)
		for _, file := range []string{"daemonset.yaml", "leases.yaml", "rbac.yaml", "status.yaml"} {
			run("diff", "-u", "--label=run make manifests", "deploy/kubernetes/"+file, filepath.Join(dir, file))
		}
		version := regexp.MustCompile(`VERSION \?= (\S+)`).FindStringSubmatch(harness.ProjectFile("Makefile"))[1]
		Expect(harness.ProjectFile(chartDir + "/Chart.yaml")).To(ContainSubstring("\nversion: %[1]s\nappVersion: %[1]s\n", version))
		run(helm(), "lint", "--strict", chartDir)
	})

	It("has no default policy, and a sample ConfigMap that is valid", func() {
		Expect(render()).NotTo(Or(ContainSubstring("--default-policy"), ContainSubstring("kind: ConfigMap")))
		Expect(run("bin/ip-masq", "validate", "--strict", "deploy/kubernetes/configmap.yaml")).To(ContainSubstring("0 ranges kept"))
	})

	It("leaves out the status and its rights if told to", func() {
		mentions := []any{ContainSubstring("ipmasqnodes"), ContainSubstring("configmaps"), ContainSubstring("--policy-namespace")}
		Expect(strings.Split(render(), "\n")).To(ContainElements(mentions...))
		Expect(render("--set=nodeStatus=false")).NotTo(MatchRegexp("ipmasqnodes|configmaps|--policy-namespace"))
	})

	It("has validate run for a config, unless told not to, and holds that policy once", func() {
		const config = "--set=config=nonMasqueradeCIDRs: 10.1.0.0/16"
		Expect(render(config)).To(ContainSubstring("args: [validate, /config]"))
		Expect(render(config, "--set=skipValidation=true")).NotTo(ContainSubstring("validate"))
		Expect(run("bin/ip-masq", "validate", "--strict", save(render(config)))).To(ContainSubstring("1 range kept"))
	})

	DescribeTable("refuses a wrong value by name", func(value, name string) {
		out, err := try(helm(), "template", chartDir, "--set", value)
		Expect(err).To(HaveOccurred())
		Expect(out).To(And(ContainSubstring("schema"), ContainSubstring(name)))
	},
		Entry("a setting outside config", "nonMasqueradeCIDRs={rfc1918}", "nonMasqueradeCIDRs"),
		Entry("a list for config", "config={rfc1918}", "config"),
		Entry("a relative path", "logFlows=flows.log", "logFlows"),
		Entry("a taint with its effect", "startupTaint.key=a:NoSchedule", "key"),
		Entry("the control plane's namespace for the Leases", "leaseNamespace=kube-system", "leaseNamespace"),
		Entry("a word for a switch", "uninstall=no", "uninstall"))

	DescribeTable("has a policy that validate reads, among the values and rendered", func(config string) {
		values := save("allowTrace: true\nconfig:" + config)
		for _, file := range []string{values, save(render("--values", values))} {
			out, err := try("bin/ip-masq", "validate", file)
			Expect(err).To(HaveOccurred())
			Expect(out).To(ContainSubstring(`"10.0.0.0/33"`))
		}
	},
		Entry("as a map", "\n  nonMasqueradeCIDRs: [10.0.0.0/33]\n"),
		Entry("as text", " |\n  # {{ kept }}\n  nonMasqueradeCIDRs: [10.0.0.0/33]\n"))

	It("adds a PodMonitor with the port that it names, and alert rules that pass their tests", func() {
		Expect(render()).NotTo(Or(ContainSubstring("monitoring.coreos.com"), ContainSubstring("containerPort")))
		Expect(render("--set", "metrics.podMonitor.enabled=true")).To(And(
			ContainSubstring("kind: PodMonitor"), ContainSubstring("- port: metrics"), MatchRegexp(`- name: metrics\s+containerPort: 9641`)))

		_, rules, _ := strings.Cut(render("--set", "metrics.alerts.enabled=true", "--show-only", "templates/monitoring.yaml"), "\nspec:\n")
		Expect(run("promtool", "check", "rules", save(rules))).To(ContainSubstring("6 rules found"))
		Expect(run("promtool", "test", "rules", "deploy/helm/alerts_test.yaml")).To(ContainSubstring("SUCCESS"))
	})
})
