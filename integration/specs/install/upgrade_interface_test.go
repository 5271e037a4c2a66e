package install_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"syscall"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// completions returns the words that a shell would offer after args.
func completions(node *lab.Node, args ...string) []string {
	GinkgoHelper()
	out := Must(node.Run(append([]string{node.Binary, "__complete"}, args...)...))
	return regexp.MustCompile(`(?m)^[-\w]+`).FindAllString(out, -1)
}

// commandLine returns each "COMMAND", "COMMAND FLAG" and "COMMAND alias NAME".
func commandLine(node *lab.Node) []string {
	GinkgoHelper()
	words := completions(node, "-")
	for _, command := range completions(node, "") {
		words = append(words, command)
		for _, flag := range completions(node, command, "-") {
			words = append(words, command+" "+flag)
		}
		_, aliases, _ := strings.Cut(node.Tool(command, "--help").Stdout, "Aliases:\n")
		aliases, _, _ = strings.Cut(aliases, "\n")
		for _, alias := range regexp.MustCompile(`\w+`).FindAllString(aliases, -1) {
			words = append(words, command+" alias "+alias)
		}
	}
	return words
}

// jsonFields adds the path and the type of each value within value to fields.
func jsonFields(fields map[string]bool, path string, value any) {
	fields[fmt.Sprintf("%s %T", path, value)] = true
	switch value := value.(type) {
	case map[string]any:
		for key, member := range value {
			jsonFields(fields, path+"."+key, member)
		}
	case []any:
		for _, item := range value {
			jsonFields(fields, path+"[]", item)
		}
	}
}

// reportedFields puts the node in a state that brings out the optional fields,
// and returns the fields and the exit status of each command that prints JSON.
func reportedFields(node *lab.Node, release string) []string {
	GinkgoHelper()
	fields := map[string]bool{}
	note := func(command string, result lab.Result) {
		GinkgoHelper()
		var report any
		Expect(json.NewDecoder(strings.NewReader(result.Stdout)).Decode(&report)).To(Succeed(), "%s: %+v", command, result)
		jsonFields(fields, command+" ", report)
	}
	run := func(args ...string) {
		GinkgoHelper()
		result := node.Tool(append(args, "--json")...)
		note(args[0], result)
		fields[fmt.Sprintf("%s exits %d", strings.Join(args, " "), result.Code)] = true
	}

	network := Publishing(lab.Nftables, "iptables", `{}`)
	Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", network.JSON())).To(Succeed())
	Expect(node.WriteFile(PolicyFile, strings.Replace(policyEdition(1), "allowRequests: {", "allowRequests: {masqueradeCIDRs: [10.51.0.0/16], ", 1))).To(Succeed())
	web := Must(node.NewContainer("web")).Arg("K8S_POD_NAMESPACE", "billing").Arg("K8S_POD_NAME", "web-0").
		Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "10.50.0.0/24").Arg("IP_MASQ_MASQUERADE_CIDRS", "10.51.0.0/24").Arg("IP_MASQ_SNAT_TO", lab.SpareV4)
	Expect(web.Add(network)).To(Succeed())
	Expect(Serve(node, "dead", 443, network).Kill()).To(Succeed())

	follower := FollowFlowsOn(node, "--json")
	OpenFlow(web, lab.Flow{To: ElsewhereV4})
	Eventually(follower.Output).Should(ContainSubstring(ElsewhereV4))
	Expect(follower.Signal(syscall.SIGTERM)).To(Succeed())
	note("flows --follow", follower.Wait())

	run("version")
	run("list")
	run("flows")
	run("explain", "web", "172.20.5.9:443")
	run("gc", "--dry-run")
	// 0.1.0 lacks these commands, or their JSON.
	if release != "0.1.0" {
		run("policy", "pods")
		run("trace", "web", "172.20.5.9:443")
		Expect(node.WriteFile("/run/net.d/10-new.conflist", OtherPods(lab.Nftables, `{}`).Without("ip-masq").JSON())).To(Succeed())
		run("install", "--conflist", "/run/net.d/10-new.conflist", "--bin-dir", "/run/bin")
		run("uninstall", "--conflist", "/run/net.d/10-new.conflist", "--bin-dir", "/run/bin", "--dry-run")
	}
	Expect(node.WriteFile("/run/odd.yaml", "nonMasqueradeCIDRs: [10.1.2.3/8]\n")).To(Succeed())
	Expect(node.WriteFile("/run/bad.yaml", "nonMasqueradeCIDRs: [10.1.2/8]\n")).To(Succeed())
	run("validate", "/etc/cni/net.d/10-pods.conflist", "/run/odd.yaml", "/run/bad.yaml")

	Expect(node.Sh("nft delete table inet cni_ip_masq")).To(Succeed())
	Expect(node.WriteFile(PolicyFile, policyEdition(2))).To(Succeed())
	run("explain", "web", ElsewhereV4)
	run("doctor")
	run("sync", "--flush-conntrack")

	Expect(node.WriteFile(PolicyFile, "sweep: [")).To(Succeed())
	run("sync")
	return slices.Sorted(maps.Keys(fields))
}

