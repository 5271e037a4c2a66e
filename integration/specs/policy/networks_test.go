package policy_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("the wrapper is the real bridge", Label(lab.Nftables.Name), func() {
	DescribeTable("at cniVersion", func(version string) {
		node := NewNode(lab.Nftables)
		link := WrapPlugins(node) + "/bridge"
		web := Must(node.NewContainer("web"))
		input := lab.Bridge("cni0", SubnetV4).With(`{"name": "pods", "ipMasq": true}`)
		if version != "" {
			input["cniVersion"] = version
		}
		run := func(verb string) lab.Result {
			command := node.Command(lab.Call{Verb: verb, ContainerID: web.ID, IfName: web.IfName, NetNS: web.NetNS, Input: input})
			command.Args[0] = link
			return node.Exec(command)
		}
		Expect(run("ADD")).To(And(HaveField("Code", 0), HaveField("Stdout", ContainSubstring(`"ip4"`)), HaveField("Stderr", ContainSubstring("no policy"))))
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		Expect(run("DEL").Err()).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring(BridgeChain("pods", "web")))
		Expect(node.Leftovers()).To(BeEmpty())
	}, Entry("0.2.0", "0.2.0"), Entry("0.1.0", "0.1.0"), Entry("none", ""))
})

var _ = OnEachBackend("a result", func(backend lab.Backend) {
	var node *lab.Node
	var web *lab.Container
	network := lab.NewNetwork("pods", lab.PTP(SubnetV4, SubnetV6), backend.Plugin(Exempting))
	BeforeEach(func() {
		node = NewNode(backend)
		web = StartWithout(node, "web", network)
	})
	// In interfaces, HOST and NETNS stand for the veth and the namespace.
	add := func(interfaces, index string) lab.Result {
		interfaces = strings.NewReplacer("HOST", web.Result.Interfaces[0].Name, "NETNS", web.NetNS).Replace(interfaces)
		call := web.Call("ADD", network)
		call.Input["prevResult"] = json.RawMessage(fmt.Sprintf(`{"cniVersion": "1.1.0", "interfaces": %s,
			"ips": [{"address": "%s/24"%s}, {"address": "%s/64"%[3]s}]}`, interfaces, PodV4, index, PodV6))
		return node.Plugin(call)
	}

	DescribeTable("gives the container its policy, and shows its death, with", func(interfaces, index string) {
		Expect(add(interfaces, index)).To(And(HaveField("Code", 0), HaveField("Stderr", "")))
		ExpectExempting(web)
		Expect(node.Tool("gc").Stdout).To(ContainSubstring("Nothing to remove"))

		Expect(web.Kill()).To(Succeed())
		Expect(node.Tool("list").Stdout).To(ContainSubstring("dead"))
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("its interface but no sandbox, as kindnet's", `[{"name": "eth0"}]`, `, "interface": 0`),
		Entry("the same, and addresses that name no interface, as Azure's", `[{"name": "eth0"}]`, ``),
		Entry("the host's end first, as Calico's", `[{"name": "HOST"}, {"name": "eth0", "sandbox": "NETNS"}]`, `, "interface": 1`),
		Entry("a last interface that only carries numbers, as Amazon's",
			`[{"name": "HOST"}, {"name": "eth0", "mac": "254", "sandbox": "NETNS"}, {"name": "dummy0", "mac": "0", "sandbox": "0"}]`, `, "interface": 1`),
		Entry("both ends and no sandbox", `[{"name": "HOST"}, {"name": "eth0"}]`, `, "interface": 1`),
		Entry("the addresses on the host's end", `[{"name": "HOST"}]`, `, "interface": 0`),
		Entry("the host's end last", `[{"name": "eth0", "sandbox": "NETNS"}, {"name": "HOST"}]`, `, "interface": 0`),
		Entry("no interface at all", `[]`, ``),
	)

	It("that gives the container no address is reported", func() {
		result := add(`[{"name": "eth0", "sandbox": "NETNS"}, {"name": "eth1", "sandbox": "NETNS"}]`, `, "interface": 1`)
		Expect(result).To(And(HaveField("Code", 0), HaveField("Stderr", ContainSubstring("no address"))))
		ExpectUntranslated(web)
	})

	It("never gives it the node's own address", func() {
		call := web.Call("ADD", network)
		call.Input["prevResult"] = json.RawMessage(`{"cniVersion": "1.1.0", "interfaces": [{"name": "eth0"}], "ips": [{"address": "` + lab.SpareV4 + `/24", "interface": 0}]}`)
		Expect(node.Plugin(call).Stderr).To(ContainSubstring("no address"))
		Expect(node.SeenAs(lab.Flow{To: ElsewhereV4, From: lab.SpareV4})).To(Equal(lab.SpareV4))
	})
})

var _ = OnEachBackend("two dataDirs", func(backend lab.Backend) {
	It("share one lock, so an ADD that races the other's last DEL has its rules", func() {
		node := NewNode(backend)
		first, second := Pods(backend, Exempting), OtherPods(backend, lab.Config{"dataDir": "/var/lib/cni/second"}.With(Exempting).JSON())
		leaving, coming := StartWithout(node, "leaving", first), StartWithout(node, "coming", second)
		for range 12 {
			Expect(node.Plugin(leaving.Call("ADD", first)).Err()).To(Succeed())
			Concurrently(2, func(i int) {
				Expect(node.Plugin([]lab.Call{leaving.Call("DEL", first), coming.Call("ADD", second)}[i]).Err()).To(Succeed())
			})
			ExpectExempting(coming)
			Expect(node.Plugin(coming.Call("DEL", second)).Err()).To(Succeed())
		}

		// The race is narrow, so also show that each waits for the other.
		holder := HoldLock(node, "/run/ip-masq.lock")
		add := Must(node.Start(node.Command(coming.Call("ADD", second))))
		AwaitLockWaiter(node, "/run/ip-masq.lock")
		holder.Kill()
		Expect(add.Wait().Err()).To(Succeed())
		ExpectExempting(coming)
	})
})

var _ = InEachMode("an attachment that comes again under a second network name", func(backend lab.Backend) {
	inner := Pods(backend, Exempting)
	outer := lab.NewNetwork("multus", backend.Plugin(`{"snat": [{"to": "192.0.2.9"}]}`))

	DescribeTable("keeps the first policy until both have had their DEL", func(firstDEL, lastDEL lab.Network) {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", inner))
		for _, network := range []lab.Network{outer, outer, inner} {
			Expect(node.Plugin(web.Call("ADD", network)).Err()).To(Succeed())
		}
		Expect(node.Flush(backend)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.Tool("gc").Stdout).To(ContainSubstring("Nothing to remove"))
		Expect(Complaints(node)).NotTo(ContainElement(HaveField("Level", "fault")))
		for _, network := range []lab.Network{outer, inner} {
			Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed())
		}
		open := Must(web.Dial(lab.Flow{To: ElsewhereV4}))
		DeferCleanup(open.Close)
		before := Must(open.Ask())

		Expect(node.Plugin(web.Call("DEL", firstDEL)).Err()).To(Succeed())
		ExpectExempting(web)
		Expect(open.Ask()).To(Equal(before))
		Expect(node.Plugin(web.Call("CHECK", lastDEL)).Err()).To(Succeed())

		Expect(node.Plugin(web.Call("DEL", lastDEL)).Err()).To(Succeed())
		ExpectUntranslated(web)
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("the outer first", outer, inner),
		Entry("the inner first", inner, outer),
	)

	It("is swept under both names", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", inner))
		Expect(node.Plugin(web.Call("ADD", outer)).Err()).To(Succeed())
		Expect(web.Kill()).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})
})

