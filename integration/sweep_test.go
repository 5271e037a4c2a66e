package integration_test

import (
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

func bridgeChain(network, id string) string { return utils.FormatChainName(network, id) }

func portmapChain(network, id string) string {
	return utils.MustFormatChainNameWithPrefix(network, id, "DN-")
}

// publishing returns the usual network with bridge's ipMasq and portmap, both on
// rulesIn: "iptables" or "nftables".
func publishing(backend lab.Backend, rulesIn, settings string) lab.Network {
	bridge, portmap, ours := lab.Bridge("cni0", subnetV4, subnetV6), lab.Portmap(), backend.Plugin(settings)
	bridge["ipMasq"], bridge["ipMasqBackend"], portmap["backend"] = true, rulesIn, rulesIn
	ours["capabilities"] = portmap["capabilities"]
	return lab.NewNetwork("pods", bridge, portmap, ours)
}

// serve starts a container that answers on a port of the node, TCP and UDP.
func serve(node *lab.Node, id string, hostPort int, network lab.Network) *lab.Container {
	GinkgoHelper()
	c := must(node.NewContainer(id)).Publish(lab.TCP, hostPort).Publish(lab.UDP, hostPort)
	Expect(c.Add(network)).To(Succeed())
	Expect(c.Listen(lab.Port)).To(Succeed())
	return c
}

func expectServes(node *lab.Node, id string, hostPort int) {
	GinkgoHelper()
	for _, address := range []string{lab.NodeV4, lab.NodeV6} {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			flow := lab.Flow{Protocol: protocol, To: net.JoinHostPort(address, strconv.Itoa(hostPort))}
			Expect(node.Outside.Probe(flow)).To(HaveField("By", id), "%+v", flow)
		}
	}
}

// tracesOf matches a rule or chain that names a container of the network pods.
func tracesOf(c *lab.Container) string {
	return strings.Join([]string{
		`\b` + c.ID + `\b`, bridgeChain("pods", c.ID), portmapChain("pods", c.ID), regexp.QuoteMeta(c.V4()) + `\b`, c.V6() + `\b`,
	}, "|")
}

