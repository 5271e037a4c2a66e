//go:build e2e

package e2e_test

import (
	"fmt"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// nasModules is about what a NAS has: no xt_comment, nf_tables, NETMAP, IPv6 NAT
// or conntrack netlink.
var nasModules = strings.Fields(`bridge veth iptable_filter iptable_nat ip6table_filter
	xt_MASQUERADE xt_addrtype xt_conntrack xt_mark xt_multiport xt_nat xt_tcpudp`)

// nftModules adds all that but xt_comment.
var nftModules = slices.Concat(nasModules, strings.Fields(`ip6table_nat xt_NETMAP nf_conntrack_netlink
	nf_tables nft_chain_nat nft_compat nft_ct nft_masq nft_nat`))

var _ = Describe("a kernel without xt_comment", Label("guest"), func() {
	var (
		outside *harness.Outside
		guest   *harness.Guest
	)
	boot := func(spec harness.GuestSpec) {
		GinkgoHelper()
		outside = harness.NewOutside()
		guest = outside.NewGuest("guest", spec)
		for _, subnet := range []string{nomadSubnet, "10.88.0.0/16", "fd00:88::/64"} {
			outside.Route(subnet, guest)
		}
	}
	// The guest has no disk, so this stands for a reboot: it loses what one does, and
	// gets a new boot ID.
	reboot := func() {
		guest.Sh(`rm -rf /run/cni
			id=$(mktemp); cat /proc/sys/kernel/random/uuid >"$id"; mount --bind "$id" /proc/sys/kernel/random/boot_id
			for pid in /run/*.pid; do [ ! -e "$pid" ] || { kill -TERM "-$(cat "$pid")" || true; rm "$pid"; }; done
			/usr/sbin/ip -all netns delete
			for link in nomad cni0; do [ ! -e /sys/class/net/$link ] || /usr/sbin/ip link delete $link; done
			nft flush ruleset 2>/dev/null || true
			for table in nat filter; do iptables -t $table -F; iptables -t $table -X; done`)
	}
	// Each spec starts with the first address, and finds out afresh what the kernel can do.
	forgetState := func() {
		reboot()
		guest.Sh(`rm -rf /var/lib/cni /etc/cni`)
	}
	chained := func(settings string) conflist {
		network := exampleConflist("containerd").with("ip-masq", settings)
		// portmap needs xt_comment.
		network.Plugins = slices.DeleteFunc(network.Plugins, func(entry map[string]any) bool { return entry["type"] == "portmap" })
		return network
	}
	ipv4Only := func(network conflist) conflist {
		return network.with("bridge", `{"ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}}`)
	}

	itRunsNomadsConflist := func(backend string) {
		It("fails Nomad's conflist without the wrapper", func() {
			stock := newBareRuntime(&guest.Machine, parseConflist(nomadBridgeConflist), "/opt/cni/bin")
			Expect(stock.create("web", 8080).add()).To(MatchError(ContainSubstring("-m comment")))
		})

		It("runs it with the wrapper, and sweeps", func() {
			guest.Run("ip-masq", "install", "--nomad")
			guest.WriteFile(defaultPolicyFile, exemptIntranet)
			nomad := newBareRuntime(&guest.Machine, parseConflist(nomadBridgeConflist), "/opt/cni/ip-masq", "/opt/cni/bin")

			web := nomad.run("web", 8080)
			web.expectExempting("172.26.64.2")
			Expect(outside.Fetch(guest.Addr, "8080")).To(Equal("web"))
			Expect(web.check()).To(Succeed())
			Expect(backendsInUse(&guest.Machine)).To(ConsistOf(backend))

			By("losing the container, whose dead DNAT rule holds the port")
			deadChain := chainsOn(&guest.Machine, portmapChains)
			Expect(deadChain).To(HaveLen(1))
			web.vanish()
			successor := nomad.run("successor", 8080)
			Expect(outside.Fetch(guest.Addr, "8080")).To(Equal("successor"))
			successor.expectExempting("172.26.64.3")
			Expect(chainsOn(&guest.Machine, portmapChains)).NotTo(ContainElements(deadChain))

			Expect(successor.del()).To(Succeed())
			expectNothingOfOurs(&guest.Machine)
			Expect(chainsOn(&guest.Machine, portmapChains+`|172\.26\.64\.3`)).To(BeEmpty())

			By("uninstalling, which must give bridge's rules no comments either")
			last := nomad.run("last")
			guest.Run("ip-masq", "uninstall", "--nomad")
			Expect(last.seenBy(harness.Internet)).To(Equal(guest.Addr))
			expectNothingOfOurs(&guest.Machine)
		})
	}

	expectChainedPluginWorks := func(network conflist, backend string, more func(*bareContainer)) {
		GinkgoHelper()
		runtime := newBareRuntime(&guest.Machine, network, "/opt/cni/bin")
		web, lost := runtime.run("web"), runtime.run("lost")
		web.expectExempting("10.88.0.2")
		Expect(web.check()).To(Succeed())
		Expect(backendsInUse(&guest.Machine)).To(ConsistOf(backend))
		more(web)

		lost.vanish()
		Expect(guest.Run("ip-masq", "gc")).To(ContainSubstring("lost"))
		web.expectExempting("10.88.0.2")
		Expect(web.del()).To(Succeed())
		expectNothingOfOurs(&guest.Machine)
	}

	Context("and without nf_tables, NETMAP, IPv6 NAT or conntrack netlink", Ordered, ContinueOnFailure, func() {
		BeforeAll(func() { boot(harness.GuestSpec{Modules: nasModules, Iptables: "legacy"}) })
		BeforeEach(forgetState)

		It("lacks them", func() {
			for _, command := range []string{
				"iptables -t nat -A POSTROUTING -m comment --comment text",
				"iptables -t nat -A POSTROUTING -j NETMAP --to 0.0.0.0/0",
				"ip6tables -t nat -S",
				"nft add table inet probe",
				"modprobe nf_conntrack_netlink",
			} {
				_, err := guest.Try(strings.Fields(command)...)
				Expect(err).To(HaveOccurred(), command)
			}
		})

		itRunsNomadsConflist("iptables-legacy")

		DescribeTable("gives IDs that return in another order, after a reboot with saved rules, their own ports",
			func(launcher string) {
				machine := guest.Under(launcher)
				machine.Run("ip-masq", "install", "--nomad")
				machine.WriteFile(defaultPolicyFile, exemptIntranet)
				nomad := newBareRuntime(machine, parseConflist(nomadBridgeConflist), "/opt/cni/ip-masq", "/opt/cni/bin")
				ports := map[string]int{"alpha": 8001, "beta": 8002, "gamma": 8003}
				for _, id := range []string{"alpha", "beta", "gamma"} {
					nomad.run(id, ports[id])
				}
				restore := saveRules(machine)
				Expect(machine.Run("cat", "/etc/saved.v4")).To(And(ContainSubstring("172.26.64.4:80"), Not(ContainSubstring("-m comment"))))
				reboot()
				restore()

				returned := []string{"gamma", "beta", "alpha"}
				for i, id := range returned {
					nomad.run(id, ports[id]).expectExempting(fmt.Sprint("172.26.64.", 2+i))
				}
				for _, id := range returned {
					expectAnswerer(outside, machine, ports[id], id)
				}
			},
			Entry("with the census", "env"),
			Entry("with none, as before Linux 4.20", "old-kernel"),
		)

		It("runs the chained plugin, whose exemption beats another MASQUERADE rule", func() {
			expectChainedPluginWorks(ipv4Only(chained(`{}`)), "iptables-legacy", func(web *bareContainer) {
				Expect(guest.Run("ip-masq", "doctor")).To(And(ContainSubstring("xt_comment"), ContainSubstring("NETMAP")))
				_, err := guest.Try("ip-masq", "flows")
				Expect(err).To(MatchError(ContainSubstring("nf_conntrack_netlink")))
				_, err = guest.Try("ip-masq", "trace", "web", harness.Internet)
				Expect(err).To(MatchError(ContainSubstring("a trace needs nf_tables")))

				guest.Sh(`iptables -t nat -A POSTROUTING -s 10.88.0.0/16 -j MASQUERADE`)
				web.expectExempting("10.88.0.2")
			})
		})

		It("runs a dual-stack container with enableIPv6 off", func() {
			web := newBareRuntime(&guest.Machine, chained(`{"enableIPv6": false}`), "/opt/cni/bin").run("web")
			web.expectExempting("10.88.0.2")
			Eventually(web.seenBy).WithArguments(harness.Internet6).Should(Equal("fd00:88::2"))
			Expect(web.del()).To(Succeed())
			expectNothingOfOurs(&guest.Machine)
		})

		DescribeTable("refuses what cannot work, and leaves nothing",
			func(settings, remedy string) {
				web := newBareRuntime(&guest.Machine, chained(settings), "/opt/cni/bin").create("web")
				Expect(web.add()).To(MatchError(MatchRegexp(`(?s)"msg".*` + remedy)))
				expectNothingOfOurs(&guest.Machine)
				Expect(web.del()).To(Succeed())
			},
			Entry("IPv6 NAT", `{}`, "enableIPv6"),
			Entry("nftables", `{"enableIPv6": false, "backend": "nftables"}`, "nftables"),
			Entry("comments", `{"enableIPv6": false, "comments": "on"}`, "xt_comment"),
		)
	})

	Context("but with nf_tables", Ordered, ContinueOnFailure, func() {
		BeforeAll(func() { boot(harness.GuestSpec{Modules: nftModules, Iptables: "nft"}) })
		BeforeEach(forgetState)

		itRunsNomadsConflist("nftables")

		DescribeTable("runs the chained plugin for both families",
			func(settings, backend string) {
				expectChainedPluginWorks(chained(settings), backend, func(web *bareContainer) {
					Eventually(web.seenBy).WithArguments(harness.Intranet6).Should(Equal("fd00:88::2"))
					Expect(web.seenBy(harness.Internet6)).To(Equal(guest.Addr6))
					_, err := guest.Try("ip-masq", "trace", "web", harness.Internet)
					Expect(err).To(MatchError(ContainSubstring("nft_meta_bridge")))
				})
			},
			Entry("on the back end of its choice", `{}`, "nftables"),
			Entry("on iptables-nft", `{"backend": "iptables"}`, "iptables-nft"),
		)
	})
})
