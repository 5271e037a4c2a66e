package hosts_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("The commands, with hosts:", onNftables, Ordered, func() {
	const conflist = "/etc/cni/net.d/10-pods.conflist"
	var (
		s      *site
		client *lab.Container
		addr   string
	)
	BeforeAll(func() {
		s = newSite(byName + "flowLog: /run/flows.jsonl")
		Expect(s.HideInstallations()).To(Succeed())
		Expect(s.WriteFile(conflist, s.pods.Without("ip-masq").JSON())).To(Succeed())
	})
	run := func(args ...string) string {
		GinkgoHelper()
		result := s.Tool(args...)
		Expect(result.Err()).To(Succeed())
		return result.Stdout + result.Stderr
	}

	It("install and doctor say that sync --watch is missing, until it runs", func() {
		Expect(run("install", "--bin-dir", "/opt/cni/bin")).To(ContainSubstring("sync --watch"))
		ExpectComplaint(s.Node, "warning", "hosts", "is not running")
		client = s.run("client")
		ExpectComplaint(s.Node, "fault", "hosts", "is not running")
		Expect(s.metrics()).To(ContainSubstring("\nip_masq_hosts_watcher_up 0\n"))
		s.watch()
		Eventually(s.metrics, "1m").Should(ContainSubstring("\nip_masq_hosts_watcher_up 1\n"))
		Expect(run("install", "--bin-dir", "/opt/cni/bin")).NotTo(ContainSubstring("sync --watch"))
		Expect(Diagnose(s.Node)).To(And(ContainElement(BeFinding("ok", "hosts", "1 container")), Not(ContainElement(HaveField("Level", "fault")))))
	})

	It("policy and validate show the names", func() {
		Expect(run("policy")).To(ContainSubstring(`hosts: ["*.api.partner.example", sftp.partner.example]`))
		Expect(run("validate")).NotTo(ContainSubstring("warning"))
	})

	It("explain and trace take a name", func() {
		Expect(run("explain", "client", wild+":22")).To(And(ContainSubstring("Seen as:    "+lab.SpareV4), ContainSubstring("has not looked")))
		Expect(s.Tool("trace", "client", wild).Err()).To(MatchError(ContainSubstring("has not looked")))
		Expect(s.Tool("explain", "client", "other.example").Err()).To(MatchError(ContainSubstring("hosts does not list")))

		for _, protocol := range []string{lab.UDP, lab.TCP} {
			Expect(run("trace", "client", upstreamV4+":53", "--protocol", protocol)).To(ContainSubstring("would reach the container"), "whose reply is queued")
		}

		addr = lookUp(client, upstream(wild))
		for _, to := range []string{addr + ":22", "EU.api.partner.example.:22"} {
			Expect(run("explain", "client", to)).To(And(ContainSubstring("to "+addr+":22"), ContainSubstring("Seen as:    "+lab.SpareV4), ContainSubstring("hosts has "+wild)))
			Expect(run("trace", "client", to)).To(And(ContainSubstring("Seen as:  "+lab.SpareV4), ContainSubstring("agrees")))
		}
	})

	It("flows and the flow log show the name", func() {
		Eventually(s.watcher.Output).Should(ContainSubstring("keeping the flow log"))
		follower := FollowFlowsOn(s.Node)
		source := OpenFlow(client, lab.Flow{To: addr})
		Expect(run("flows", source)).To(MatchRegexp(`(?s)HOST.* snat +%s`, wild))
		Eventually(follower.Output).Should(ContainSubstring(`host="` + wild + `"`))
		Eventually(s.ReadFile).WithArguments("/run/flows.jsonl").Should(MatchRegexp(`%s.*"host":"%s"`, source, wild))
		Expect(run("sync", "--dry-run")).NotTo(ContainSubstring("New connections"))
	})

	It("an ADD on iptables is refused", func() {
		other := Must(s.NewContainer("old")).Arg("K8S_POD_NAME", "client-old")
		Expect(other.Add(OtherPods(lab.NFT, "{}"))).To(MatchError(ContainSubstring("an snat entry with hosts cannot work on this node: it needs the nftables back end")))
	})

	It("uninstall leaves nothing", func() {
		s.watcher.Kill()
		run("uninstall", "--force")
		Expect(s.Leftovers()).To(BeEmpty())
		Expect(s.Glob(lab.DataDir + "/learnt")).To(BeEmpty())
	})
})
