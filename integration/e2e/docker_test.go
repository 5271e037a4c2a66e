//go:build e2e

package e2e_test

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const dockerPolicy = exemptIntranet + `
snat: [{to: 192.0.2.20, destinations: [10.128.0.0/16]}]
workloads:
  - {match: {CONTAINER_NAME: "billing-*"}, snat: {to: 192.0.2.21}}
  - {match: {COMPOSE_PROJECT: shop, COMPOSE_SERVICE: api}, snat: {to: 192.0.2.21}}
allowRequests: {snatTo: [192.0.2.22, 192.0.2.23], interfaces: [wg0]}
`

const (
	asksFor22     = "--label=ip-masq.snat-to=192.0.2.22"
	legacyIPTools = `for tool in iptables ip6tables; do update-alternatives --quiet --set $tool /usr/sbin/$tool-legacy; done`
)

// stableRules leaves out the counters and times, which differ from one listing to the next.
func stableRules(h *dockerHost) string {
	return regexp.MustCompile(`(?m)^#.*|\[\d+:\d+\]|packets \d+ bytes \d+`).ReplaceAllString(rulesOn(&h.Machine), "")
}

var _ = Describe("Docker", Label("docker"), func() {
	// expectTries returns once a container has sent its first packet again, so the first has had its fate.
	expectTries := func(sent func() string) {
		GinkgoHelper()
		Eventually(func() (int, error) { return strconv.Atoi(sent()) }).Should(BeNumerically(">=", 2))
	}

	It("gives 50 containers the right source for their first connection", func() {
		h := newDockerHost("")
		fixed := h.addGateway()
		h.layVPN()
		h.install(dockerPolicy)
		h.Run("docker", "network", "create", "--label=ip-masq.snat-to=192.0.2.23", "later")

		want := map[string]string{"export": fixed, "fetch": vpnAddress}
		h.run("export", harness.Internet, "--label=ip-masq.gateway=fixed")
		h.run("fetch", harness.Internet, "--label=ip-masq.interface=wg0")
		for i := range 8 {
			var burst sync.WaitGroup
			for _, c := range []struct{ name, listener, flag, source string }{
				{"plain", harness.Internet, "--network=bridge", h.Addr},
				{"exempt", harness.Intranet, "--network=bridge", ""},
				{"partner", harness.Partner, "--network=bridge", "192.0.2.20"},
				{"billing", harness.Internet, "--network=bridge", "192.0.2.21"},
				{"asking", harness.Internet, asksFor22, "192.0.2.22"},
				{"later", harness.Internet, "--network=later", "192.0.2.23"},
			} {
				name := fmt.Sprint(c.name, "-", i)
				want[name] = c.source
				burst.Go(func() {
					defer GinkgoRecover()
					h.run(name, c.listener, c.flag)
				})
			}
			burst.Wait()
		}
		Expect(want).To(HaveLen(50))
		for name, source := range want {
			if source == "" {
				source = h.address(name, "bridge")
			}
			h.expectFirstSeenAs(name, source)
		}

		By("asking the commands, by Docker's names and short IDs")
		h.awaitRecords(50)
		expectHealthy(&h.Machine, installedPlugin)
		expectTrace(&h.Machine, "billing-3", harness.Internet, "192.0.2.21")
		short := h.Run("docker", "ps", "--quiet", "--filter=name=asking-3")
		Expect(h.Run("ip-masq", "explain", short, harness.Internet)).To(ContainSubstring("192.0.2.22"))
		Expect(h.Run("ip-masq", "list")).To(MatchRegexp(`(?m)^.*docker/later.*later-3|later-3.*docker/later`))
		Expect(workload{&h.Machine, []string{"docker", "exec", "billing-3"}}.seenBy(harness.Internet)).To(Equal("192.0.2.21"))
		Expect(h.Run("ip-masq", "flows")).To(MatchRegexp(`billing-3.*192\.0\.2\.21|192\.0\.2\.21.*billing-3`))
	})

	It("follows compose, network connect, a rename, a build, and a network with masquerade off", func() {
		h := newDockerHost("")
		h.install(dockerPolicy)

		By("compose")
		command := `[sh, -c, 'nc -w 300 ` + harness.Internet + ` ` + harness.SourcePort + ` </dev/null']`
		h.WriteFile("/var/lib/shop/compose.yaml", fmt.Sprintf(`services:
  api: {image: %[1]q, command: %[2]s}
  mail: {image: %[1]q, command: %[2]s, labels: {ip-masq.snat-to: 192.0.2.22}}
`, harness.Image, command))
		h.Run("docker-compose", "--project-directory=/var/lib/shop", "up", "--detach")
		h.expectFirstSeenAs("shop-api-1", "192.0.2.21")
		h.expectFirstSeenAs("shop-mail-1", "192.0.2.22")

		By("a network with masquerade off, whose bridge has a name of its own")
		h.Run("docker", "network", "create", "--opt=com.docker.network.bridge.enable_ip_masquerade=false", "--opt=com.docker.network.bridge.name=routed0", "routed")
		Eventually(h.Run).WithArguments("nft", "list", "set", "inet", "cni_ip_masq_docker", "bridges").Should(ContainSubstring("routed0"))
		routed := h.run("routed", harness.Partner, "--network=routed")
		h.expectFirstSeenAs("routed", "192.0.2.20")
		Expect(routed.seenBy(harness.Internet)).To(Equal(h.address("routed", "routed")))

		By("network connect and disconnect")
		h.Run("docker", "network", "create", "--label=ip-masq.snat-to=192.0.2.23", "second")
		web := h.run("web", harness.Internet)
		h.expectFirstSeenAs("web", h.Addr)
		h.Run("docker", "network", "connect", "second", "web")
		h.Run("docker", "network", "disconnect", "bridge", "web")
		Expect(h.Run("docker", "exec", "web", "nc", "-w", "60", harness.Internet, harness.SourcePort)).To(Equal("192.0.2.23"))
		h.awaitRecords(2)
		Expect(h.Run("ip-masq", "list")).To(And(ContainSubstring("eth1"), Not(ContainSubstring("docker/bridge"))))

		By("a rename")
		h.Run("docker", "network", "connect", "bridge", "web")
		h.Run("docker", "network", "disconnect", "second", "web")
		Eventually(web.seenBy).WithArguments(harness.Internet).Should(Equal(h.Addr))
		h.Run("docker", "rename", "web", "billing-web")
		web.enter[2] = "billing-web"
		Eventually(web.seenBy).WithArguments(harness.Internet).Should(Equal("192.0.2.21"))

		By("IPv6, which this Docker does not masquerade")
		h.Sh(`echo 1 >/proc/sys/net/ipv6/conf/all/forwarding`)
		h.outside.Route("fd00:d::/64", h.Host)
		h.WriteFile("/etc/cni/ip-masq.d/six.yaml", "allowRequests: {masqueradeCIDRs: ['::/0']}\n")
		Eventually(h.Run).WithArguments("nft", "list", "table", "inet", "cni_ip_masq_docker").Should(MatchRegexp(`ip6 daddr @\w+ drop`))
		h.Run("docker", "network", "create", "--ipv6", "--subnet=fd00:d::/64", "six")
		h.run("six", harness.Internet6, "--network=six", "--label=ip-masq.masquerade-cidrs=2001:db8:113::/48")
		h.expectFirstSeenAs("six", h.Addr6)
		h.Run("docker", "rm", "--force", "six")

		By("a BuildKit build, whose image carries a request and a workload's compose labels")
		h.WriteFile("/var/lib/build/Dockerfile", fmt.Sprintf(`FROM %s
RUN nc -w 60 %s %s </dev/null >/seen
LABEL ip-masq.snat-to=192.0.2.22 com.docker.compose.project=shop com.docker.compose.service=api com.docker.compose.config-hash=1
`, harness.Image, harness.Partner, harness.SourcePort))
		h.Run("env", "DOCKER_BUILDKIT=1", "docker", "build", "--tag=localhost/greedy", "/var/lib/build")
		call := []string{"localhost/greedy", "sh", "-c", `cat /seen; nc -w 60 ` + harness.Internet + ` ` + harness.SourcePort}
		Expect(h.Run(append([]string{"docker", "run", "--rm"}, call...)...)).To(Equal("192.0.2.20\n" + h.Addr))
		Expect(h.Run(append([]string{"docker", "run", "--rm", "--label=ip-masq.snat-to=192.0.2.23"}, call...)...)).To(HaveSuffix("192.0.2.23"))
		Expect(h.watcher.Log()).To(ContainSubstring("from its image, which is ignored"))
		h.awaitRecords(2)
	})

	It("holds the right sources through a restart of dockerd, a flush and a reboot", func() {
		h := newDockerHost("")
		h.install(dockerPolicy)
		h.Run("docker", "network", "create", "--opt=com.docker.network.bridge.name=apps0", "apps")
		Eventually(h.Run).WithArguments("cat", "/var/lib/cni/ip-masq/docker/state.json").Should(ContainSubstring("apps0"))
		h.run("billing-1", harness.Internet, "--restart=always")
		h.run("asking", harness.Internet, "--restart=unless-stopped", "--network=apps", asksFor22)
		expectStarts := func(starts int) {
			GinkgoHelper()
			h.expectFirstSeenAs("billing-1", slices.Repeat([]string{"192.0.2.21"}, starts)...)
			h.expectFirstSeenAs("asking", slices.Repeat([]string{"192.0.2.22"}, starts)...)
			h.awaitRecords(2)
		}
		expectStarts(1)

		h.dockerd.Stop()
		h.startDockerd()
		expectStarts(2)

		By("saving the rules, and losing the hold")
		h.Sh(`nft list table bridge cni_ip_masq_docker >/run/saved; nft list table inet cni_ip_masq_docker >>/run/saved; unshare --net nft -f /run/saved`)
		h.Run("nft", "flush table inet cni_ip_masq_docker; delete table bridge cni_ip_masq_docker")
		h.awaitRecords(2)

		h.Reboot()
		h.holdSpareAddresses()
		h.startWatcher()
		h.startDockerd()
		expectStarts(3)
	})

	It("lets nobody leave with a wrong source while the watcher is stopped", func() {
		h := newDockerHost(legacyIPTools)
		h.install(exemptIntranet + "snat: [{to: 192.0.2.20, destinations: [10.128.0.0/16]}]\n" +
			`workloads: [{match: {CONTAINER_NAME: "billing-*"}, snat: {to: 192.0.2.21, destinations: [203.0.113.0/24]}}]`)
		stays := h.run("billing-stays", harness.Internet)
		h.run("billing-goes", harness.Internet)
		h.expectFirstSeenAs("billing-goes", "192.0.2.21")
		address := h.address("billing-goes", "bridge")
		h.awaitRecords(2)
		h.watcher.Stop()
		Expect(stays.seenBy(harness.Internet)).To(Equal("192.0.2.21"))

		By("giving a workload's address to a newcomer")
		h.Run("docker", "rm", "--force", "billing-goes")
		senders, sent := h.noteSenders("ip daddr "+harness.Internet), h.countForwarded(address)
		heir := h.run("heir", harness.Internet, "--publish=8080:80")
		Expect(h.address("heir", "bridge")).To(Equal(address))
		expectTries(sent)
		Expect(senders()).To(BeEmpty())
		Expect(h.faults()).To(And(ContainSubstring("sync --watch"), ContainSubstring("is held")))

		By("all that does not depend on who it is")
		Expect(heir.seenBy(harness.Intranet)).To(Equal(address))
		Expect(heir.seenBy(harness.Partner)).To(Equal("192.0.2.20"))
		Expect(heir.seenBy(harness.Gateway)).To(Equal(h.Addr))
		Expect(h.outside.Fetch(h.Addr, "8080")).To(Equal("here"))
		Expect(h.Run("docker", "exec", "heir", "nc", h.address("billing-stays", "bridge"), "80")).To(Equal("here"))

		By("a network that it has not heard of, and a bridge that is not Docker's")
		h.Run("docker", "network", "create", "unheard")
		h.run("billing-new", harness.Internet, "--network=unheard")
		h.startWatcher()
		h.expectFirstSeenAs("heir", h.Addr)
		h.expectFirstSeenAs("billing-new", "192.0.2.21")
		h.Sh(`ip netns add guest; ip link add br-lan up type bridge; ip address add 172.30.0.1/24 dev br-lan
			ip link add vethguest up master br-lan type veth peer eth0 netns guest; iptables -I FORWARD -i br-lan -j ACCEPT; iptables -I FORWARD -o br-lan -j ACCEPT
			ip -n guest link set eth0 up; ip -n guest address add 172.30.0.2/24 dev eth0; ip -n guest route add default via 172.30.0.1`)
		Eventually(workload{&h.Machine, []string{"ip", "netns", "exec", "guest"}}.seenBy).WithArguments(harness.Internet).Should(Equal("172.30.0.2"))

		By("sweeping, with no watcher")
		h.awaitRecords(3)
		h.watcher.Stop()
		h.Run("docker", "rm", "--force", "billing-new")
		Expect(h.Run("ip-masq", "gc")).NotTo(BeEmpty())
		Expect(h.Run("ip-masq", "list")).NotTo(ContainSubstring("billing-new"))
	})

	It("gives a container no way out but by its interface, and none while its request is refused", func() {
		h := newDockerHost("")
		h.install(dockerPolicy)
		senders := h.noteSenders("ip daddr " + harness.Internet)
		fetch := h.run("fetch", harness.Internet, "--label=ip-masq.interface=wg0")
		h.awaitRecordOf("fetch")
		Expect(fetch.seenBy(harness.Internet)).Error().To(HaveOccurred())
		Expect(senders()).To(BeEmpty())
		h.layVPN()
		Eventually(fetch.seenBy).WithArguments(harness.Internet).Should(Equal(vpnAddress))
		h.Run("ip", "link", "delete", "wg0")
		Expect(fetch.seenBy(harness.Internet)).Error().To(HaveOccurred())
		h.Run("docker", "rm", "--force", "fetch")

		By("a refused request, whose label stays text")
		sent := h.countForwarded("172.17.0.2")
		h.run("greedy", harness.Internet, "--label=ip-masq.snat-to=192.0.2.20")
		h.run("rude", harness.Internet, "--label=ip-masq.snat-to=\x1b[2J$(reboot)")
		Eventually(h.watcher.Log).Should(And(MatchRegexp(`greedy.* is held: .*allowRequests`), MatchRegexp(`rude.* is held: `)))
		Expect(h.faults()).To(And(MatchRegexp(`greedy.* is held: .*allowRequests`), Not(ContainSubstring("\x1b"))))
		Expect(h.watcher.Log()).NotTo(ContainSubstring("\x1b"))
		Expect(h.Try("ip-masq", "install", "--docker")).Error().To(MatchError(ContainSubstring("allowRequests")))
		expectTries(sent)
		Expect(senders()).To(ConsistOf(vpnAddress))
		h.WriteFile("/etc/cni/ip-masq.d/more.yaml", "allowRequests: {snatTo: [192.0.2.20]}\n")
		h.expectFirstSeenAs("greedy", "192.0.2.20")
	})

	DescribeTable("leaves an exemption out where Docker 28's rule would drop the replies", func(preparation string, shuts ...string) {
		h := newDockerHost(preparation)
		h.install(dockerPolicy)
		for i, shut := range shuts {
			name, address := fmt.Sprint("shut-", i), fmt.Sprint("172.17.0.", 2+i)
			h.Sh(shut, address)
			h.run(name, harness.Intranet)
			Expect(h.address(name, "bridge")).To(Equal(address))
			h.awaitRecordOf(name)
			shutIn := workload{&h.Machine, []string{"docker", "exec", name}}
			Eventually(shutIn.seenBy).WithArguments(harness.Intranet).Should(Equal(h.Addr))
			Eventually(shutIn.seenBy).WithArguments(harness.Partner).Should(Equal("192.0.2.20"))
		}
		Expect(h.faults()).To(MatchRegexp(`fault +docker .*allow-direct-routing, trusted_host_interfaces`))

		By("trusting the uplink")
		address := fmt.Sprint("172.17.0.", 2+len(shuts))
		h.Sh(`iptables -t raw -A PREROUTING -d "$1" -i "$2" -j ACCEPT; `+shuts[0], address, harness.Uplink)
		h.run("trusting", harness.Intranet)
		h.expectFirstSeenAs("trusting", address)
	},
		Entry("in iptables-nft and in nftables", "", `iptables -t raw -A PREROUTING -d "$1" ! -i docker0 -j DROP`,
			`nft "table ip docker-bridges { chain raw-PREROUTING { type filter hook prerouting priority raw; ip daddr $1 iifname != docker0 counter drop; }; }"`),
		Entry("in iptables-legacy", legacyIPTools, `iptables -t raw -A PREROUTING -d "$1" ! -i docker0 -j DROP`),
	)

	It("adopts running containers at install, and leaves Docker as it was at uninstall", func() {
		h := newDockerHost("")
		h.Run("docker", "network", "create", "--internal", "inside")
		h.run("hidden", harness.Internet, "--network=inside")
		web := h.run("billing-web", harness.Intranet)
		h.expectFirstSeenAs("billing-web", h.Addr)
		const checksums = `find /etc/docker /etc/systemd -type f | sort | xargs sha256sum`
		rules, files := stableRules(h), h.Sh(checksums)
		h.Start("open", "docker", "exec", "billing-web", "sh", "-c",
			`(echo; until [ -e /go ]; do sleep 0.1; done; echo; sleep 300) | nc `+harness.Internet+` `+harness.StreamPort+` >/answers`)
		answers := func() []string {
			text, _ := h.Try("docker", "exec", "billing-web", "cat", "/answers")
			return strings.Fields(text)
		}
		Eventually(answers).Should(HaveLen(1))

		h.WriteFile(defaultPolicyFile, dockerPolicy)
		Expect(h.Try("ip-masq", "install")).Error().To(MatchError(ContainSubstring("--docker")))
		Expect(h.Try("env", "DOCKER_HOST=ssh://elsewhere", "ip-masq", "install", "--docker")).Error().To(MatchError(ContainSubstring("DOCKER_HOST")))
		Expect(h.Run("ip-masq", "install", "--docker", "--dry-run")).To(ContainSubstring("1 running container"))
		Expect(stableRules(h)).To(Equal(rules))
		Expect(h.Sh(`ip-masq install --docker 2>&1`)).To(ContainSubstring("systemctl enable --now ip-masq"))
		Expect(web.seenBy(harness.Intranet)).To(Equal(h.address("billing-web", "bridge")))
		Expect(web.seenBy(harness.Internet)).To(Equal("192.0.2.21"))
		h.Run("docker", "exec", "billing-web", "touch", "/go")
		Eventually(answers).Should(Equal([]string{h.Addr, h.Addr}))

		By("one sync in place of a watcher")
		h.run("asking", harness.Internet, asksFor22)
		h.Run("ip-masq", "sync")
		h.expectFirstSeenAs("asking", "192.0.2.22")

		h.startWatcher()
		h.awaitRecords(2)
		h.Run("ip-masq", "uninstall", "--docker", "--dry-run")
		h.awaitRecords(2)
		h.Run("ip-masq", "uninstall", "--docker")
		expectNothingOfOurs(&h.Machine)
		Expect(stableRules(h)).To(Equal(rules))
		Expect(h.Sh(checksums)).To(Equal(files))
		Expect(web.seenBy(harness.Intranet)).To(Equal(h.Addr))
		h.run("after", harness.Internet, asksFor22)
		h.expectFirstSeenAs("after", h.Addr)
		expectNothingOfOurs(&h.Machine)

		By("installing again, under the same watcher")
		h.Run("ip-masq", "install", "--docker")
		h.run("again", harness.Internet, asksFor22)
		h.expectFirstSeenAs("again", "192.0.2.22")

		By("removing either package")
		h.Run("cp", installedPlugin, "/usr/bin/")
		for script, verb := range map[string]string{"deb-prerm": "remove", "rpm-preun": "0"} {
			h.Run("ip-masq", "install", "--docker")
			h.Run("sh", harness.ProjectPath("deploy/packages/"+script), verb)
			expectNothingOfOurs(&h.Machine)
		}
	})
})
