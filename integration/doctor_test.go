package integration_test

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

type diagnosis struct{ Level, Check, Message, Remedy string }

// diagnose returns all of doctor's findings, having checked its exit status.
func diagnose(node *lab.Node) []diagnosis {
	GinkgoHelper()
	result := node.Tool("doctor", "--json")
	var report struct{ Findings []diagnosis }
	Expect(result.Stderr).To(BeEmpty())
	Expect(json.Unmarshal([]byte(result.Stdout), &report)).To(Succeed())
	faulty := slices.ContainsFunc(report.Findings, func(d diagnosis) bool { return d.Level == "fault" })
	Expect(result.Code).To(Equal(map[bool]int{true: 1}[faulty]), result.Stdout)
	return report.Findings
}

func complaints(node *lab.Node) []diagnosis {
	GinkgoHelper()
	return slices.DeleteFunc(diagnose(node), func(d diagnosis) bool { return d.Level == "ok" })
}

// expectComplaint returns the one finding of that level and check with those words.
func expectComplaint(node *lab.Node, level, check, words string) diagnosis {
	GinkgoHelper()
	all := diagnose(node)
	var found diagnosis
	Expect(all).To(ContainElement(And(HaveField("Level", level), HaveField("Check", check), HaveField("Message", ContainSubstring(words))), &found))
	return found
}

// pasteRemedy runs a remedy in a shell, as an operator would. The editor there
// replaces the content of its file with edited.
func pasteRemedy(node *lab.Node, d diagnosis, edited string) {
	GinkgoHelper()
	Expect(d.Remedy).NotTo(BeEmpty())
	Expect(node.WriteFile("/run/editor", "#!/bin/sh\nfor file; do :; done\nprintf %s \"$EDITED\" >\"$file\"\n")).To(Succeed())
	path := strings.Join(append([]string{filepath.Dir(node.Binary)}, node.Path...), ":")
	Expect(node.Exec(lab.Command{
		Args: []string{"sh", "-ec", d.Remedy}, Env: []string{"PATH=" + path, "EDITOR=/run/editor", "EDITED=" + edited},
	}).Err()).To(Succeed())
}

// expectCure proves that doctor has a finding, and none once its remedy has run.
func expectCure(node *lab.Node, level, check, words string) {
	GinkgoHelper()
	pasteRemedy(node, expectComplaint(node, level, check, words), "")
	Expect(complaints(node)).To(BeEmpty())
}

