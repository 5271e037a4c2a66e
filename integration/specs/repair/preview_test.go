package repair_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

type affectedGroup struct {
	ContainerID, Name, Destination, SeenAs, Verdict, NewSeenAs string
	Connections                                                []struct{ Source string }
}

type changeReport struct {
	DryRun       bool
	Moved        []struct{ ContainerID string }
	Affected     []affectedGroup
	FlushedFlows int
	Changes      []struct{ Text, Diff string }
}

func (r changeReport) sources() (sources []string) {
	for _, group := range r.Affected {
		for _, c := range group.Connections {
			sources = append(sources, c.Source)
		}
	}
	return sources
}

// trackedUDP returns each tracked UDP flow's own source, by conntrack's tool.
func trackedUDP(node *lab.Node) (sources []string) {
	GinkgoHelper()
	dump := Must(node.Run("sh", "-ec", "conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6"))
	for _, m := range regexp.MustCompile(`(?m)^udp .*?src=([\d.]+|(\S+)) \S+ sport=(\d+)`).FindAllStringSubmatch(dump, -1) {
		if m[2] != "" {
			m[1] = "[" + m[1] + "]"
		}
		sources = append(sources, m[1]+":"+m[3])
	}
	return sources
}

var _ = OnEachBackend("sync --dry-run", func(backend lab.Backend) {
	It("changes nothing, and lists exactly what --flush-conntrack then restarts", func() {
		node := NewNode(backend)
		const logFile, service = "logFile: /run/ip-masq.log\n", "10.96.0.1"
		Expect(node.WriteFile(PolicyFile, logFile+"nonMasqueradeCIDRs: [10.240.0.0/16, 10.1.0.0/16, 'fd00:240::/32']")).To(Succeed())
		web, db := RunNamedPod(node, Pods(backend, "{}"), "c1", "shop", "web"), Must(node.RunContainer("db", Pods(backend, "{}")))
		Expect(Must(node.RunContainer("dead", Pods(backend, "{}"))).Kill()).To(Succeed())
		Expect(node.Sh("iptables -t nat -A PREROUTING -d " + service + " -j DNAT --to " + ExemptV4)).To(Succeed())
		type open struct {
			*lab.Conn
			seenAs string
		}
		seenAs := func(conn *lab.Conn) string { return Must(conn.Ask()).Source.Addr().String() }
		var flows []open
		for _, c := range []*lab.Container{web, db} {
			for _, to := range []string{ExemptV4, ExemptV4, ExemptV6, ElsewhereV4, ElsewhereV6, service, "10.1.0.9", "10.2.0.9", "10.3.0.9"} {
				conn := Must(c.Dial(lab.Flow{Protocol: lab.UDP, To: to}))
				DeferCleanup(conn.Close)
				flows = append(flows, open{conn, seenAs(conn)})
			}
		}
		Expect(node.WriteFile(PolicyFile, logFile+"nonMasqueradeCIDRs: [203.0.113.0/24, 10.1.0.0/16]\n"+
			"workloads: [{match: {K8S_POD_NAME: web}, snat: [{to: "+lab.SpareV4+", destinations: [10.2.0.0/16]}]}]")).To(Succeed())

		everything := func() string { return RulesAndRecords(node) + Must(node.ReadFile("/run/ip-masq.log")) }
		before, tracked := everything(), trackedUDP(node)
		preview := ToolJSON[changeReport](node, "sync", "--dry-run")
		Expect(node.Tool("sync", "--dry-run", "--flush-conntrack").Stdout).To(And(
			ContainSubstring("Would move 2 attachments"), MatchRegexp("Would remove .* of dead"),
			ContainSubstring("shop/web (c1) to %s: 3 seen as %s; new ones are masqueraded\n", ExemptV4, PodV4),
			ContainSubstring("shop/web (c1) to 10.2.0.9: 1 seen as %s; new ones are seen as %s\n", lab.NodeV4, lab.SpareV4)))
		Expect(everything()).To(Equal(before))
		Expect(trackedUDP(node)).To(ConsistOf(tracked))

		flush := ToolJSON[changeReport](node, "sync", "--flush-conntrack")
		Expect(flush).To(Equal(changeReport{Moved: preview.Moved, Affected: preview.Affected, FlushedFlows: 11}))
		left := trackedUDP(node)
		Expect(slices.DeleteFunc(tracked, func(source string) bool { return slices.Contains(left, source) })).To(ConsistOf(preview.sources()))
		var changed []string
		for _, flow := range flows {
			if seenAs(flow.Conn) != flow.seenAs {
				changed = append(changed, flow.LocalAddr().String())
			}
		}
		Expect(changed).To(ConsistOf(preview.sources()))
	})

	It("tells of drift without repairing it, and a real sync warns of what it listed", func() {
		node := NewNode(backend)
		Expect(node.WriteFile(PolicyFile, ExemptingFile)).To(Succeed())
		web := Must(node.RunContainer("web", Pods(backend, "{}")))
		OpenFlow(web, lab.Flow{To: ElsewhereV4})
		Expect(node.WriteFile(PolicyFile, SwappedFile)).To(Succeed())
		Expect(node.Flush(backend)).To(Succeed())
		line := fmt.Sprintf("  web to %s: 1 seen as %s; new ones are seen as %s\n", ElsewhereV4, lab.NodeV4, PodV4)
		before := RulesAndRecords(node)
		Expect(node.Tool("sync", "--dry-run").Stdout).To(And(ContainSubstring("Would repair"), ContainSubstring(line)))
		Expect(RulesAndRecords(node)).To(Equal(before))

		Expect(node.Tool("sync")).To(And(HaveField("Code", 0), HaveField("Stderr", And(HavePrefix("warning:"), HaveSuffix(line)))))
		Expect(node.Tool("sync").Stderr).To(BeEmpty())
		Expect(node.Tool("sync", "--dry-run").Stdout).To(ContainSubstring(line))
	})
})

