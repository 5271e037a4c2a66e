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

// podmanPolicy gives .20 by the network's policy, .21 by a workload, and .22 or .23 by request.
const podmanPolicy = exemptIntranet + `
snat: [{to: 192.0.2.20}]
workloads:
- {match: {CONTAINER_NAME: "billing*", NETWORK_NAME: front}, snat: [{to: 192.0.2.21}]}
- {match: {K8S_POD_NAME: "older*"}, snat: [{to: 192.0.2.21}]}
allowRequests: {snatTo: [192.0.2.22, 192.0.2.23], interfaces: [wg0]}
`

var _ = Describe("podman 5", Label("podman", "podman5"), func() {
	It("gives 50 containers the right source for their first connection", func() {
		h := newPodmanHost("nftables", usualHelpers)
		fixed := h.addGateway()
		h.layVPN()
		h.install(podmanPolicy)
		h.Run("podman", "network", "create", "--subnet=10.89.2.0/24", "--label=ip-masq.snat-to=192.0.2.23", "later")

		type caller struct{ name, network, source string }
		callers := []caller{{"export", "front:ip-masq.gateway=fixed", fixed}, {"fetch", "front:ip-masq.interface=wg0", vpnAddress}}
		for range 8 {
			callers = append(callers,
				caller{"shop", "front", "192.0.2.20"}, caller{"billing", "podman", "192.0.2.20"},
				caller{"billing", "front", "192.0.2.21"}, caller{"older", "podman", "192.0.2.21"},
				caller{"billing", "later:ip-masq.snat-to=192.0.2.22", "192.0.2.22"}, caller{"shop", "later", "192.0.2.23"})
		}
		Expect(callers).To(HaveLen(50))
		// Five at a time, so that starts, stops and sweeps overlap.
		const script = `xargs -P 5 -L 1 sh -c 'echo "$3 $(podman run --rm --pull=never --name="$3" --network="$4" "$0" nc -w 30 "$1" "$2")"' "$@"`
		for batch := range slices.Chunk(callers, 10) {
			var input strings.Builder
			var want []string
			for i, c := range batch {
				fmt.Fprintf(&input, "%s%d %s\n", c.name, i, c.network)
				want = append(want, fmt.Sprintf("%s%d %s", c.name, i, c.source))
			}
			seen, err := h.TryInput(input.String(), "sh", "-c", script, "sh", harness.Image, harness.Internet, harness.SourcePort)
			Expect(strings.Split(seen, "\n"), err).To(ConsistOf(want))
		}
		expectNothingOfOurs(&h.Machine)
	})

	DescribeTable("follows pods, networks, reloads and restarts", func(firewall string) {
		h := newPodmanHost(firewall, usualHelpers)
		h.install(podmanPolicy)
		web := h.run("web", "--network=front", "--ip=10.89.1.9", "--publish=8080:80")
		expectWeb := func() {
			GinkgoHelper()
			Expect(web.seenBy(harness.Intranet)).To(Equal("10.89.1.9"))
			Expect(web.seenBy(harness.Internet)).To(Equal("192.0.2.20"))
			Eventually(h.outside.Fetch).WithArguments(h.Addr, "8080").Should(Equal("web"))
		}
		expectWeb()

		By("a pod, which has its own name, aardvark's names and a neighbour's published port")
		h.Run("podman", "pod", "create", "--name=billing", "--network=front")
		member := h.run("member", "--pod=billing")
		Expect(member.seenBy(harness.Internet)).To(Equal("192.0.2.21"))
		Eventually(member.seenOnPort).WithArguments("web", "80").Should(Equal("web"))
		Expect(member.seenOnPort(h.Addr, "8080")).To(Equal("web"))

		By("network connect and disconnect under a UDP stream")
		h.Run("podman", "network", "create", "--subnet=10.89.2.0/24", "--route=10.128.0.0/16,10.89.2.1",
			"--opt=no_default_route=true", "--label=ip-masq.snat-to=192.0.2.23", "partner")
		senders := h.noteSenders("udp dport 9005")
		stream := h.Start("stream", "nsenter", "--net="+h.inspect("web", "NetworkSettings.SandboxKey"), "sh", "-c",
			`while :; do while echo; do sleep 0.005; done | socat -u - UDP4-SENDTO:$0:9005,bind=:4000; done`, harness.Partner)
		Eventually(senders).Should(ConsistOf("192.0.2.20"))
		h.Run("podman", "network", "connect", "partner", "web")
		Eventually(senders).Should(ConsistOf("192.0.2.20", "192.0.2.23"))
		Expect(web.seenBy(harness.Partner)).To(Equal("192.0.2.23"))
		expectWeb()
		h.Run("podman", "network", "disconnect", "partner", "web")
		Expect(web.seenBy(harness.Partner)).To(Equal("192.0.2.20"))
		Expect(senders()).To(ConsistOf("192.0.2.20", "192.0.2.23"))
		h.outside.Run("nft", "flush", "set", "ip", "witness", "seen")
		Eventually(senders).Should(ConsistOf("192.0.2.20"))
		stream.Kill()

		By("network reload, with two networks and open connections")
		h.Run("podman", "network", "connect", "partner", "web")
		open := map[string]func() (string, error){
			"192.0.2.20": h.connect("web", harness.Internet), "192.0.2.23": h.connect("web", harness.Partner), "10.89.1.9": h.connect("web", harness.Intranet),
		}
		expectOpen := func() {
			GinkgoHelper()
			for source, seenAs := range open {
				Expect(seenAs()).To(Equal(source))
			}
		}
		expectOpen()
		h.Run("podman", "network", "reload", "--all")
		expectOpen()
		expectWeb()

		By("the same, with a sync while the veths are gone")
		h.replaceNetavark(`/usr/lib/podman/netavark "$@" || exit
			case "$*" in *teardown*) ip-masq sync >&2 ;; esac`)
		h.Run("podman", "network", "reload", "web")
		expectOpen()

		By("the commands, which take podman's names and short IDs")
		Expect(h.Run("ip-masq", "list", "--network=partner", h.inspect("web", "Id")[:12])).To(MatchRegexp(`web +podman/partner +eth1 .*\+request +live`))
		Expect(h.Run("ip-masq", "explain", "billing", harness.Internet)).To(And(ContainSubstring("192.0.2.21"), ContainSubstring(`CONTAINER_NAME is "billing"`)))
		Expect(h.Run("ip-masq", "flows", "192.0.2.23")).To(ContainSubstring("web"))
		expectTrace(&h.Machine, "billing", harness.Internet, "192.0.2.21")
		expectHealthy(&h.Machine, installedPlugin)

		By("a restart")
		h.Run("podman", "restart", "web")
		expectWeb()
		Expect(web.seenBy(harness.Partner)).To(Equal("192.0.2.23"))
		h.removeAll()
		expectNothingOfOurs(&h.Machine)
	},
		Entry("with netavark's nftables driver", "nftables"),
		Entry("with netavark's iptables driver", "iptables"),
	)

	It("gives the policy to IPv6, and to the steps of a build", func() {
		h := newPodmanHost("nftables", usualHelpers)
		h.install("nonMasqueradeCIDRs: [10.240.0.0/16, fd00:240::/32]\nsnat: [{to: 192.0.2.20}]")
		h.outside.Route("fd00:89::/64", h.Host)
		h.Run("podman", "network", "create", "--subnet=10.89.2.0/24", "--subnet=fd00:89::/64", "both")
		web := h.run("web", "--network=both", "--ip6=fd00:89::9")
		Eventually(web.seenBy).WithArguments(harness.Intranet6).Should(Equal("fd00:89::9"))
		Expect(web.seenBy(harness.Internet6)).To(Equal(h.Addr6))
		h.removeAll()

		h.WriteFile("/run/image/Containerfile", fmt.Sprintf("FROM %s\nRUN nc -w 30 %s %s\n", harness.Image, harness.Internet, harness.SourcePort))
		Expect(h.Run("podman", "build", "--pull=never", "--network=front", "/run/image")).To(ContainSubstring("\n192.0.2.20\n"))
		expectNothingOfOurs(&h.Machine)
	})

	It("lets a container out by wg0 or not at all", func() {
		h := newPodmanHost("nftables", usualHelpers)
		h.install(podmanPolicy)
		h.Start("watcher", "ip-masq", "sync", "--watch")
		senders := h.noteSenders("tcp dport " + harness.SourcePort)
		fetch := h.run("fetch", "--network=front:ip-masq.interface=wg0")
		Expect(fetch.seenBy(harness.Internet)).Error().To(HaveOccurred())

		h.layVPN()
		Eventually(fetch.seenBy).WithArguments(harness.Internet).Should(Equal(vpnAddress))
		h.Run("ip", "link", "delete", "wg0")
		Expect(fetch.seenBy(harness.Internet)).Error().To(HaveOccurred())
		Expect(senders()).To(ConsistOf(vpnAddress))
	})

	It("guards a container's address against its neighbours", func() {
		h := newPodmanHost("nftables", usualHelpers)
		h.install(podmanPolicy)
		h.run("billing", "--network=front", "--ip=10.89.1.9")
		h.run("forger", "--network=front")
		senders := h.noteSenders("udp dport 9005")
		const send = `echo | socat -u - UDP4-SENDTO:$0:9005,bind=10.89.1.9,ip-transparent; echo | socat -u - UDP4-SENDTO:$0:9005`
		h.Run("nsenter", "--net="+h.inspect("forger", "NetworkSettings.SandboxKey"), "sh", "-ec", send, harness.Internet)
		Eventually(senders).Should(ContainElement("192.0.2.20"))
		Expect(senders()).To(HaveLen(1))
	})

	It("leaves nothing of a start that fails", func() {
		h := newPodmanHost("nftables", usualHelpers)
		h.install(podmanPolicy)
		h.Run("podman", "network", "create", "--subnet=10.89.2.0/24", "side")
		expectFailure := func(message string, flags ...string) {
			GinkgoHelper()
			Expect(h.tryRun("web", append(flags, "--rm", "--publish=8080:80")...)).Error().To(MatchError(ContainSubstring(message)))
			expectNothingOfOurs(&h.Machine)
			Expect(rulesOn(&h.Machine)).NotTo(MatchRegexp(`dport 8080\b`))
			Expect(h.Run("ip", "-o", "link", "show", "type", "veth")).NotTo(ContainSubstring("master"))
		}
		expectFailure(`ip-masq: request: snatTo "192.0.2.21" is outside allowRequests.snatTo`, "--network=front", "--network=side:ip-masq.snat-to=192.0.2.21")
		expectFailure(`invalid ip-masq.interface "$(reboot)\""`, `--network=front:ip-masq.interface=$(reboot)"`)

		By("netavark's own refusal")
		expectFailure("netavark: ", "--network=front:host_interface_name="+harness.Uplink)

		By("a veth that cannot be found after netavark's setup")
		h.replaceNetavark(`for namespace; do :; done
			rename() { nsenter --net="$namespace" sh -c "ip link set $1 down; ip link set $1 name $2"; }
			case "$*" in *teardown*) rename hidden eth0 ;; esac
			/usr/lib/podman/netavark "$@" || exit
			case "$*" in *setup*) rename eth0 hidden ;; esac`)
		expectFailure(`ip-masq: looking for "eth0"`, "--network=front")
	})

	It("starts containers whatever else is amiss", func() {
		h := newPodmanHost("nftables", usualHelpers)
		h.install(podmanPolicy)

		By("a bad edit, also on a network that is made after it")
		h.WriteFile(defaultPolicyFile, "snat: [{to: nowhere}]")
		h.Run("podman", "network", "create", "--subnet=10.89.2.0/24", "later")
		web := h.run("web", "--network=later")
		Expect(web.seenBy(harness.Internet)).To(Equal("192.0.2.20"))
		h.WriteFile(defaultPolicyFile, podmanPolicy)

		By("an internal network")
		h.Run("podman", "network", "create", "--internal", "--subnet=10.89.3.0/24", "closed")
		h.run("db", "--network=closed:ip-masq.interface=wg0")
		Expect(h.Run("ip-masq", "list")).NotTo(ContainSubstring("closed"))
		Expect(h.Run("ip-masq", "doctor")).To(MatchRegexp(`warning +podman +the request of "db" has no effect`))

		By("a container that goes with no teardown")
		h.Run("nsenter", "--net="+h.inspect("web", "NetworkSettings.SandboxKey"), "ip", "link", "delete", "eth0")
		h.Run("ip-masq", "gc")
		expectNothingOfOurs(&h.Machine)

		By("calls that are not ours, or of an unknown form")
		h.replaceNetavark(`echo "$*"; cat; exit 3`)
		h.Run("touch", "/run/namespace")
		const input = `{"container": {"id": "c1"}}`
		for _, args := range []string{"version", "--rootless=true setup /run/namespace", "--rootless=false setup /run/namespace"} {
			said, err := h.TryInput(input, append([]string{netavarkLink}, strings.Fields(args)...)...)
			Expect(err).To(MatchError(ContainSubstring("exit status 3")))
			Expect(said).To(Equal(args + "\n" + input))
		}
		Expect(h.faults()).To(MatchRegexp(`fault +podman +.*unknown form`))
		h.Run("rm", "/run/namespace", "/run/netavark")

		By("the loss of the netavark that was noted, of the tool and of the policy's folder")
		h.Run("rm", "-r", installedPlugin, "/etc/cni/ip-masq.d")
		Expect(h.run("shop", "--network=front").seenBy(harness.Internet)).To(Equal(h.Addr))
		h.Run("podman", "rm", "--force", "shop")
		expectNothingOfOurs(&h.Machine)
	})

	DescribeTable("is joined by install, and as before after uninstall", func(helpers string, hasDropIn bool) {
		h := newPodmanHost("nftables", helpers)
		h.Run("podman", "pod", "create", "--name=billing", "--network=front")
		member, web := h.run("member", "--pod=billing"), h.run("web", "--network=front:ip-masq.snat-to=192.0.2.22")
		greedy := h.run("greedy", "--network=podman:ip-masq.snat-to=192.0.2.21")
		seenAs := h.connect("web", harness.Internet)
		Expect(seenAs()).To(Equal(h.Addr))
		h.WriteFile(defaultPolicyFile, podmanPolicy)
		state := func() string {
			return h.Sh(`nft --stateless list ruleset; ip rule
				find /usr/local/libexec /usr/lib/podman "$1" 2>&1 | sort
				find "$1" -type f -exec sha256sum {} + | sort`, h.settings)
		}
		before := state()

		Expect(h.Try("ip-masq", "install")).Error().To(MatchError(ContainSubstring("use --podman")))
		Expect(h.Run("ip-masq", "doctor")).To(ContainSubstring("ip-masq install --podman"))
		Expect(h.Run("ip-masq", "install", "--podman", "--dry-run")).To(ContainSubstring("Adopting 3 running containers"))
		Expect(state()).To(Equal(before))

		said := h.Sh("ip-masq install --podman 2>&1")
		Expect(said).To(ContainSubstring(`"greedy" gets the policy without its own request`))
		Expect(strings.Contains(said, "zz-ip-masq.conf")).To(Equal(hasDropIn), said)
		Expect(h.Run("podman", "info", "--format={{.Host.NetworkBackendInfo.Path}}")).To(Equal(netavarkLink))
		Expect(seenAs()).To(Equal(h.Addr))
		Expect(member.seenBy(harness.Internet)).To(Equal("192.0.2.21"))
		Expect(web.seenBy(harness.Internet)).To(Equal("192.0.2.22"))
		Expect(greedy.seenBy(harness.Internet)).To(Equal("192.0.2.20"))
		Expect(h.Run("ip-masq", "install", "--podman")).To(Equal("Nothing to change."))
		expectHealthy(&h.Machine, installedPlugin)
		Eventually(h.run("shop", "--network=front").seenOnPort).WithArguments("web", "80").Should(Equal("web"))
		h.Run("podman", "rm", "--force", "shop")

		By("a container that starts while the link is gone")
		h.Run("rm", netavarkLink)
		Expect(h.faults()).To(ContainSubstring("podman does not use ip-masq"))
		late := h.run("late", "--network=front")
		h.Run("ip-masq", "install", "--podman")
		Expect(late.seenBy(harness.Internet)).To(Equal("192.0.2.20"))
		h.Run("podman", "rm", "--force", "late")

		By("uninstall beside an API service, which has looked netavark up already")
		const socket = "unix:///run/podman.sock"
		service := h.Start("service", "podman", "system", "service", "--time=0", socket)
		Eventually(h.Try).WithArguments("podman", "--url="+socket, "ps").Should(ContainSubstring("web"))
		installed := state()
		h.Run("ip-masq", "uninstall", "--podman", "--dry-run")
		Expect(state()).To(Equal(installed))
		Expect(h.Run("ip-masq", "uninstall", "--podman")).To(ContainSubstring("Keeping " + netavarkLink))
		Expect(h.Run("podman", "--url="+socket, "run", "--rm", "--pull=never", "--network=front", harness.Image,
			"nc", "-w", "30", harness.Internet, harness.SourcePort)).To(Equal(h.Addr))
		service.Stop()

		Eventually(h.Try).WithArguments("ip-masq", "uninstall", "--podman").ShouldNot(ContainSubstring("Keeping"))
		Expect(state()).To(Equal(before))
		expectNothingOfOurs(&h.Machine)
		Expect(seenAs()).To(Equal(h.Addr))
		Expect(web.seenBy(harness.Internet)).To(Equal(h.Addr))
		h.removeAll()
	},
		Entry("with a distribution's search path", usualHelpers, false),
		Entry("with a build that has its own folder", ownHelpers, true),
	)
})