var _ = onEachBackend("The sweep", func(backend lab.Backend) {
	var node *lab.Node
	network := publishing(backend, "iptables", exempting)
	older := network.Without("ip-masq")
	BeforeEach(func() { node = newNode(backend) })

	It("gives port 443 to the live container, and changes no other rule", func() {
		Expect(node.Sh(`
			iptables -t nat -N DOCKER
			iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
			iptables -t nat -A DOCKER ! -i docker0 -p tcp --dport 8443 -j DNAT --to-destination 172.17.0.2:443
			iptables -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
			iptables -t nat -A POSTROUTING -j MASQUERADE`)).To(Succeed())
		serve(node, "bystander", 80, network)
		dead := serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		removeLeases(node, dead)
		live := serve(node, "live", 443, older)

		othersRules := func() []string {
			saved := must(node.Run("sh", "-c", "iptables-save -t nat; ip6tables-save -t nat"))
			saved = regexp.MustCompile(`(?m)^(#.*|.*CNI-IPM.*)\n| \[\d+:\d+\]`).ReplaceAllString(saved, "")
			return strings.Split(saved, "\n")
		}
		before := othersRules()
		want := slices.DeleteFunc(slices.Clone(before), regexp.MustCompile(tracesOf(dead)).MatchString)
		Expect(len(want)).To(BeNumerically("<", len(before)))

		add := live.Call("ADD", network)
		add.Input = add.Input.With(`{"runtimeConfig": {"portMappings": [
			{"hostPort": 443, "containerPort": 9000, "protocol": "tcp"}, {"hostPort": 443, "containerPort": 9000, "protocol": "udp"}]}}`)
		Expect(node.Plugin(add).Err()).To(Succeed())
		expectServes(node, "live", 443)
		Expect(othersRules()).To(Equal(want))
	})

	DescribeTable("frees a dead container's port and leaves no trace of it", func(onPath lab.Variant, rulesIn string) {
		Expect(node.UseIptables(onPath)).To(Succeed())
		network := publishing(backend, rulesIn, exempting)
		serve(node, "bystander", 80, network)
		// Its lease stays, so the proof is our record of its link.
		dead := serve(node, "dead", 443, network)
		client := lab.Flow{Protocol: lab.UDP, To: lab.NodeV4 + ":443", From: elsewhereV4 + ":40000"}
		Expect(node.Outside.Probe(client)).To(HaveField("By", "dead"))
		Expect(dead.Kill()).To(Succeed())

		live := must(node.NewContainer("live")).Publish(lab.TCP, 443).Publish(lab.UDP, 443)
		Expect(live.Add(network)).To(Succeed())
		Expect(live.Listen(lab.Port)).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(dead)))
		expectServes(node, "live", 443)
		expectServes(node, "bystander", 80)
		Expect(node.Outside.Probe(client)).To(HaveField("By", "live"), "a flow that pointed at the dead one")
	},
		Entry("in iptables-legacy", needsRealIptables, lab.IptablesLegacy, "iptables"),
		Entry("in iptables-nft", needsRealIptables, lab.IptablesNFT, "iptables"),
		Entry("in nftables", needsRealIptables, lab.IptablesNFT, "nftables"),
	)

	It("frees a port from rules that were restored at boot", func() {
		dead := serve(node, "dead", 443, network)
		restoreForeign := must(node.SaveRules(lab.Backend{Iptables: backend.Iptables}))
		Expect(node.Reboot()).To(Succeed())
		Expect(restoreForeign()).To(Succeed())
		serve(node, "live", 443, network)
		expectServes(node, "live", 443)
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(dead)))
	})

	It("removes the rules of a container whose address went to another", func() {
		dead := serve(node, "dead", 443, older)
		heir := addressTakeover(node, dead, "heir", network)
		Expect(node.Rules()).NotTo(MatchRegexp(bridgeChain("pods", "dead") + "|" + portmapChain("pods", "dead")))
		expectExempting(heir)
	})

	It("on GC removes other plugins' rules of an ID that is in the list under no interface", func() {
		live, dead := serve(node, "live", 80, older), serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		Expect(node.Plugin(lab.GC(network, live.Interface("eth1"))).Err()).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(dead)))
		expectServes(node, "live", 80)
	})

	It("with sweep off removes only our own rules", func() {
		network := publishing(backend, "iptables", `{"sweep": false}`)
		Expect(serve(node, "dead", 443, network).Kill()).To(Succeed())
		Expect(sweepingADD(node, network).Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
		Expect(node.Rules()).To(And(ContainSubstring(bridgeChain("pods", "dead")), ContainSubstring(portmapChain("pods", "dead"))))
	})

	It("is not repeated by an ADD that inherits nothing", func() {
		network := pods(backend, exempting)
		Expect(must(node.RunContainer("dead", network)).Kill()).To(Succeed())
		must(node.RunContainer("plain", network))
		Expect(node.Records()).To(HaveLen(2))
		sweepingADD(node, network)
		Expect(node.Rules()).NotTo(MatchRegexp(`10\.244\.1\.2\b`))
	})

	It("leaves the dead of another network to that network", func() {
		other := otherPods(backend, `{}`)
		other.Plugins[0]["ipMasq"] = true
		Expect(must(node.RunContainer("dead", other)).Kill()).To(Succeed())
		Expect(node.Plugin(lab.GC(network, sweepingADD(node, network))).Err()).To(Succeed())
		Expect(node.Rules()).To(ContainSubstring(bridgeChain("other", "dead")))
		Expect(node.Records()).To(HaveLen(2))
	})

	It("does not fail the ADD when it fails", needsRealIptables, func() {
		dead := serve(node, "dead", 443, older)
		Expect(dead.Kill()).To(Succeed())
		removeLeases(node, dead)
		defer newInterposer(node)("echo broken >&2; exit 1", "ip6tables-save", "ip6tables-legacy-save", "ip6tables-nft-save")()
		c := startWithout(node, "web", pods(backend, `{}`))
		c.Result.IPs = c.Result.IPs[:1]
		Expect(node.Plugin(withHostPort(c.Call("ADD", network))).Err()).To(Succeed())
		expectExempting(c)
	})

	DescribeTable("keeps a container", func(start func() *lab.Container) {
		web := start()
		sweepingADD(node, network)
		Expect(node.Plugin(lab.Call{Verb: "GC", Input: network.Input("ip-masq")}).Err()).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		expectServes(node, "web", 443)
		expectSources(web, map[string]string{elsewhereV4: lab.NodeV4, elsewhereV6: lab.NodeV6})
	},
		Entry("that is older than the plugin", func() *lab.Container { return serve(node, "web", 443, older) }),
		Entry("that is in mid-ADD and does not answer yet", func() *lab.Container {
			web := serve(node, "web", 443, older)
			Expect(web.Sysctl("ipv4/conf/all/arp_ignore", "8")).To(Succeed())
			Expect(node.Sh("ip neigh flush dev cni0")).To(Succeed())
			Expect(node.Tool("gc").Err()).To(Succeed())
			Expect(web.Sysctl("ipv4/conf/all/arp_ignore", "0")).To(Succeed())
			return web
		}),
		Entry("whose netns path has vanished", func() *lab.Container {
			web := serve(node, "web", 443, network)
			Expect(web.RemoveNetNSPath()).To(Succeed())
			DeferCleanup(func() { expectExempting(web) })
			return web
		}),
		Entry("that came back under its old ID after a reboot, and is in mid-ADD", func() *lab.Container {
			removeLeases(node, serve(node, "web", 443, network))
			Expect(node.Reboot()).To(Succeed())
			return serve(node, "web", 443, older)
		}),
		Entry("that came back under its old ID and address, and is in mid-ADD", func() *lab.Container {
			old := serve(node, "web", 443, network)
			web := addressTakeover(node, old, "web", older)
			Expect(web.Listen(lab.Port)).To(Succeed())
			return web
		}),
		Entry("whose lease was wiped", func() *lab.Container {
			web := serve(node, "web", 443, network)
			removeLeases(node, web)
			DeferCleanup(func() { expectExempting(web) })
			return web
		}),
		Entry("that is older than the plugin and whose lease was wiped", func() *lab.Container {
			web := serve(node, "web", 443, older)
			removeLeases(node, web)
			Expect(node.Sh("ip neigh flush dev cni0")).To(Succeed())
			return web
		}),
		Entry("behind ptp that is older than the plugin and whose lease was wiped", func() *lab.Container {
			web := serve(node, "web", 443, lab.NewNetwork("pods", lab.PTP("10.244.2.0/24", "fd00:244:2::/64").With(`{"ipMasq": true}`), lab.Portmap()))
			removeLeases(node, web)
			return web
		}),
		Entry("whose link on the node was renamed", func() *lab.Container {
			web := serve(node, "web", 443, network)
			link := web.Result.Interfaces[1].Name
			Expect(node.Sh("ip link set " + link + " down; ip link set " + link + " name renamed up")).To(Succeed())
			DeferCleanup(func() { expectExempting(web) })
			return web
		}),
		Entry("of another network, whose ID is dead in this one", func() *lab.Container {
			Expect(must(node.RunContainer("web", network)).Kill()).To(Succeed())
			return serve(node, "web", 443, lab.NewNetwork("other",
				otherPods(backend, `{}`).Plugins[0].With(`{"ipMasq": true}`), lab.Portmap().With(`{"backend": "nftables"}`)))
		}),
	)
})