var _ = OnEachBackend("a flow that began between a flush and its repair", func(backend lab.Backend) {
	var node *lab.Node
	var web *lab.Container
	network := Pods(backend, `{}`)
	BeforeEach(func() {
		node = NewNode(backend)
		Expect(node.WriteFile(PolicyFile, ExemptingFile)).To(Succeed())
		web = Must(node.RunContainer("web", network))
	})
	keepalive := func(to string) func() string {
		conn := Must(web.Dial(lab.Flow{Protocol: lab.UDP, To: to}))
		DeferCleanup(conn.Close)
		Must(conn.Ask())
		return func() string { return Must(conn.Ask()).Source.Addr().String() }
	}
	// A stateful firewall goes on tracking while our rules are away.
	flush := func() {
		Expect(node.Flush(backend)).To(Succeed())
		InBothFamilies(node, "$iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT", nil)
	}
	sync := func() { Expect(node.Tool("sync").Err()).To(Succeed()) }

	DescribeTable("is translated after a repair by", func(repair func()) {
		flush()
		v4, v6, exempt := keepalive(ElsewhereV4), keepalive(ElsewhereV6), keepalive(ExemptV4)
		Expect([]string{v4(), v6()}).To(Equal([]string{PodV4, PodV6}))
		repair()
		Expect(node.Run("conntrack", "--dump", "--orig-dst", ExemptV4)).To(ContainSubstring("udp"))
		Expect([]string{v4(), v6(), exempt()}).To(Equal([]string{lab.NodeV4, lab.NodeV6, PodV4}))
	},
		Entry("sync", sync),
		Entry("an ADD", func() { Must(node.RunContainer("db", network)) }),
		Entry("sync, after an edit that left no old flow", func() {
			Expect(node.WriteFile(PolicyFile, ExemptingFile+"  - 10.1.0.0/16\n")).To(Succeed())
			sync()
		}),
	)

	It("is told from one that is older than its container's policy", func() {
		older := keepalive(ExemptV4)
		Expect(node.WriteFile(PolicyFile, "{}")).To(Succeed())
		sync()
		flush()
		// The far end of an untranslated flow has no way back.
		Expect(node.Sh("iptables -A FORWARD -s " + ElsewhereV4 + " -j DROP; iptables -t raw -A PREROUTING -s " + ElsewhereV4 + " -d " + PodV4 + " -j DROP")).To(Succeed())
		unanswered := lab.Flow{Protocol: lab.UDP, To: ElsewhereV4, From: PodV4 + ":40000", Timeout: 100 * time.Millisecond}
		Expect(web.Probe(unanswered)).Error().To(HaveOccurred())
		Expect(node.Sh("iptables -D FORWARD -s " + ElsewhereV4 + " -j DROP")).To(Succeed())

		sync()
		unanswered.Timeout = 0
		Expect(web.SeenAs(unanswered)).To(Equal(lab.NodeV4))
		Expect(older()).To(Equal(PodV4))
	})
})

