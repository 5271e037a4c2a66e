package plugin_test

import (
	"path/filepath"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("The wrapper", func(backend lab.Backend) {
	var node *lab.Node
	network := NomadBridge()
	BeforeEach(func() {
		node = NewNode(backend)
		Expect(node.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting+"\n")).To(Succeed())
	})
	writePolicy := func(content string) { Expect(node.WriteFile(PolicyFile, content)).To(Succeed()) }

	It("has the safe defaults, and under auto leaves a served network alone", NeedsRealIptables, func() {
		WrapPlugins(node)
		writePolicy(ExemptingFile + "snat: [{to: 192.0.2.9, destinations: [10.240.7.7]}]\nmasquerade: auto")
		web := Must(node.RunContainer("web", network))
		ExpectSources(web, map[string]string{ExemptV4: PodV4, "10.240.7.7": lab.SpareV4, OtherPodV4: lab.NodeV4})
		Expect(FirstRawPacket(web, node.Outside, "ip4:tcp", ElsewhereV4, ExemptV4).To).To(Equal(ExemptV4))

		Expect(SparingPods("native").Start(node)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		for _, c := range []*lab.Container{web, Must(node.RunContainer("next", network))} {
			ExpectSources(c, map[string]string{ExemptV4: c.V4(), "10.240.7.7": lab.SpareV4, OtherPodV4: c.V4(), ElsewhereV4: lab.NodeV4})
		}
	})

	It("applies the policy files in place of bridge's ipMasq, and mapped ports work", func() {
		WrapPlugins(node)
		writePolicy(ExemptingFile + `workloads: [{match: {NOMAD_JOB_ID: backup}, snat: [{to: 192.0.2.9}]}]`)
		web := Serve(node, "web", 443, network)
		ExpectExempting(web)
		ExpectServes(node, "web", 443)
		Expect(web.SeenBy(lab.NodeV4 + ":443")).To(Equal(GatewayV4))
		Expect(node.Rules()).NotTo(ContainSubstring(BridgeChain("pods", "web")))

		backup := Must(node.NewContainer("backup")).Arg("NOMAD_JOB_ID", "backup")
		Expect(backup.Add(network)).To(Succeed())
		Expect(backup.SeenBy(ElsewhereV4)).To(Equal("192.0.2.9"))

		Expect(web.Del(network)).To(Succeed())
		Expect(backup.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
		Expect(node.Glob("/var/run/cni/pods/10.*")).To(BeEmpty())
	})

	It("with no policy changes nothing that a container can see", func() {
		WrapPlugins(node)
		web := Must(node.RunContainer("web", network))
		ExpectSources(web, map[string]string{"169.254.10.1": lab.NodeV4, ExemptV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
		Expect(KeepsSourcePorts(web, ElsewhereV4, 40000)).To(BeTrue())

		writePolicy("masqLinkLocal: false\n")
		db := Must(node.RunContainer("db", network))
		Expect(db.SeenBy("169.254.10.1")).To(Equal(db.V4()))
	})

	It("leaves a bridge without ipMasq alone", func() {
		WrapPlugins(node)
		plain := Pods(backend, `{}`).Without("ip-masq")
		ExpectUntranslated(Must(node.RunContainer("web", plain)))
		Expect(node.Leftovers()).To(BeEmpty())
	})

	// portmap's own CHECK fails for a dual-stack container, so these go without.
	bridgeAlone := network.Without("firewall").Without("portmap")

	It("adopts an older container on CHECK, and cleans up after it on DEL", func() {
		web := Must(node.RunContainer("web", bridgeAlone))
		open := Must(web.Dial(lab.Flow{To: ElsewhereV4}))
		DeferCleanup(open.Close)
		before := Must(open.Ask())

		WrapPlugins(node)
		writePolicy(ExemptingFile)
		Expect(web.Check(bridgeAlone)).To(Succeed())
		ExpectExempting(web)
		Expect(open.Ask()).To(Equal(before))

		Expect(web.Del(bridgeAlone)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(web)))
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("cleans up after an older container on a DEL with no netns", func() {
		web := Serve(node, "web", 443, network)
		WrapPlugins(node)
		Expect(web.Kill()).To(Succeed())
		web.NetNS = ""
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(TracesOf(web)))
	})

	It("repairs on CHECK, and never fails it for our part", func() {
		WrapPlugins(node)
		writePolicy(ExemptingFile)
		web := Must(node.RunContainer("web", bridgeAlone))
		Expect(node.Flush(backend)).To(Succeed())
		Expect(web.Check(bridgeAlone)).To(Succeed())
		ExpectExempting(web)

		writePolicy("nonMasqueradeCIDRs: [")
		Expect(node.Sh("rm -r " + lab.DataDir + "; touch " + lab.DataDir)).To(Succeed())
		Expect(web.Check(bridgeAlone)).To(Succeed())
		ExpectExempting(web)

		Expect(web.Kill()).To(Succeed())
		Expect(web.Check(bridgeAlone)).NotTo(Succeed(), "the real bridge's verdict")
	})

	It("frees a static port from rules that were restored at boot", func() {
		Serve(node, "filler", 80, network)
		dead := Serve(node, "dead", 443, network)
		restore := Must(node.SaveRules(lab.Backend{Iptables: backend.Iptables}))
		Expect(node.Reboot()).To(Succeed())
		Expect(restore()).To(Succeed())
		WrapPlugins(node)
		Serve(node, "live", 443, network)
		ExpectServes(node, "live", 443)
		// The firewall plugin's rules in the filter table name no owner, and are not swept.
		Expect(node.Run("sh", "-c", "iptables-save -t nat; ip6tables-save -t nat")).NotTo(MatchRegexp(TracesOf(dead)))
	})

	It("can be tried again with no DEL between, after our part of an ADD failed", func() {
		WrapPlugins(node)
		writePolicy("nonMasqueradeCIDRs: [10.1.2/8]\n")
		web := Must(node.NewContainer("web"))
		Expect(web.Add(network)).To(MatchError(ContainSubstring("10.1.2/8")))
		writePolicy(ExemptingFile)
		Expect(web.Add(network)).To(Succeed())
		ExpectExempting(web)
	})
})

var _ = Describe("The wrapper's links", func() {
	DescribeTable("answer as the real plugin does", func(name string) {
		node := NewNode(lab.Nftables)
		original := filepath.Join(node.CNIPath[1], name)
		link := filepath.Join(WrapPlugins(node), name)
		// Nor may a link mistake itself, or its own folder named twice, for the real one.
		node.CNIPath = append([]string{node.CNIPath[0]}, node.CNIPath...)

		noArguments := lab.Command{Args: []string{name}, Env: []string{"CNI_PATH=" + strings.Join(node.CNIPath, ":")}}
		for _, command := range []lab.Command{
			noArguments,
			node.Command(lab.Call{Verb: "VERSION", Input: lab.Config{"cniVersion": "1.0.0"}}),
			node.Command(lab.Call{Verb: "ADD", ContainerID: "web", IfName: "eth0", NetNS: "/run/netns/none", Input: lab.Config{"cniVersion": "9.0.0", "name": "pods"}}),
		} {
			command.Args[0] = original
			want := node.Exec(command)
			command.Args[0] = link
			Expect(node.Exec(command)).To(And(HaveField("Code", want.Code), HaveField("Stdout", want.Stdout), HaveField("Stderr", want.Stderr)))
		}
	},
		Entry("bridge", "bridge"),
		Entry("portmap", "portmap"),
		Entry("firewall", "firewall"),
	)

	It("say so when there is no real plugin", func() {
		node := NewNode(lab.Nftables)
		node.CNIPath = []string{WrapPlugins(node)}
		Expect(Must(node.NewContainer("web")).Add(NomadBridge().Without("loopback"))).To(MatchError(
			And(ContainSubstring("bridge"), ContainSubstring(node.CNIPath[0]))))
	})
})