var _ = onEachBackend("doctor", func(backend lab.Backend) {
	var node *lab.Node
	var web *lab.Container
	BeforeEach(func() {
		node = newNode(backend)
		web = must(node.RunContainer("web", pods(backend, exempting)))
	})

	It("finds nothing on a sound node, and changes nothing on a sick one", func() {
		Expect(complaints(node)).To(BeEmpty())
		Expect(must(node.RunContainer("gone", pods(backend, exempting))).Kill()).To(Succeed())
		Expect(node.WriteFile(policyFile, "sweep: [")).To(Succeed())
		Expect(node.Sh("iptables -t nat -I POSTROUTING -j MASQUERADE")).To(Succeed())
		before := rulesAndRecords(node)
		Expect(len(complaints(node))).To(BeNumerically(">=", 3))
		Expect(rulesAndRecords(node)).To(Equal(before))
	})

	It("mends drift", func() {
		Expect(node.Sh("iptables -t nat -F; ip6tables -t nat -F; nft flush ruleset")).To(Succeed())
		Expect(web.SeenBy(elsewhereV4)).To(Equal(podV4))
		found := complaints(node)
		Expect(found).To(HaveEach(And(HaveField("Level", "fault"), HaveField("Check", "drift"))))
		pasteRemedy(node, found[0], "")
		Expect(complaints(node)).To(BeEmpty())
		expectExempting(web)
	})

	DescribeTable("names a masquerader that our exemptions beat", func(author, rules string) {
		Expect(node.Sh(rules)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed()) // puts our last jump behind them
		Expect(web.SeenBy(exemptV4)).To(Equal(podV4))
		found := expectComplaint(node, "warning", "masqueraders", author+" (")
		Expect(found.Message).To(ContainSubstring("our exemptions win"))
		pasteRemedy(node, found, "")
		Expect(complaints(node)).To(BeEmpty())
		expectExempting(web)
	},
		Entry("a catch-all", "a catch-all", `iptables -t nat -A POSTROUTING -m comment --comment "it's \"ours\"; \$(false)" -j MASQUERADE`),
		Entry("flannel", "flannel", `iptables -t nat -N FLANNEL-POSTRTG
			iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE
			iptables -t nat -A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG`),
		Entry("ip-masq-agent", "ip-masq-agent", `iptables -t nat -N IP-MASQ-AGENT
			iptables -t nat -A IP-MASQ-AGENT -j MASQUERADE
			iptables -t nat -A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT`),
		Entry("Docker", "Docker", `iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -o docker0 -j MASQUERADE`),
	)

	It("does not blame rules that cover no container", func() {
		Expect(node.Sh(`
			iptables -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
			iptables -t nat -A POSTROUTING -o docker0 -m addrtype --src-type LOCAL -j MASQUERADE
			iptables -t nat -A POSTROUTING ! -s 10.244.0.0/16 -j MASQUERADE
			iptables -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE`)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(complaints(node)).To(BeEmpty())
		expectComplaint(node, "ok", "masqueraders", "Docker (")
	})

	It("finds an nftables rule that beats ours", func() {
		Expect(node.Sh(`nft 'add table inet rival; add chain inet rival out { type nat hook postrouting priority 50; }; add rule inet rival out meta nfproto ipv4 masquerade'`)).To(Succeed())
		Expect(web.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
		expectCure(node, "fault", "masqueraders", "priority 50) beats our exemptions")
		expectExempting(web)
	})

	It("finds an ACCEPT in another table that our masquerade overrides", func() {
		const tunnel = "10.77.0.9"
		Expect(node.Sh(`nft 'add table ip vpn; add chain ip vpn out { type nat hook postrouting priority 90; }; add rule ip vpn out ip daddr 10.77.0.0/16 accept'`)).To(Succeed())
		Expect(web.SeenBy(tunnel)).To(Equal(lab.NodeV4))
		expectCure(node, "warning", "accept", "spares 10.77.0.0/16 from NAT")
		Expect(web.SeenBy(tunnel)).To(Equal(podV4))
	})
})

var _ = onBackends([]lab.Backend{lab.NFT, lab.Legacy}, "doctor", func(backend lab.Backend) {
	var node *lab.Node
	var web *lab.Container
	BeforeEach(func() {
		node = newNode(backend)
		web = must(node.RunContainer("web", pods(backend, exempting)))
	})

	It("finds a rule that was put ahead of our jump", func() {
		Expect(node.Sh("iptables -t nat -I POSTROUTING -j MASQUERADE")).To(Succeed())
		Expect(web.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
		pasteRemedy(node, expectComplaint(node, "fault", "masqueraders", "ahead of our jump"), "")
		Expect(complaints(node)).To(ConsistOf(HaveField("Message", ContainSubstring("our exemptions win"))))
		expectExempting(web)
	})

	It("finds a masquerader in the other variant's table", needsRealIptables, func() {
		other := map[lab.Backend]string{lab.NFT: "iptables-legacy", lab.Legacy: "iptables-nft"}[backend]
		Expect(node.Sh(other + " -t nat -A POSTROUTING -j MASQUERADE")).To(Succeed())
		Expect(web.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
		expectCure(node, "fault", "masqueraders", "is in another NAT table")
		expectExempting(web)
	})

	It("lets an ACCEPT in our own table be, since it holds", func() {
		Expect(node.Sh("iptables -t nat -I POSTROUTING 2 -d 10.77.0.0/16 -j ACCEPT")).To(Succeed())
		Expect(web.SeenBy("10.77.0.9")).To(Equal(podV4))
		Expect(complaints(node)).To(BeEmpty())
	})
})

var _ = Describe("doctor", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	network := pods(lab.Nftables, exempting)
	BeforeEach(func() { node = newNode(lab.Nftables) })

	It("leaves an unused node as it was", func() {
		before := must(node.Rules())
		Expect(complaints(node)).To(BeEmpty())
		Expect(node.Rules()).To(Equal(before))
		Expect(node.Glob("/var/lib/cni/*")).To(BeEmpty())
	})

	It("prints each remedy under its finding, for the dataDir in use", func() {
		const dir = "/var/lib/cni/it's here"
		web := must(node.RunContainer("web", pods(lab.Nftables, `{"dataDir": "`+dir+`"}`)))
		Expect(node.Sh("nft flush ruleset")).To(Succeed())
		_, after, _ := strings.Cut(node.Tool("doctor", "--data-dir", dir).Stdout, "\nfault    drift ")
		pasteRemedy(node, diagnosis{Remedy: strings.Split(after, "\n")[1]}, "")
		Expect(web.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
	})

	DescribeTable("turns forwarding back on", func(setting, family string) {
		web := must(node.RunContainer("web", network))
		Expect(node.Sysctl(setting, "0")).To(Succeed())
		expectCure(node, "warning", "forwarding", family+" forwarding is off")
		expectExempting(web)
	}, Entry(nil, "ipv4/ip_forward", "IPv4"), Entry(nil, "ipv6/conf/all/forwarding", "IPv6"))

	It("sees that conntrack is nearly full", func() {
		must(node.RunContainer("web", network))
		// The real limit is the whole machine's, so files stand in for both figures.
		Expect(node.Sh(`cd /proc/sys/net/netfilter
			echo 900 >/run/count; mount --bind /run/count nf_conntrack_count
			echo 1000 >/run/max; mount --bind /run/max nf_conntrack_max`)).To(Succeed())
		expectCure(node, "warning", "conntrack", "900 of 1000 entries")
		Expect(node.ReadFile("/run/max")).To(Equal("2000\n"))
	})

	DescribeTable("opens a policy file that needs an edit", func(content, level, words string) {
		Expect(node.WriteFile(policyFile, "masqueradeCIDRs: [10.240.1.0/24]")).To(Succeed())
		web := must(node.RunContainer("web", network))
		Expect(node.WriteFile(policyFile, content)).To(Succeed())
		pasteRemedy(node, expectComplaint(node, level, "policy", words), "nonMasqueradeCIDRs: [203.0.113.0/24]")
		Expect(complaints(node)).To(BeEmpty())
		Expect(web.SeenBy(elsewhereV4)).To(Equal(podV4))
	},
		Entry("a bad one", "\nmasquerade: perhaps", "fault", `policy.yaml:2: invalid masquerade "perhaps"`),
		Entry("an emptied one", "", "fault", "suddenly empty"),
		Entry("one with a warning", "masqueradeCIDRs: [10.240.1.1/24]", "warning", "has host bits set"),
	)

	It("opens the conflist for a warning about it", func() {
		const conflist = "/etc/cni/net.d/10 pods.conflist"
		odd := pods(lab.Nftables, `{"colour": "red"}`)
		Expect(node.WriteFile(conflist, odd.JSON())).To(Succeed())
		must(node.RunContainer("web", odd))
		pasteRemedy(node, expectComplaint(node, "warning", "policy", `conflist: unknown key "colour"`), network.JSON())
		must(node.RunContainer("next", must(lab.ParseNetwork([]byte(must(node.ReadFile(conflist)))))))
		Expect(complaints(node)).To(BeEmpty())
	})

	It("makes a folder that configPaths names", func() {
		must(node.RunContainer("web", pods(lab.Nftables, `{"configPaths": ["/etc/cni/team.d"]}`)))
		expectCure(node, "warning", "policy", "does not exist")
		Expect(node.Sh("test -d /etc/cni/team.d")).To(Succeed())
	})

	It("applies a policy that was edited but not synced", func() {
		web := must(node.RunContainer("web", network))
		Expect(node.WriteFile(policyFile, "nonMasqueradeCIDRs: [203.0.113.0/24]")).To(Succeed())
		expectCure(node, "warning", "policy", "1 container on an older policy")
		Expect(web.SeenBy(elsewhereV4)).To(Equal(podV4))
	})

	It("clears a damaged record", func() {
		web := must(node.RunContainer("web", network))
		Expect(node.WriteFile(recordOf(node, web), "{")).To(Succeed())
		expectCure(node, "warning", "drift", "it is damaged")
		expectExempting(web)
	})

	It("removes a dead container's rules", func() {
		Expect(must(node.RunContainer("gone", network)).Kill()).To(Succeed())
		expectCure(node, "warning", "stale", "dead containers have left")
		Expect(node.Leftovers()).To(BeEmpty())
	})

	DescribeTable("frees a live port from a dead chain", func(rulesIn string) {
		published := publishing(lab.Nftables, rulesIn, exempting)
		published.Plugins[0]["ipMasq"] = false
		Expect(serve(node, "dead", 443, published).Kill()).To(Succeed())
		serve(node, "live", 443, published.Without("ip-masq"))
		all := complaints(node)
		Expect(all).To(ContainElement(And(HaveField("Level", "fault"), HaveField("Message", ContainSubstring("of dead container dead holds port 443")))))
		pasteRemedy(node, all[0], "")
		Expect(complaints(node)).To(BeEmpty())
		expectServes(node, "live", 443)
	}, Entry(nil, "iptables"), Entry(nil, "nftables"))

	DescribeTable("names bridge's ipMasq", func(rulesIn string) {
		both := publishing(lab.Nftables, rulesIn, exempting)
		web := serve(node, "web", 443, both)
		found := complaints(node)
		Expect(found).To(HaveEach(HaveField("Message", HavePrefix("bridge's ipMasq ("))))
		for _, d := range found {
			pasteRemedy(node, d, "")
		}
		Expect(complaints(node)).To(BeEmpty())
		expectExempting(web)
		expectServes(node, "web", 443)
		Expect(web.Del(both)).To(Succeed())
	}, Entry(nil, "iptables"), Entry(nil, "nftables"))

	It("finds the destinations of an ACCEPT for IPsec policies", func() {
		must(node.RunContainer("web", network))
		Expect(node.Sh(`
			ip xfrm policy add src 10.244.0.0/16 dst 10.77.0.0/16 dir out tmpl src 192.0.2.1 dst 192.0.2.254 proto esp mode tunnel
			iptables -t nat -A POSTROUTING -m policy --dir out --pol ipsec -j ACCEPT`)).To(Succeed())
		expectCure(node, "warning", "accept", "spares 10.77.0.0/16 from NAT")
	})

	It("edits the file of a network that reads no folder", func() {
		Expect(node.WriteFile("/etc/cni/only.yaml", "{}")).To(Succeed())
		web := must(node.RunContainer("web", pods(lab.Nftables, `{"configPaths": ["/etc/cni/only.yaml"]}`)))
		Expect(node.Sh("iptables -t nat -A POSTROUTING -d 10.77.0.0/16 -j ACCEPT")).To(Succeed())
		found := expectComplaint(node, "warning", "accept", "10.77.0.0/16")
		_, addition, _ := strings.Cut(found.Remedy, "# add ")
		pasteRemedy(node, found, addition)
		Expect(complaints(node)).To(BeEmpty())
		Expect(web.SeenBy("10.77.0.9")).To(Equal(podV4))
	})

	It("finds a back end that the node does not have", needsRealIptables, func() {
		must(node.RunContainer("web", network))
		defer hideSbin(node)()
		Expect(node.WriteFile(policyFile, "backend: iptables-legacy")).To(Succeed())
		refused := must(node.NewContainer("refused"))
		Expect(refused.Add(network)).NotTo(Succeed())
		Expect(refused.Del(network)).To(Succeed())
		expectCure(node, "fault", "backend", "network pods cannot add containers")
		expectExempting(must(node.RunContainer("next", network)))
	})

	It("finds a kernel that can do no NAT", needsRealIptables, func() {
		// This kernel cannot lose its modules. So the boot's state says that
		// nftables failed, and iptables refuses until a stand-in for modprobe runs.
		bootID := strings.TrimSpace(must(node.ReadFile("/proc/sys/kernel/random/boot_id")))
		Expect(node.WriteFile(lab.DataDir+"/state.json", `{"version": 1, "bootID": "`+bootID+`", "nftables": "no nf_tables"}`)).To(Succeed())
		newInterposer(node)(`[ "$1" = --version ] || { echo "Table does not exist" >&2; exit 3; }`,
			slices.DeleteFunc(firewallCommands(), func(name string) bool { return !strings.HasSuffix(name, "-restore") })...)
		Expect(node.WriteFile("/run/stand-ins/modprobe", "#!/bin/sh\ncase \"$*\" in *iptable_nat*) rm /run/scripts/*; esac\n")).To(Succeed())
		expectCure(node, "fault", "backend", "neither nftables nor iptables can do NAT")
	})
})
