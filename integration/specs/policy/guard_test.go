package policy_test

import (
	"fmt"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// granting gives the container named owner grantedV4 and grantedV6.
const (
	grantedV4, grantedV6 = lab.SpareV4, lab.SpareV6
	granting             = `{"workloads": [{"match": {"K8S_POD_NAME": "owner"}, "snat": [{"to": "192.0.2.9"}, {"to": "2001:db8:1::9"}]}]}`
	// Nobody on the node has these.
	strangerV4, strangerV6 = "172.31.0.5", "fd00:31::5"
)

// newTrustingNode forwards even what comes from one of its own addresses, so that
// only the guard can drop that.
func newTrustingNode(backend lab.Backend) *lab.Node {
	GinkgoHelper()
	node := NewNode(backend)
	Expect(node.Sysctl("ipv4/conf/all/accept_local", "1")).To(Succeed())
	return node
}

func startNamed(node *lab.Node, name string, network lab.Network, addresses ...string) *lab.Container {
	GinkgoHelper()
	c := Must(node.NewContainer(name)).Arg("K8S_POD_NAME", name)
	if addresses != nil {
		c.Pin(addresses...)
	}
	Expect(c.Add(network)).To(Succeed())
	return c
}

// seenSending returns the source that the outside saw, or "" if nothing came.
func seenSending(c *lab.Container, source string) string {
	GinkgoHelper()
	if strings.Contains(source, ":") {
		return Must(c.SeenWhenSending(source, ElsewhereV6))
	}
	return Must(c.SeenWhenSending(source, ElsewhereV4))
}

func expectCannotSend(c *lab.Container, sources ...string) {
	GinkgoHelper()
	for _, source := range sources {
		Expect(seenSending(c, source)).To(BeEmpty(), "%s as %s", c.ID, source)
	}
}

func expectCanSend(c *lab.Container, sources ...string) {
	GinkgoHelper()
	for _, source := range sources {
		Expect(seenSending(c, source)).NotTo(BeEmpty(), "%s as %s", c.ID, source)
	}
}

// expectGuarded proves that owner has the granted addresses, and that other cannot get at them.
func expectGuarded(owner, other *lab.Container) {
	GinkgoHelper()
	Expect(seenSending(owner, owner.V4())).To(Equal(grantedV4))
	Expect(seenSending(owner, owner.V6())).To(Equal(grantedV6))
	expectCannotSend(other, owner.V4(), owner.V6(), grantedV4, grantedV6)
}

func vethOf(c *lab.Container) string {
	return c.Result.Interfaces[len(c.Result.Interfaces)-2].Name
}

// inGuardTables runs nft once for each of the guard's tables, with %s as the table.
func inGuardTables(node *lab.Node, command string) {
	GinkgoHelper()
	Expect(node.Sh(`tables=$(nft list tables | grep cni_ip_masq_guard)
		echo "$tables" | while read -r _ table; do nft "` + fmt.Sprintf(command, "$table") + `"; done`)).To(Succeed())
}

func routedPods(backend lab.Backend, settings string) lab.Network {
	return lab.NewNetwork("pods", lab.PTP(SubnetV4, SubnetV6), backend.Plugin(settings))
}

var _ = OnEachBackend("The address guard", func(backend lab.Backend) {
	var node *lab.Node
	BeforeEach(func() { node = newTrustingNode(backend) })

	DescribeTable("keeps a container from its neighbour's addresses and from snat addresses, and from no others",
		func(network lab.Network, bridgeFilter string) {
			Expect(node.Sysctl("bridge/bridge-nf-call-iptables", bridgeFilter)).To(Succeed())
			Expect(node.Sysctl("bridge/bridge-nf-call-ip6tables", bridgeFilter)).To(Succeed())
			early, owner, late := startNamed(node, "early", network), startNamed(node, "owner", network), startNamed(node, "late", network)
			expectGuarded(owner, early)
			expectGuarded(owner, late)
			expectCannotSend(owner, grantedV4, grantedV6, late.V4(), late.V6())
			Expect(seenSending(late, strangerV4)).To(Equal(strangerV4))
			Expect(seenSending(late, strangerV6)).To(Equal(strangerV6))

			link := network.Plugins[0]["bridge"]
			if link == nil {
				link = vethOf(late)
			}
			q, ad := lab.Tag{Protocol: unix.ETH_P_8021Q}, lab.Tag{Protocol: unix.ETH_P_8021AD}
			for _, tags := range [][]lab.Tag{nil, {q}, {ad}, {q, q}, {ad, q}, {q, ad}, {q, q, q}} {
				Expect(late.SeenWhenTagging(owner.V4(), ElsewhereV4, link.(string), tags...)).To(BeEmpty(), "behind %v", tags)
			}
			Expect(late.SeenWhenTagging(late.V4(), ElsewhereV4, link.(string), q)).To(Equal(lab.NodeV4))

			for _, c := range []*lab.Container{late, owner, early} {
				Expect(c.Check(network)).To(Succeed())
				Expect(c.Del(network)).To(Succeed())
			}
			Expect(node.Leftovers()).To(BeEmpty())
		},
		Entry("on a bridge", Pods(backend, granting), "0"),
		Entry("on a bridge with br_netfilter", Pods(backend, granting), "1"),
		Entry("on ptp", routedPods(backend, granting), "0"),
	)

	It("guards under the wrapper", func() {
		WrapPlugins(node)
		Expect(node.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting+"\n")).To(Succeed())
		Expect(node.WriteFile(PolicyFile, granting)).To(Succeed())
		network := NomadBridge()
		owner, other := startNamed(node, "owner", network), startNamed(node, "other", network)
		expectGuarded(owner, other)
		Expect(owner.Del(network)).To(Succeed())
		Expect(other.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("comes back with the next ADD after the whole rule set is flushed", func() {
		network := Pods(backend, granting)
		owner, other := startNamed(node, "owner", network), startNamed(node, "other", network)
		Expect(node.Sh("nft flush ruleset")).To(Succeed())
		Expect(node.Plugin(other.Call("CHECK", network))).To(FailWith(0, "differ from its record"))
		startNamed(node, "plain", OtherPods(backend, `{}`))
		expectGuarded(owner, other)
	})
})

// The guard's tables are the same on every back end.
var _ = OnBackends([]lab.Backend{lab.Nftables}, "The address guard", func(backend lab.Backend) {
	var node *lab.Node
	network := Pods(backend, granting)
	BeforeEach(func() { node = newTrustingNode(backend) })

	It("lets the neighbours of a network that says false send anything", func() {
		open := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4, SubnetV6), backend.Plugin(granting).With(`{"guardAddresses": false}`))
		owner, other := startNamed(node, "owner", open), startNamed(node, "other", open)
		Expect(seenSending(other, owner.V4())).To(Equal(grantedV4))
		Expect(seenSending(other, owner.V6())).To(Equal(grantedV6))
		expectCanSend(other, grantedV4, grantedV6)
		q, ad := lab.Tag{Protocol: unix.ETH_P_8021Q}, lab.Tag{Protocol: unix.ETH_P_8021AD}
		Expect(other.SeenWhenTagging(owner.V4(), ElsewhereV4, "cni0", q, ad, q)).To(Equal(grantedV4))
		Expect(node.Rules()).NotTo(ContainSubstring("cni_ip_masq_guard"))
	})

	It("serves a VM behind the veth", func() {
		// A bridge in the container would learn the VM's MAC address from the hairpin's echo.
		plain := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4, SubnetV6).With(`{"hairpinMode": false}`), backend.Plugin(granting))
		owner, other, vm := startNamed(node, "owner", plain), startNamed(node, "other", plain), Must(node.NewContainer("vm"))
		Expect(node.Sh(fmt.Sprintf(`nsenter --net=%[1]s sh -ec 'ip addr flush dev eth0; ip link add br0 up type bridge; ip link set eth0 master br0
				ip link add tap0 up master br0 type veth peer name eth0 netns %[2]s'
			nsenter --net=%[2]s sh -ec 'ip link set eth0 up; ip addr add %[3]s/24 dev eth0; ip route add default via %[4]s'`,
			owner.NetNS, vm.NetNS, owner.V4(), GatewayV4))).To(Succeed())
		Expect(vm.SeenBy(ElsewhereV4)).To(Equal(grantedV4))
		expectCannotSend(vm, other.V4())
	})

	It("checks the senders of other networks, unless those say false", func() {
		plain := OtherPods(backend, `{}`)
		routers := lab.NewNetwork("routers", lab.Bridge("cni2", "10.246.1.0/24", "fd00:246:1::/64"), backend.Plugin(`{"guardAddresses": false}`))
		before := startNamed(node, "before", plain)
		Expect(node.Rules()).NotTo(ContainSubstring("cni_ip_masq_guard"))
		owner := startNamed(node, "owner", network)
		after, router := startNamed(node, "after", plain), startNamed(node, "router", routers)
		expectGuarded(owner, before)
		expectGuarded(owner, after)
		expectCanSend(router, owner.V4(), owner.V6())
		expectCanSend(after, before.V4(), before.V6())

		Expect(owner.Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring("cni_ip_masq_guard"))
	})

	It("comes on and goes off with a sync", func() {
		plain := Pods(backend, `{}`)
		owner, other := startNamed(node, "owner", plain), startNamed(node, "other", plain)
		Expect(node.WriteFile(PolicyFile, granting)).To(Succeed())
		Expect(node.Tool("sync", "--json").Stdout).To(ContainSubstring(`"repaired": []`))
		expectGuarded(owner, other)
		Expect(node.WriteFile(PolicyFile, `{"guardAddresses": false}`)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectCanSend(other, owner.V4(), owner.V6())
	})

	It("guards a requested address for as long as it is in use", func() {
		allowing := Pods(backend, `{"allowRequests": {"snatTo": ["192.0.2.8/29"]}}`)
		other, asking := startNamed(node, "other", allowing), Must(node.NewContainer("asking")).Arg("IP_MASQ_SNAT_TO", grantedV4)
		Expect(asking.Add(allowing)).To(Succeed())
		expectCannotSend(other, grantedV4)
		Expect(asking.Del(allowing)).To(Succeed())
		expectCanSend(other, grantedV4)
	})

	It("leaves the node an snat address that is its own", func() {
		c := startNamed(node, "pod", Pods(backend, `{"snat": [{"to": "`+lab.NodeV4+`"}, {"to": "`+lab.NodeV6+`"}]}`))
		ExpectSources(c, map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
		Expect(c.Listen(lab.Port)).To(Succeed())
		Expect(node.SeenAs(lab.Flow{From: lab.NodeV6, To: c.V6()})).To(Equal(lab.NodeV6))
		Expect(node.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		expectCannotSend(c, lab.NodeV6)
	})

	It("lets a container with two networks use either address on either link, while it has both", func() {
		second := OtherPods(backend, granting)
		second.Plugins[0]["ipam"].(lab.Config)["routes"] = nil
		both, other := startNamed(node, "both", network), startNamed(node, "other", network)
		eth1 := both.Interface("eth1")
		Expect(eth1.Add(second)).To(Succeed())
		v4, v6 := eth1.V4(), eth1.V6()
		expectCanSend(both, v4, v6)
		expectCannotSend(other, v4, v6)

		Expect(eth1.Del(second)).To(Succeed())
		startNamed(node, "owner", second, v4+"/24", v6+"/64")
		expectCannotSend(both, v4, v6)
	})

	It("follows an address to its next owner, whether or not the last one lives", func() {
		startNamed(node, "bystander", network)
		dead, twin := startNamed(node, "dead", network), startNamed(node, "twin", network)
		Expect(dead.Kill()).To(Succeed())
		RemoveLeases(node, dead)
		owner := startNamed(node, "owner", network, dead.V4()+"/24", dead.V6()+"/64")
		expectGuarded(owner, twin)

		RemoveLeases(node, twin)
		heir := startNamed(node, "heir", network, twin.V4()+"/24", twin.V6()+"/64")
		_, err := twin.SeenAs(lab.Flow{To: ElsewhereV4, Timeout: 300 * time.Millisecond})
		Expect(err).To(HaveOccurred())
		Expect(heir.Del(network)).To(Succeed())
		Expect(twin.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		expectGuarded(owner, twin)
	})

	It("follows a veth that is renamed, and one that gets a dead container's name", func() {
		owner, dead, other := startNamed(node, "owner", network), startNamed(node, "dead", network), startNamed(node, "other", network)
		rename := func(c *lab.Container, name string) {
			Expect(node.Sh(fmt.Sprintf("ip link set %[1]s down; ip link set %[1]s name %[2]s up", vethOf(c), name))).To(Succeed())
			c.Result.Interfaces[len(c.Result.Interfaces)-2].Name = name
		}
		Expect(dead.Kill()).To(Succeed())
		next := StartWithout(node, "next", network)
		rename(next, vethOf(dead))
		Expect(node.Plugin(next.Call("ADD", network)).Err()).To(Succeed())
		Expect(node.Plugin(dead.Call("DEL", network)).Err()).To(Succeed())
		expectGuarded(owner, next)

		rename(other, "renamed")
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectGuarded(owner, other)
		Expect(node.Plugin(other.Call("DEL", network)).Err()).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring("renamed"))
	})

	It("changes only a container's own elements at the usual ADD and DEL", func() {
		owner := startNamed(node, "owner", network)
		// Whatever compares all the tables takes this away.
		inGuardTables(node, "add element %s snat4 { "+strangerV4+" }")
		other := startNamed(node, "other", network)
		expectGuarded(owner, other)
		Expect(other.Del(network)).To(Succeed())
		Expect(node.Rules()).NotTo(Or(ContainSubstring(vethOf(other)), ContainSubstring(other.V6())))
		expectCannotSend(owner, strangerV4)
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectCanSend(owner, strangerV4)
	})

	It("goes with the last container that gc finds dead", func() {
		Expect(startNamed(node, "owner", network).Kill()).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("goes with uninstall", func() {
		Expect(node.WriteFile(ConfDir+"10-pods.conflist", network.JSON())).To(Succeed())
		Expect(node.HideInstallations()).To(Succeed())
		startNamed(node, "owner", network)
		Expect(node.Tool("uninstall", "--force").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("is saved in a form that loads, now and at a boot, after which the first ADD replaces it", func() {
		owner, other := startNamed(node, "owner", network), startNamed(node, "other", network)
		saved := node.Dir + "/saved.nft"
		Expect(node.Sh("nft list ruleset >" + saved + "; nft flush ruleset; nft -f " + saved)).To(Succeed())
		expectGuarded(owner, other)
		Expect(node.Plugin(other.Call("CHECK", network)).Err()).To(Succeed())

		Expect(node.Reboot()).To(Succeed())
		Expect(node.Sh("nft -f " + saved)).To(Succeed())
		startNamed(node, "plain", OtherPods(backend, `{}`))
		Expect(node.Rules()).NotTo(ContainSubstring("cni_ip_masq_guard"))
	})

	DescribeTable("is found damaged by CHECK and doctor, and mended by sync", func(damage, words string) {
		owner, other := startNamed(node, "owner", network), startNamed(node, "other", network)
		inGuardTables(node, damage)
		expectCanSend(other, owner.V6())
		Expect(node.Plugin(owner.Call("CHECK", network))).To(FailWith(0, words))
		ExpectComplaint(node, "fault", "guard", words)
		Expect(node.Tool("sync").Stdout).To(ContainSubstring(words))
		expectGuarded(owner, other)
		Expect(Diagnose(node)).To(ContainElement(BeFinding("ok", "guard", "is on")))
	},
		Entry("with a set emptied", "flush set %s guarded6", "lacks "+PodV6),
		Entry("with a rule put in", "insert rule %s check accept", "changed chain check"),
		Entry("with its tables dormant", "add table %s { flags dormant; }", "dormant"),
	)

	It("is put back by the watcher", func() {
		owner, other := startNamed(node, "owner", network), startNamed(node, "other", network)
		before := LastSync(node)
		Must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))
		Eventually(LastSync).WithArguments(node).ShouldNot(Equal(before))
		inGuardTables(node, "flush table %s")
		Eventually(seenSending).WithArguments(other, owner.V6()).Should(BeEmpty())
	})

	It("lets an earlier release's containers pass CHECK, and guards them from the first sync", func() {
		upgrade := UseReleased(node)
		owner, other := startNamed(node, "owner", network), startNamed(node, "other", network)
		upgrade()
		Expect(node.Tool("doctor").Stdout).To(ContainSubstring("guardAddresses does not cover 2 attachments"))
		Expect(owner.Check(network)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		expectGuarded(owner, other)
		Expect(other.Check(network)).To(Succeed())
	})
})
