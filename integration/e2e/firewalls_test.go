//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// hostFirewall is one that a distribution starts at boot, with its default settings.
type hostFirewall struct {
	start func(*harness.Host)
	// reload forgets all that is not in its files, and command starts each line of a remedy.
	reload, command string
}

// unpackFirewalls gives a host the files of Debian's packages, which only it sees.
func unpackFirewalls(h *harness.Host) {
	GinkgoHelper()
	h.Sh(`cp -rn "$1/etc" "$1/usr" /; cp -rn "$1/lib/ufw" /usr/lib/`, harness.ProjectPath(".cache/firewalls"))
}

func startFirewalld(h *harness.Host) {
	GinkgoHelper()
	unpackFirewalls(h)
	h.WriteFile("/run/dbus/bus.conf", `<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
		<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`)
	h.Start("dbus", "dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf")
	Eventually(h.Try).WithArguments("ls", "/run/dbus/system_bus_socket").ShouldNot(BeEmpty())
	h.Start("firewalld", "firewalld", "--nofork", "--nopid")
	Eventually(h.Try, "3m").WithArguments("nft", "list", "tables").Should(ContainSubstring("inet firewalld"))
	Eventually(h.Try, "3m").WithArguments("firewall-cmd", "--state").Should(Equal("running"))
}

func startUFW(h *harness.Host) {
	GinkgoHelper()
	unpackFirewalls(h)
	// This is what the package's own script does.
	h.Sh(`cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw/; ufw --force enable`)
}

// loading returns the start of a firewall that is only a file, and the command that loads it.
func loading(command string, files map[string]string) func(*harness.Host) {
	return func(h *harness.Host) {
		for path, content := range files {
			h.WriteFile(path, content)
		}
		h.Sh(command)
	}
}

const (
	loadNFT  = "nft -f /etc/nftables.conf"
	savedNFT = `table inet filter
delete table inet filter
table inet filter {
	chain input { type filter hook input priority 0; policy drop; ct state established,related accept; iifname { "up0", "cni0" } meta l4proto ipv6-icmp accept; }
	chain forward { type filter hook forward priority 0; policy drop; }
	chain output { type filter hook output priority 0; policy drop; ct state established,related accept; meta l4proto ipv6-icmp accept; }
}`
	loadIPTables  = "iptables-restore </etc/iptables/rules.v4; ip6tables-restore </etc/iptables/rules.v6"
	savedIPTables = `*filter
:INPUT DROP [0:0]
:FORWARD ACCEPT [0:0]
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -i up0 -p %[1]s -j ACCEPT
-A INPUT -i cni0 -p %[1]s -j ACCEPT
-A FORWARD -j REJECT --reject-with %[2]s
COMMIT
`
)

func complaintsOn(h *harness.Host) []finding {
	GinkgoHelper()
	var report struct{ Findings []finding }
	text, _ := h.Try("ip-masq", "doctor", "--json") // a fault makes it exit 1
	Expect(json.Unmarshal([]byte(text), &report)).To(Succeed())
	return slices.DeleteFunc(report.Findings, func(f finding) bool { return f.Level == "ok" || f.Check == "install" })
}

var _ = DescribeTable("doctor's remedies open a firewall at both ends of a gateway, for good:", Label("gateway", "firewall"), func(firewall hostFirewall) {
	outside := harness.NewOutside()
	outside.AddSourcePort("22")
	sender, gateway := outside.NewHost("sender"), outside.NewHost("gateway")
	hosts := []*harness.Host{gateway, sender}
	policy := "gateways: [{name: fixed, from: 192.0.2.0/24, nodes: [" + holdFixedAddresses(outside, &gateway.Machine, 1) + "]}]\n" +
		"snat: [{gateway: fixed, protocol: tcp, ports: [22]}]\n"
	for _, h := range hosts {
		firewall.start(h)
		h.InstallPlugin()
		h.WriteFile(defaultPolicyFile, policy)
		h.Run("ip-masq", "sync")
	}
	network := exampleConflist("containerd")
	network.Plugins = slices.DeleteFunc(network.Plugins, func(entry map[string]any) bool { return entry["type"] == "portmap" })
	web := newBareRuntime(&sender.Machine, network, "/opt/cni/bin").run("web")
	Expect(web.seenOnPort(harness.Internet, "22")).Error().To(HaveOccurred())

	for _, h := range hosts {
		found := slices.DeleteFunc(complaintsOn(h), func(f finding) bool { return f.Remedy[0] == '#' })
		Expect(found).NotTo(BeEmpty())
		for _, f := range found {
			GinkgoWriter.Printf("%s: %s\n%s\n", h.Name, f.Message, f.Remedy)
			Expect(f.Remedy).To(MatchRegexp("^" + firewall.command))
			h.Sh(f.Remedy)
		}
	}
	expectOpen := func() {
		GinkgoHelper()
		v4, v6 := fixedAddresses(1)
		Eventually(web.seenOnPort).WithArguments(harness.Internet, "22").Should(Equal(v4))
		Eventually(web.seenOnPort).WithArguments(harness.Internet6, "22").Should(Equal(v6))
		Expect(web.seenBy(harness.Internet)).To(Equal(sender.Addr))
		for _, h := range hosts {
			Eventually(complaintsOn).WithArguments(h).Should(BeEmpty(), h.Name)
		}
	}
	expectOpen()

	By("the firewall's reload")
	for _, h := range hosts {
		h.Sh(firewall.reload)
	}
	expectOpen()
	Expect(outside.Fetch(gateway.Addr, "81")).Error().To(MatchError(MatchRegexp("timeout|no route")), "other ports stay closed, and do not refuse")
},
	Entry("firewalld", hostFirewall{startFirewalld, "firewall-cmd --reload", "firewall-cmd "}),
	Entry("ufw", hostFirewall{startUFW, "ufw reload", "ufw "}),
	Entry("nftables.conf", hostFirewall{loading(loadNFT, map[string]string{"/etc/nftables.conf": savedNFT}), loadNFT, "nft "}),
	Entry("iptables' saved rules", hostFirewall{loading(loadIPTables, map[string]string{
		"/etc/iptables/rules.v4": fmt.Sprintf(savedIPTables, "icmp", "icmp-host-prohibited"),
		"/etc/iptables/rules.v6": fmt.Sprintf(savedIPTables, "ipv6-icmp", "icmp6-adm-prohibited"),
	}), loadIPTables, "ip6?tables "}),
)
