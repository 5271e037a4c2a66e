package diagnosis_test

import (
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("doctor", func(backend lab.Backend) {
	var c *clinic
	BeforeEach(func() { c = newClinic(backend, clinicNetwork(backend, Exempting)) })

	It("finds nothing on a sound node, and changes nothing on a sick one", func() {
		c.expectContent()
		Expect(Must(c.RunContainer("gone", c.network)).Kill()).To(Succeed())
		c.write(PolicyFile, "sweep: [")
		c.sh("iptables -t nat -I POSTROUTING -j MASQUERADE; " + nativeNAT(50, "masquerade"))
		before := RulesAndRecords(c.Node)
		Expect(len(Complaints(c.Node))).To(BeNumerically(">=", 3))
		Expect(RulesAndRecords(c.Node)).To(Equal(before))
	})

	It("mends drift", func() {
		c.sh(`nft list tables | grep -x 'table inet cni_ip_masq' | sed 's/^/delete /' | nft -f -
			for iptables in iptables ip6tables; do
				$iptables -t nat -S POSTROUTING | sed -n 's/^-A\(.*-j CNI-IPM\)/-D\1/p' | xargs -r -L1 $iptables -t nat
			done`)
		Expect(c.web.SeenBy(ElsewhereV4)).To(Equal(PodV4))
		found := Complaints(c.Node)
		Expect(found).To(HaveEach(BeFinding("fault", "drift", "differs")))
		c.paste(found[0], "")
		c.expectContent()
		ExpectExempting(c.web)
	})
})

var _ = Describe("doctor", Label(lab.Nftables.Name), func() {
	network := clinicNetwork(lab.Nftables, Exempting)

	It("prints each remedy under its finding, for the dataDir in use", func() {
		const dir = "/var/lib/cni/it's here"
		c := newClinic(lab.Nftables, clinicNetwork(lab.Nftables, `{"dataDir": "`+dir+`"}`))
		c.sh("nft delete table inet cni_ip_masq")
		_, after, _ := strings.Cut(c.Tool("doctor", "--data-dir", dir).Stdout, "\nfault    drift ")
		c.paste(Diagnosis{Remedy: strings.Split(after, "\n")[1]}, "")
		Expect(c.web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("sees that conntrack is nearly full", func() {
		c := newClinic(lab.Nftables, network)
		// The real limit is the whole machine's, so files stand in for both figures.
		c.sh(`cd /proc/sys/net/netfilter
			echo 900 >/run/count; mount --bind /run/count nf_conntrack_count
			echo 1000 >/run/max; mount --bind /run/max nf_conntrack_max`)
		c.cure("warning", "conntrack", "900 of 1000 entries")
		Expect(c.ReadFile("/run/max")).To(Equal("2000\n"))
	})

	DescribeTable("opens a policy file that needs an edit", func(content, level, words string) {
		c := newEmptyClinic(lab.Nftables, network)
		c.write(PolicyFile, "masqueradeCIDRs: [10.240.1.0/24]")
		c.admit()
		c.write(PolicyFile, content)
		c.paste(c.find(level, "policy", words), "nonMasqueradeCIDRs: [203.0.113.0/24]")
		c.expectContent()
		Expect(c.web.SeenBy(ElsewhereV4)).To(Equal(PodV4))
	},
		Entry("a bad one", "\nmasquerade: perhaps", "fault", `policy.yaml:2: invalid masquerade "perhaps"`),
		Entry("an emptied one", "", "fault", "suddenly empty"),
		Entry("one with a warning", "masqueradeCIDRs: [10.240.1.1/24]", "warning", "has host bits set"),
	)

	DescribeTable("warns of a setting that has no effect", func(content, words string) {
		c := newClinic(lab.Nftables, network)
		c.write(PolicyFile, content)
		Expect(c.Tool("sync").Err()).To(Succeed())
		c.paste(c.find("warning", "policy", words), "{}")
		c.expectContent()
	},
		Entry("a shadowed workload", "workloads:\n- {match: {A: x}, randomFully: true}\n- {match: {A: x}, randomFully: false}", "policy.yaml:3: this workload has no effect"),
		Entry("an snat entry behind one for all destinations", "snat:\n- {to: 192.0.2.9}\n- {to: 192.0.2.9, destinations: [198.18.0.0/24]}", "policy.yaml:3: this snat entry can never apply"),
	)

	It("names the ConfigMap, and not the DaemonSet's copy of it", func() {
		const copied = lab.PolicyDir + "/configmap-policy.yaml"
		c := newEmptyClinic(lab.Nftables, network)
		c.write(copied, "masqueradeCIDRs: [10.240.1.1/24]")
		c.admit()
		c.sh("iptables -t nat -A POSTROUTING -d 10.77.0.0/16 -j ACCEPT")
		c.write("/run/stand-ins/kubectl", "#!/bin/sh\ncase \"$*\" in *' get '*) exit 1; esac\necho \"$*\"\n")
		c.Path = append([]string{"/run/stand-ins"}, c.Path...)
		found := Complaints(c.Node)
		Expect(found).To(ConsistOf(BeFinding("warning", "policy", "host bits"), BeFinding("warning", "accept", "10.77.0.0/16")))
		for _, d := range found {
			Expect(c.try(d, "").Stdout).To(Equal("-n kube-system edit configmap/ip-masq\n"))
		}
		Expect(c.Glob(lab.PolicyDir + "/*")).To(ConsistOf(copied))

		By("a node on the DaemonSet's default, which has no ConfigMap yet")
		c.sh("mv " + copied + " " + lab.PolicyDir + "/configmap-+default.yaml")
		Expect(c.try(c.find("warning", "policy", "host bits"), "").Stdout).To(Equal(
			"-n kube-system create configmap ip-masq --from-literal=policy.yaml=masqueradeCIDRs: [10.240.1.1/24]\n-n kube-system edit configmap/ip-masq\n"))
	})

	It("opens the conflist for a warning about it", func() {
		c := newClinic(lab.Nftables, clinicNetwork(lab.Nftables, `{"colour": "red"}`))
		c.paste(c.find("warning", "policy", `conflist: unknown key "colour"`), network.JSON())
		Must(c.RunContainer("next", Must(lab.ParseNetwork([]byte(Must(c.ReadFile(clinicConflist)))))))
		c.expectContent()
	})

	It("makes a folder that configPaths names", func() {
		c := newClinic(lab.Nftables, clinicNetwork(lab.Nftables, `{"configPaths": ["/etc/cni/team.d"]}`))
		c.cure("warning", "policy", "does not exist")
		c.sh("test -d /etc/cni/team.d")
	})

	It("applies a policy that was edited but not synced", func() {
		c := newClinic(lab.Nftables, network)
		c.write(PolicyFile, "nonMasqueradeCIDRs: [203.0.113.0/24]")
		c.cure("warning", "policy", "2 containers on an older policy")
		Expect(c.web.SeenBy(ElsewhereV4)).To(Equal(PodV4))
	})

	It("clears a damaged record", func() {
		c := newClinic(lab.Nftables, network)
		c.write(RecordOf(c.Node, c.web), "{")
		c.cure("warning", "drift", "it is damaged")
		ExpectExempting(c.web)
	})

	It("removes a dead container's rules, and then its leases", func() {
		c := newClinic(lab.Nftables, network)
		before := Must(c.Leftovers())
		Expect(Must(c.RunContainer("gone", network)).Kill()).To(Succeed())
		c.cure("warning", "stale", "dead containers have left")
		Expect(c.Leftovers()).To(Equal(before))

		c.sh("touch -d '1 hour ago' /var/lib/cni/networks/pods/*")
		c.cure("warning", "leases", "2 leases")
		Expect(c.Glob("/var/lib/cni/networks/pods/10.*")).To(HaveLen(2))
	})

	DescribeTable("frees a live port from a dead chain", func(rulesIn string) {
		// Without the capability, our ADD does not see to it.
		published := clinicNetwork(lab.Nftables, Exempting)
		published.Plugins[1]["backend"] = rulesIn
		c := newClinic(lab.Nftables, published)
		Expect(Serve(c.Node, "dead", 80, published).Kill()).To(Succeed())
		Serve(c.Node, "live", 80, published)
		c.cure("fault", "stale", "of dead container dead holds port 80")
		ExpectServes(c.Node, "live", 80)
	}, Entry(nil, "iptables"), Entry(nil, "nftables"))

	It("leaves it to the operator which of two live containers is to lose a port", func() {
		c := newClinic(lab.Nftables, network)
		Serve(c.Node, "first", 80, network)
		Serve(c.Node, "second", 80, network)
		found := c.find("fault", "stale", "port 80 leads to both")
		c.paste(found, "")
		ExpectServes(c.Node, "first", 80)
		c.paste(Diagnosis{Remedy: strings.Replace(found.Remedy, "# ip-masq gc --container first", "ip-masq gc --container first", 1)}, "")
		ExpectServes(c.Node, "second", 80)
	})

	It("finds a back end that the node does not have", NeedsRealIptables, func() {
		native := clinicNetwork(lab.Nftables, Exempting)
		c := newClinic(lab.Nftables, native)
		defer HideSbin(c.Node)()
		c.write(PolicyFile, "backend: iptables-legacy")
		refused, alone := Must(c.NewContainer("refused")), native.Without("portmap")
		Expect(refused.Add(alone)).NotTo(Succeed())
		Expect(refused.Del(alone)).To(Succeed())
		c.paste(c.find("fault", "backend", "network pods cannot add containers"), "")
		Expect(Complaints(c.Node)).NotTo(ContainElement(HaveField("Check", "backend")))
		ExpectExempting(Must(c.RunContainer("next", alone)))
	})

	It("finds a kernel that can do no NAT", NeedsRealIptables, func() {
		c := newClinic(lab.Nftables, network)
		// This kernel cannot lose its modules. So the boot's state says that
		// nftables failed, and iptables refuses until a stand-in for modprobe runs.
		bootID := strings.TrimSpace(Must(c.ReadFile("/proc/sys/kernel/random/boot_id")))
		c.write(lab.DataDir+"/state.json", `{"version": 1, "bootID": "`+bootID+`", "nftables": "no nf_tables"}`)
		NewInterposer(c.Node)(`[ "$1" = --version ] || { echo "Table does not exist" >&2; exit 3; }`,
			slices.DeleteFunc(FirewallCommands(), func(name string) bool { return !strings.HasSuffix(name, "-restore") })...)
		c.write("/run/stand-ins/modprobe", "#!/bin/sh\ncase \"$*\" in *iptable_nat*) rm /run/scripts/*; esac\n")
		const noNAT = "neither nftables nor iptables can do NAT"
		c.paste(c.find("fault", "backend", noNAT), "")
		Expect(Complaints(c.Node)).NotTo(ContainElement(BeFinding("fault", "backend", noNAT)))
	})

	DescribeTable("warns of an snat address whose replies may not come", func(to, words string) {
		c := newEmptyClinic(lab.Nftables, network)
		const entry = "snat: [{destinations: [203.0.113.0/24], to: %s}]"
		c.write(PolicyFile, strings.Replace(entry, "%s", to, 1))
		c.admit()
		c.paste(c.find("warning", "snat", words), strings.Replace(entry, "%s", lab.SpareV4, 1))
		c.expectContent()
		Expect(c.web.SeenBy(ElsewhereV4)).To(Equal(lab.SpareV4))
	},
		Entry("one that the node lacks", "192.0.2.77", "which this node lacks"),
		Entry("one of another uplink", lab.SecondV4, "which is on ens1, but its connections to 203.0.113.0 leave by eth0"),
	)
})
