package policy_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("policy", Label(lab.Nftables.Name), func() {
	It("shows what a new container gets, who lags, and the last good policy under a bad file", func() {
		node, network := NewNode(lab.Nftables), Pods(lab.Nftables, `{"masqueradeCIDRs": ["10.240.1.0/24"]}`)
		Expect(node.Tool("policy", "--json").Stdout).To(MatchJSON(`{"networks": []}`))
		Expect(node.WriteFile(PolicyFile, "{}")).To(Succeed())
		Must(node.RunContainer("old", network))
		Expect(node.WriteFile(PolicyFile, "# site\ndropInvalid: true\nnonMasqueradeCIDRs:\n- 10.240.0.0/16\n")).To(Succeed())
		showsTheEdit := And(
			MatchRegexp(`\nnonMasqueradeCIDRs +10.240.0.0/16 +%s:4\n`, PolicyFile), MatchRegexp(`\ndropInvalid +true +%s:2\n`, PolicyFile),
			MatchRegexp(`\nmasqueradeCIDRs +10.240.1.0/24 +conflist\n`), MatchRegexp(`\nsweep +true +default\n`))
		before := RulesAndRecords(node)
		Expect(node.Tool("policy", "pods").Stdout).To(And(showsTheEdit, ContainSubstring("1 attachment follows earlier policy files until you run ip-masq sync")))
		Expect(node.Tool("policy", "other").Err()).To(MatchError(ContainSubstring("those that have: pods")))
		Expect(RulesAndRecords(node)).To(Equal(before))

		Expect(node.Tool("sync").Err()).To(Succeed())
		type value struct {
			Key, Value, From, File string
			Line                   int
		}
		type networks []struct {
			Values []value
			Notes  []string
		}
		Expect(ToolJSON[struct{ Networks networks }](node, "policy").Networks).To(ConsistOf(And(
			HaveField("Values", ContainElement(value{"dropInvalid", "true", "file", PolicyFile, 2})), HaveField("Notes", BeEmpty()))))

		Expect(node.WriteFile(PolicyFile, "sweep: [")).To(Succeed())
		Expect(node.Tool("policy")).To(And(HaveField("Code", 1), HaveField("Stdout", And(showsTheEdit, ContainSubstring("Fault: "+PolicyFile)))))
		ExpectSources(Must(node.RunContainer("new", network)), map[string]string{ExemptV4: "10.244.1.3", "10.240.1.9": lab.NodeV4})
	})
})

var _ = OnEachBackend("explain --nomad", func(backend lab.Backend) {
	It("foretells what a listener sees of a wrapped allocation", func() {
		node := NewNode(backend)
		Expect(node.WriteFile(PolicyFile, "backend: "+backend.Setting+"\n"+ExemptingFile+
			"workloads: [{match: {NOMAD_JOB_ID: backup}, snat: [{to: "+lab.SpareV4+", destinations: [10.1.0.0/16]}]}]")).To(Succeed())
		type answer struct{ Network, Verdict, SeenAs string }
		foretell := func(own, to string) answer {
			return ToolJSON[answer](node, "explain", "--nomad", "--arg", "NOMAD_JOB_ID=backup", own, to)
		}
		Expect(foretell("172.26.64.5", "172.26.79.1")).To(Equal(answer{"nomad", "keep", "172.26.64.5"}))
		Expect(foretell("172.26.64.5", "169.254.7.7").Verdict).To(Equal("masquerade"))
		foretold := map[string]string{}
		for _, to := range []string{ExemptV4, ElsewhereV4, "10.1.0.9"} {
			foretold[to] = foretell(PodV4+"/24", to).SeenAs
		}

		WrapPlugins(node)
		allocation := Must(node.NewContainer("alloc")).Arg("NOMAD_JOB_ID", "backup")
		Expect(allocation.Add(NomadBridge())).To(Succeed())
		ExpectSources(allocation, foretold)
	})
})