var _ = Describe("another program's nat table that iptables cannot read", NeedsRealIptables, func() {
	DescribeTable("is a warning, and fails nothing", func(script string) {
		node, network := NewNode(lab.Nftables), Pods(lab.Nftables, Exempting)
		web, gone := Must(node.RunContainer("web", network)), Must(node.RunContainer("gone", network))
		Expect(node.Sh(script)).To(Succeed())
		Expect(gone.Kill()).To(Succeed())

		for _, command := range []string{"doctor", "gc", "sync"} {
			result := node.Tool(command)
			Expect(result.Err()).To(Succeed(), command)
			Expect(result.Stdout+result.Stderr).To(MatchRegexp(`warning.*iptables-nft IPv4`), command)
		}
		Expect(node.Plugin(lab.GC(network, web))).To(And(HaveField("Code", 0), HaveField("Stderr", ContainSubstring("iptables-nft IPv4"))))
		Expect(node.Run("nft", "list", "table", "inet", "cni_ip_masq")).NotTo(ContainSubstring(gone.V4()))
		ExpectExempting(web)
		ExpectExempting(SweepingADD(node, network))
	},
		Entry("for a native rule with a set", `nft 'add table ip nat; add chain ip nat POSTROUTING { type nat hook postrouting priority 100; }
			add rule ip nat POSTROUTING ip saddr { 172.16.0.1, 172.16.0.9 } masquerade'`),
		Entry("after nft has reloaded portmap's rules", `chain=`+PortmapChain("old", "job")+`
			nft "add table ip nat; add chain ip nat $chain; add chain ip nat PREROUTING { type nat hook prerouting priority -100; }
			add rule ip nat PREROUTING fib daddr type local tcp dport { 80, 81 } jump $chain; add rule ip nat $chain tcp dport 80 dnat to 172.16.0.1:80"`),
	)
})