// metricNames returns each metric's "NAME TYPE", and each "NAME label LABEL".
func metricNames(node *lab.Node) []string {
	GinkgoHelper()
	OpenFlow(Must(node.RunContainer("web", Pods(lab.Nftables, Exempting))), lab.Flow{To: ElsewhereV4})
	var names []string
	for line := range strings.Lines(Must(node.Run(node.Binary, "metrics"))) {
		if typed, found := strings.CutPrefix(line, "# TYPE "); found {
			names = append(names, strings.TrimSpace(typed))
		}
		name, labels, _ := strings.Cut(line, "{")
		for _, label := range regexp.MustCompile(`(\w+)="`).FindAllStringSubmatch(labels, -1) {
			names = append(names, name+" label "+label[1])
		}
	}
	return names
}

func init() {
	for _, release := range releases {
		Describe("An upgrade from "+release+" keeps", Label(lab.Nftables.Name), func() { interfaceSpecs(release) })
	}
}

func interfaceSpecs(release string) {
	// compare returns what list finds of the released binary, all of which the new must have.
	compare := func(list func(*lab.Node) []string) []string {
		GinkgoHelper()
		old, upgraded := NewNode(lab.Nftables), NewNode(lab.Nftables)
		UseRelease(old, release)
		UseRelease(upgraded, release)()
		released, current := list(old), list(upgraded)
		lost := slices.DeleteFunc(slices.Clone(released), func(item string) bool { return slices.Contains(current, item) })
		Expect(lost).To(BeEmpty(), "the new binary has:\n%s", strings.Join(current, "\n"))
		return released
	}

	It("every command, alias and flag", func() {
		Expect(compare(commandLine)).To(ContainElements("--data-dir", "gc", "gc --dry-run", "explain -p", "list alias ls"))
	})

	It("every JSON field with its type, and the exit status", func() {
		fields := compare(func(node *lab.Node) []string { return reportedFields(node, release) })
		Expect(fields).To(ContainElements(
			"list .attachments[].reason string", "list .attachments[].policy.request.snatTo[] string",
			"explain .sourcePorts[].first float64", "explain .drift[] string", "flows .flows[].namespace string",
			"validate .files[].error.remedy string", "validate .files[].warnings[].line float64", "doctor .findings[].remedy string",
			"gc .findings[].addresses[] string", "sync .moved[].ifName string", "sync .repaired[].place string", "sync .swept[].reason string",
			"sync .faults[] string", "flows --follow .event string"))

		old := NewNode(lab.Nftables)
		UseRelease(old, release)
		for _, word := range commandLine(old) {
			if command, found := strings.CutSuffix(word, " --json"); found {
				Expect(fields).To(ContainElement(HavePrefix(command+" .")), "%s prints JSON, and is not compared", command)
			}
		}
	})

	It("every metric with its type and labels", func() {
		Expect(compare(metricNames)).To(ContainElements("ip_masq_sweep_removals_total counter", "ip_masq_flows label verdict"))
	})
}
