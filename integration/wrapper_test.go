package integration_test

import (
	"os"
	"path/filepath"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// nomadBridge is like the conflist that Nomad builds for mode = "bridge".
func nomadBridge() lab.Network {
	bridge := lab.Bridge("cni0", subnetV4, subnetV6).With(`{"ipMasq": true}`)
	bridge["ipam"].(lab.Config)["dataDir"] = "/var/run/cni"
	return lab.Network{Version: "0.4.0", Name: "pods", Plugins: []lab.Config{
		{"type": "loopback"}, bridge, {"type": "firewall", "backend": "iptables"}, lab.Portmap(),
	}}
}

// wrapPlugins puts the wrapper's links first on the node's CNI path, and returns
// their folder.
func wrapPlugins(node *lab.Node) string {
	GinkgoHelper()
	dir := filepath.Join(node.Dir, "wrapper")
	Expect(os.Mkdir(dir, 0o755)).To(Succeed())
	for _, name := range []string{"bridge", "portmap", "firewall"} {
		Expect(os.Symlink(node.Binary, filepath.Join(dir, name))).To(Succeed())
	}
	node.CNIPath = append([]string{dir}, node.CNIPath...)
	return dir
}

var _ = onEachBackend("The wrapper", func(backend lab.Backend) {
	var node *lab.Node
	network := nomadBridge()
	BeforeEach(func() {
		node = newNode(backend)
		Expect(node.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting+"\n")).To(Succeed())
	})
	writePolicy := func(content string) { Expect(node.WriteFile(policyFile, content)).To(Succeed()) }

	It("has the safe defaults, and under auto leaves a served network alone", needsRealIptables, func() {
		wrapPlugins(node)
		writePolicy(exemptingFile + "snat: [{to: 192.0.2.9, destinations: [10.240.7.7]}]\nmasquerade: auto")
		web := must(node.RunContainer("web", network))
		expectSources(web, map[string]string{exemptV4: podV4, "10.240.7.7": lab.SpareV4, otherPodV4: lab.NodeV4})
		Expect(firstRawPacket(web, node.Outside, "ip4:tcp", elsewhereV4, exemptV4).to).To(Equal(exemptV4))

		Expect(sparingPods("native").start(node)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		for _, c := range []*lab.Container{web, must(node.RunContainer("next", network))} {
			expectSources(c, map[string]string{exemptV4: c.V4(), "10.240.7.7": lab.SpareV4, otherPodV4: c.V4(), elsewhereV4: lab.NodeV4})
		}
	})

	It("applies the policy files in place of bridge's ipMasq, and mapped ports work", func() {
		wrapPlugins(node)
		writePolicy(exemptingFile + `workloads: [{match: {NOMAD_JOB_ID: backup}, snat: [{to: 192.0.2.9}]}]`)
		web := serve(node, "web", 443, network)
		expectExempting(web)
		expectServes(node, "web", 443)
		Expect(web.SeenBy(lab.NodeV4 + ":443")).To(Equal(gatewayV4))
		Expect(node.Rules()).NotTo(ContainSubstring(bridgeChain("pods", "web")))

		backup := must(node.NewContainer("backup")).Arg("NOMAD_JOB_ID", "backup")
		Expect(backup.Add(network)).To(Succeed())
		Expect(backup.SeenBy(elsewhereV4)).To(Equal("192.0.2.9"))

		Expect(web.Del(network)).To(Succeed())
		Expect(backup.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
		Expect(node.Glob("/var/run/cni/pods/10.*")).To(BeEmpty())
	})

	It("with no policy changes nothing that a container can see", func() {
		wrapPlugins(node)
		web := must(node.RunContainer("web", network))
		expectSources(web, map[string]string{"169.254.10.1": lab.NodeV4, exemptV4: lab.NodeV4, elsewhereV6: lab.NodeV6})
		Expect(keepsSourcePorts(web, elsewhereV4, 40000)).To(BeTrue())

		writePolicy("masqLinkLocal: false\n")
		db := must(node.RunContainer("db", network))
		Expect(db.SeenBy("169.254.10.1")).To(Equal(db.V4()))
	})

	It("leaves a bridge without ipMasq alone", func() {
		wrapPlugins(node)
		plain := pods(backend, `{}`).Without("ip-masq")
		expectUntranslated(must(node.RunContainer("web", plain)))
		Expect(node.Leftovers()).To(BeEmpty())
	})

	// portmap's own CHECK fails for a dual-stack container, so these go without.
	bridgeAlone := network.Without("firewall").Without("portmap")

	It("adopts an older container on CHECK, and cleans up after it on DEL", func() {
		web := must(node.RunContainer("web", bridgeAlone))
		open := must(web.Dial(lab.Flow{To: elsewhereV4}))
		DeferCleanup(open.Close)
		before := must(open.Ask())

		wrapPlugins(node)
		writePolicy(exemptingFile)
		Expect(web.Check(bridgeAlone)).To(Succeed())
		expectExempting(web)
		Expect(open.Ask()).To(Equal(before))

		Expect(web.Del(bridgeAlone)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(web)))
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("cleans up after an older container on a DEL with no netns", func() {
		web := serve(node, "web", 443, network)
		wrapPlugins(node)
		Expect(web.Kill()).To(Succeed())
		web.NetNS = ""
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(web)))
	})

	It("repairs on CHECK, and never fails it for our part", func() {
		wrapPlugins(node)
		writePolicy(exemptingFile)
		web := must(node.RunContainer("web", bridgeAlone))
		Expect(node.Flush(backend)).To(Succeed())
		Expect(web.Check(bridgeAlone)).To(Succeed())
		expectExempting(web)

		writePolicy("nonMasqueradeCIDRs: [")
		Expect(node.Sh("rm -r " + lab.DataDir + "; touch " + lab.DataDir)).To(Succeed())
		Expect(web.Check(bridgeAlone)).To(Succeed())
		expectExempting(web)

		Expect(web.Kill()).To(Succeed())
		Expect(web.Check(bridgeAlone)).NotTo(Succeed(), "the real bridge's verdict")
	})

	It("frees a static port from rules that were restored at boot", func() {
		serve(node, "filler", 80, network)
		dead := serve(node, "dead", 443, network)
		restore := must(node.SaveRules(lab.Backend{Iptables: backend.Iptables}))
		Expect(node.Reboot()).To(Succeed())
		Expect(restore()).To(Succeed())
		wrapPlugins(node)
		serve(node, "live", 443, network)
		expectServes(node, "live", 443)
		// The firewall plugin's rules in the filter table name no owner, and are not swept.
		Expect(node.Run("sh", "-c", "iptables-save -t nat; ip6tables-save -t nat")).NotTo(MatchRegexp(tracesOf(dead)))
	})

	It("can be tried again with no DEL between, after our part of an ADD failed", func() {
		wrapPlugins(node)
		writePolicy("nonMasqueradeCIDRs: [10.1.2/8]\n")
		web := must(node.NewContainer("web"))
		Expect(web.Add(network)).To(MatchError(ContainSubstring("10.1.2/8")))
		writePolicy(exemptingFile)
		Expect(web.Add(network)).To(Succeed())
		expectExempting(web)
	})
})

var _ = Describe("The wrapper's links", func() {
	DescribeTable("answer as the real plugin does", func(name string) {
		node := newNode(lab.Nftables)
		original := filepath.Join(node.CNIPath[1], name)
		link := filepath.Join(wrapPlugins(node), name)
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
		node := newNode(lab.Nftables)
		node.CNIPath = []string{wrapPlugins(node)}
		Expect(must(node.NewContainer("web")).Add(nomadBridge().Without("loopback"))).To(MatchError(
			And(ContainSubstring("bridge"), ContainSubstring(node.CNIPath[0]))))
	})
})