var _ = Describe("ip-masq gc", needsRealIptables, func() {
	DescribeTable("on a node where the plugin never ran removes what DEL with no netns leaked", func(onPath lab.Backend, rulesIn string) {
		node, network := newNode(onPath), publishing(onPath, rulesIn, `{}`).Without("ip-masq")
		Expect(node.WriteFile("/etc/cni/net.d/10-pods.conflist", network.JSON())).To(Succeed())
		live := serve(node, "live", 443, network)
		var leaked []*lab.Container
		for _, id := range []string{"leak1", "leak2", "leak3"} {
			c := must(node.RunContainer(id, network))
			Expect(c.Kill()).To(Succeed())
			c.NetNS = ""
			Expect(c.Del(network)).To(Succeed())
			leaked = append(leaked, c)
		}
		before := must(node.Rules())
		nameAll := And(ContainSubstring("leak1"), ContainSubstring("leak2"), ContainSubstring("leak3"), ContainSubstring("no namespace holds"))
		Expect(node.Tool("gc", "--dry-run")).To(And(HaveField("Code", 0), HaveField("Stdout", nameAll)))
		Expect(node.Rules()).To(Equal(before))

		Expect(node.Tool("gc")).To(And(HaveField("Code", 0), HaveField("Stdout", nameAll)))
		for _, c := range leaked {
			Expect(before).To(MatchRegexp(tracesOf(c)))
			Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(c)))
		}
		expectServes(node, "live", 443)
		Expect(live.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
	},
		Entry("in iptables-legacy", lab.Legacy, "iptables"),
		Entry("in iptables-nft", lab.NFT, "iptables"),
		Entry("in nftables", lab.Nftables, "nftables"),
	)

	It("removes nothing when it is run in another network namespace, where every link looks gone", func() {
		node, network := newNode(lab.Nftables), pods(lab.Nftables, exempting)
		web := must(node.RunContainer("web", network))
		for _, command := range []string{"gc", "sync"} {
			Expect(node.Exec(lab.Command{Args: []string{"unshare", "--net", node.Binary, command}}).Err()).To(MatchError(ContainSubstring("namespace")))
		}
		Expect(web.Check(network)).To(Succeed())
	})

	It("reports a suspect that it keeps, and removes it when the operator names it", func() {
		node, network := newNode(lab.Nftables), publishing(lab.Nftables, "iptables", exempting)
		bystander := serve(node, "bystander", 80, network)
		suspect := serve(node, "suspect", 443, network.Without("ip-masq"))
		removeLeases(node, suspect)
		Expect(node.Tool("gc")).To(And(HaveField("Code", 0), HaveField("Stdout", MatchRegexp(`suspect.*a namespace holds`))))
		expectServes(node, "suspect", 443)

		Expect(node.Tool("gc", "--container", "suspect").Err()).To(Succeed())
		Expect(node.Rules()).NotTo(MatchRegexp(tracesOf(suspect)))
		expectExempting(bystander)
		Expect(node.Tool("gc", "--container", "bystander").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