var _ = Describe("sync --dry-run", Label(lab.Nftables.Name), func() {
	It("counts no closed connection as open, but still names its destination", func() {
		node := NewNode(lab.Nftables)
		Expect(node.WriteFile(PolicyFile, ExemptingFile)).To(Succeed())
		web := Must(node.RunContainer("web", Pods(lab.Nftables, "{}")))
		Expect(node.Sysctl("netfilter/nf_conntrack_tcp_timeout_close", "600")).To(Succeed())
		OpenFlow(web, lab.Flow{To: ElsewhereV4})
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4), "a connection that ends with a reset")
		ended := Must(web.Dial(lab.Flow{To: ExemptV4}))
		Expect(ended.Conn.(*net.TCPConn).CloseWrite()).To(Succeed())
		Expect(io.ReadAll(ended)).Error().NotTo(HaveOccurred(), "one that both ends finish")
		DeferCleanup(ended.Close)
		Expect(node.WriteFile(PolicyFile, SwappedFile)).To(Succeed())
		Expect(node.Tool("sync", "--dry-run").Stdout).To(And(
			ContainSubstring("Open ones (1) keep theirs"),
			ContainSubstring("web to %s: 2 seen as %s; new ones are seen as %s (1 open, 1 closed)\n", ElsewhereV4, lab.NodeV4, PodV4),
			ContainSubstring("web to %s: 1 seen as %s; new ones are masqueraded (0 open, 1 closed)\n", ExemptV4, PodV4)))
	})
})

var _ = OnEachBackend("install --dry-run", func(backend lab.Backend) {
	It("names the destinations that the network's own masquerader spares and the policy does not", func() {
		const spared, service = "100.96.0.9", "10.96.0.1"
		stock := NetworkBeforeInstall(`{}`)
		site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
		Expect(site.Sh(`nft 'add table ip theirs
			add set ip theirs pools { type ipv4_addr; flags interval; elements = { 100.96.0.0/11, 10.244.0.0/16 }; }
			add chain ip theirs in { type nat hook prerouting priority -100; }
			add rule ip theirs in ip daddr ` + service + ` dnat to ` + spared + `
			add chain ip theirs out { type nat hook postrouting priority 100; }
			add rule ip theirs out ip saddr @pools ip daddr != @pools masquerade'`)).To(Succeed())
		Expect(site.WriteFile(lab.PolicyDir+"/team.yaml", "masquerade: true\nworkloads: [{match: {K8S_POD_NAME: db}, nonMasqueradeCIDRs: [100.96.0.0/11]}]")).To(Succeed())
		web, db := RunNamedPod(site.Node, stock, "c1", "shop", "web"), RunNamedPod(site.Node, stock, "c2", "shop", "db")
		for _, to := range []string{spared, service, ExemptV4, ElsewhereV4} {
			OpenFlow(web, lab.Flow{To: to})
		}
		OpenFlow(db, lab.Flow{To: spared})
		report := func(command string, flags ...string) (r changeReport) {
			GinkgoHelper()
			Expect(json.Unmarshal([]byte(site.MustInvoke(command, append(flags, "--json")...)), &r)).To(Succeed())
			return r
		}

		before := site.State()
		preview := report("install", "--dry-run")
		Expect(preview.DryRun).To(BeTrue())
		Expect(preview.Changes).To(ContainElement(HaveField("Diff", ContainSubstring(`"ip-masq"`))))
		Expect(preview.Affected).To(HaveExactElements(
			And(HaveField("Destination", ExemptV4), HaveField("SeenAs", lab.NodeV4), HaveField("NewSeenAs", PodV4)),
			And(HaveField("Destination", spared), HaveField("Name", "web"), HaveField("Verdict", "masquerade"), HaveField("Connections", HaveLen(2)))))
		line := "shop/web (c1) to " + spared + ": 2 seen as " + PodV4 + "; new ones are masqueraded\n"
		Expect(site.Invoke("install", "--dry-run").Stdout).To(ContainSubstring(line))
		Expect(site.State()).To(Equal(before))

		Expect(site.Invoke("install")).To(And(HaveField("Code", 0), HaveField("Stderr", And(ContainSubstring("warning: New connections"), ContainSubstring(line)))))
		ExpectSources(web, map[string]string{spared: lab.NodeV4, service: lab.NodeV4, ExemptV4: PodV4, ElsewhereV4: lab.NodeV4})
		Expect(db.SeenBy(spared)).To(Equal(db.V4()))

		Expect(report("install").Changes).To(BeEmpty())
		Expect(report("uninstall", "--force").Changes).To(ContainElement(HaveField("Diff", ContainSubstring(`"ip-masq"`))))
		Expect(site.WriteFile(site.Conflist, "{")).To(Succeed())
		Expect(site.Invoke("install", "--json")).To(And(HaveField("Code", 1), HaveField("Stdout", MatchRegexp(`"error": ".*10-pods.conflist`))))
	})
})
