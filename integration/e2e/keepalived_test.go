//go:build e2e

package e2e_test

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const vrrpV4, vrrpV6 = "192.0.2.100", "2001:db8::100"

// vrrpHost has one container, and sync --watch.
type vrrpHost struct {
	*harness.Host
	netns string
}

func newVRRPHost(h *harness.Host, policy string) vrrpHost {
	GinkgoHelper()
	h.InstallPlugin()
	h.WriteFile(defaultPolicyFile, policy)
	network := exampleConflist("containerd")
	network.Plugins = slices.DeleteFunc(network.Plugins, func(entry map[string]any) bool { return entry["type"] == "portmap" })
	web := newBareRuntime(&h.Machine, network, "/opt/cni/bin").run("web")
	h.Start("watcher", "ip-masq", "sync", "--watch")
	return vrrpHost{h, web.conf.NetNS}
}

// startKeepalived uses the manual's recipe, with this segment's names.
func (h vrrpHost) startKeepalived() {
	GinkgoHelper()
	page, err := os.ReadFile(harness.ProjectPath("docs/gateway.md"))
	Expect(err).NotTo(HaveOccurred())
	recipe := regexp.MustCompile("(?s)global_defs {.*?\n```").FindString(string(page))
	Expect(recipe).To(ContainSubstring("advert_int 0.1"))
	h.WriteFile("/etc/keepalived/keepalived.conf",
		strings.NewReplacer("```", "", "eth0", harness.Uplink, "10.2.1.100", vrrpV4, "2001:db8:2:1::100", vrrpV6).Replace(recipe))
	h.Start("keepalived", harness.ProjectPath(".cache/keepalived/usr/sbin/keepalived"), "--dont-fork", "--log-console", "--vrrp", "--no-syslog")
}

func (h vrrpHost) holds() bool { return strings.Contains(h.Run("ip", "address"), " "+vrrpV4+"/") }

// stream is an open connection, on which the server tells the client's address at each line.
type stream struct {
	net.Conn
	lines *bufio.Reader
}

func (h vrrpHost) open(server string, patience time.Duration) (stream, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := h.DialFrom(ctx, h.netns, net.JoinHostPort(server, harness.StreamPort))
	return stream{conn, bufio.NewReader(conn)}, err
}

func (s stream) ask(patience time.Duration) (string, error) {
	if err := s.SetDeadline(time.Now().Add(patience)); err != nil {
		return "", err
	}
	if _, err := fmt.Fprintln(s); err != nil {
		return "", err
	}
	line, err := s.lines.ReadString('\n')
	return strings.TrimSpace(line), err
}

// seenAs gives up on a new connection long before the kernel would send its first packet again.
func (h vrrpHost) seenAs(server string) (string, error) {
	s, err := h.open(server, 100*time.Millisecond)
	if err != nil {
		return "", err
	}
	defer func() { _ = s.Close() }()
	return s.ask(time.Second)
}

var _ = Describe("a floating address", Label("gateway", "keepalived"), func() {
	It("follows Debian's keepalived through a split, a holder that cannot forward, and its death", func() {
		outside := harness.NewOutside()
		machines := []*harness.Host{outside.NewHost("sender"), outside.NewHost("first"), outside.NewHost("second")}
		policy := fmt.Sprintf(`gateways: [{name: partner, floating: [%s, %q], from: %s, nodes: [{address: %s}, {address: %s}]}]
snat: [{gateway: partner, protocol: tcp, ports: [%s]}]`, vrrpV4, vrrpV6, machines[0].Addr, machines[1].Addr, machines[2].Addr, harness.StreamPort)
		outside.Run("nft", `table inet witness { chain in { type filter hook prerouting priority -400;
			tcp dport `+harness.StreamPort+` ip saddr != `+vrrpV4+` counter; tcp dport `+harness.StreamPort+` ip6 saddr != `+vrrpV6+` counter; }; }`)
		var hosts []vrrpHost
		for _, m := range machines {
			hosts = append(hosts, newVRRPHost(m, policy))
		}
		sender, candidates := hosts[0], hosts[1:]
		for _, h := range candidates {
			h.startKeepalived()
		}

		seenAs := map[string]string{harness.Internet: vrrpV4, harness.Internet6: vrrpV6}
		expectNewConnections := func(from ...vrrpHost) {
			GinkgoHelper()
			for _, h := range from {
				for server, want := range seenAs {
					Eventually(h.seenAs, "2m", "10ms").WithArguments(server).Should(Equal(want), h.Name)
				}
			}
		}
		holders := func() []vrrpHost {
			return slices.DeleteFunc(slices.Clone(candidates), func(h vrrpHost) bool { return !h.holds() })
		}
		roles := func() (holder, standby vrrpHost) {
			GinkgoHelper()
			Eventually(holders).Should(And(HaveLen(1), ContainElement(Not(BeZero()), &holder)))
			return holder, candidates[1-slices.Index(candidates, holder)]
		}
		roles()
		expectNewConnections(hosts...)

		type owned struct {
			stream
			host, want string
		}
		var streams []owned
		// Ten from the sender, and two from each of the others.
		for _, h := range append(slices.Repeat([]vrrpHost{sender}, 5), candidates...) {
			for server, want := range seenAs {
				var s stream
				Eventually(func() (err error) { s, err = h.open(server, time.Second); return err }).Should(Succeed())
				DeferCleanup(s.Close)
				streams = append(streams, owned{s, h.Name, want})
			}
		}
		expectOpenConnections := func() {
			GinkgoHelper()
			for _, s := range streams {
				Expect(s.ask(2*time.Minute)).To(Equal(s.want), "from %s", s.host)
			}
		}
		expectOpenConnections()

		By("a split, in which each holds the address")
		for _, h := range candidates {
			h.Run("nft", "table ip split { chain in { type filter hook input priority 0; ip protocol vrrp drop; }; }")
		}
		Eventually(holders).Should(HaveLen(2))
		for _, h := range hosts {
			for server, want := range seenAs {
				// The one whose announcement came last has all replies, so the other's own containers get none.
				if seen, err := h.seenAs(server); err == nil {
					Expect(seen).To(Equal(want))
				}
			}
		}
		expectNewConnections(sender)
		for _, h := range candidates {
			h.Run("nft", "delete table ip split")
		}
		holder, standby := roles()
		expectNewConnections(hosts...)
		expectOpenConnections()

		By("a holder that cannot forward")
		holder.Sh("echo 0 >/proc/sys/net/ipv4/ip_forward")
		Eventually(holders, "2m").Should(ConsistOf(standby))
		holder.Sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
		expectNewConnections(hosts...)
		expectOpenConnections()
		Eventually(complaintsOn).WithArguments(holder.Host).Should(BeEmpty())

		By("the holder's death")
		holder, standby = roles()
		streams = slices.DeleteFunc(streams, func(s owned) bool { return s.host == holder.Name })
		died := time.Now()
		holder.PowerOff()
		expectNewConnections(sender, standby)
		AddReportEntry("from the holder's death to new connections from the sender and the standby, in both families", time.Since(died))
		expectOpenConnections()
		Expect(strings.Count(outside.Run("nft", "list", "table", "inet", "witness"), "counter packets 0 ")).To(Equal(2), "packets from another source")
	})
})
