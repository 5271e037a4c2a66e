package nft

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containernetworking/plugins/pkg/ip"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/policy"
)

// inScratchNetwork runs the test again in new user and network namespaces, which
// needs no root, and calls body there.
func inScratchNetwork(t *testing.T, body func(*WithT, *nfnetlink.Conn)) {
	const inside = "IP_MASQ_TEST_SCRATCH_NETWORK"
	if os.Getenv(inside) == t.Name() {
		var conn nfnetlink.Conn
		defer conn.Close()
		body(NewWithT(t), &conn)
		return
	}
	again := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	again.Env = append(os.Environ(), inside+"="+t.Name(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	again.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	output, err := again.CombinedOutput()
	if again.ProcessState == nil && os.Getenv("CI") != "true" {
		t.Skipf("needs user namespaces: %v", err)
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func runNFT(g *WithT, script string) string {
	command := exec.Command("nft", "-f", "-")
	command.Stdin = strings.NewReader(script)
	output, err := command.CombinedOutput()
	g.Expect(err).NotTo(HaveOccurred(), "%s", output)
	return string(output)
}

// Each form of rule that portmap writes for a container.
const hostPorts = `
table ip cni_hostport {
	chain hostports {
		tcp dport 8080 dnat to 10.88.0.2:80 comment "web"
		ip daddr 192.0.2.10 udp dport 53 dnat to 10.88.0.3:5353 comment "dns"
	}
	chain masquerading {
		type nat hook postrouting priority srcnat
		ip saddr 10.88.0.2 ip daddr 10.88.0.2 masquerade comment "web"
		ip saddr 0.0.0.0/0 ip daddr 10.88.0.3 counter masquerade comment "dns"
	}
}
table ip6 cni_hostport {
	chain hostports {
		sctp dport 8080 dnat to [fd00::2]:80 comment "web"
	}
}
`

func TestDeletedRulesCanBePutBack(t *testing.T) {
	inScratchNetwork(t, func(g *WithT, conn *nfnetlink.Conn) {
		runNFT(g, hostPorts)
		backend := "nftables"
		g.Expect(ip.SetupIPMasqForNetworks(&backend, []*net.IPNet{
			{IP: net.IPv4(10, 88, 0, 2), Mask: net.CIDRMask(20, 32)},
			{IP: net.ParseIP("fd00::2"), Mask: net.CIDRMask(64, 128)},
		}, "pods", "eth0", "web")).To(Succeed())
		commented := func() (all []Rule) {
			for _, table := range []TableID{
				{unix.NFPROTO_IPV4, "cni_hostport"}, {unix.NFPROTO_IPV6, "cni_hostport"}, {unix.NFPROTO_INET, "cni_plugins_masquerade"},
			} {
				rules, err := table.Rules(conn, "")
				g.Expect(err).NotTo(HaveOccurred())
				all = append(all, rules...)
			}
			return slices.DeleteFunc(all, func(r Rule) bool { return r.Comment == "" })
		}
		listing, before := runNFT(g, "list ruleset"), commented()
		g.Expect(before).To(HaveLen(7))

		g.Expect(DeleteRules(conn, before)).To(Succeed())
		g.Expect(commented()).To(BeEmpty())
		homeless := before[0]
		homeless.Chain = "gone"
		g.Expect(AppendRules(conn, append(slices.Clone(before), homeless))).To(MatchError(unix.ENOENT))
		g.Expect(commented()).To(BeEmpty())

		g.Expect(AppendRules(conn, before)).To(Succeed())
		g.Expect(runNFT(g, "list ruleset")).To(Equal(listing))
		for i, rule := range commented() {
			g.Expect(rule.Handle()).NotTo(Equal(before[i].Handle()))
			for j := range before {
				g.Expect(rule.Same(before[j])).To(Equal(i == j), "rules %d and %d", i, j)
			}
		}
	})
}

func TestTheSummaryNamesADNATsTarget(t *testing.T) {
	inScratchNetwork(t, func(g *WithT, conn *nfnetlink.Conn) {
		runNFT(g, hostPorts)
		v4, v6 := TableID{unix.NFPROTO_IPV4, "cni_hostport"}, TableID{unix.NFPROTO_IPV6, "cni_hostport"}
		g.Expect(v4.Chains(conn)).To(Equal([]string{"hostports", "masquerading"}))
		g.Expect(TableID{unix.NFPROTO_INET, "cni_hostport"}.Chains(conn)).To(BeEmpty())
		var targets []netip.AddrPort
		for _, table := range []TableID{v4, v6} {
			rules, err := table.Rules(conn, "")
			g.Expect(err).NotTo(HaveOccurred())
			for _, rule := range rules {
				targets = append(targets, rule.Summary().To)
			}
		}
		to := netip.MustParseAddrPort
		g.Expect(targets).To(Equal([]netip.AddrPort{to("10.88.0.2:80"), to("10.88.0.3:5353"), {}, {}, to("[fd00::2]:80")}))
	})
}

func TestASummaryDescribesEachMatchOrSaysThatItIsPartial(t *testing.T) {
	prefix := netip.MustParsePrefix
	inScratchNetwork(t, func(g *WithT, conn *nfnetlink.Conn) {
		for text, want := range map[string]Summary{
			"ip saddr 10.244.0.0/16 ip daddr != 224.0.0.0/4 counter masquerade": {
				Version: 4, Source: prefix("10.244.0.0/16"), NotDestination: prefix("224.0.0.0/4"), Effect: Masquerades,
			},
			"ip6 saddr != fd00::/7 ip6 daddr fd00::1 drop": {Version: 6, NotSource: prefix("fc00::/7"), Destination: prefix("fd00::1/128"), Effect: Drops},
			`iifname "cni*" oifname != "eth0" accept`:      {In: "cni*", NotOut: "eth0", Effect: Accepts},
			"oif lo jump next":                             {Out: "lo", Effect: Jumps, Next: "next"},
			"meta mark & 0x4000 == 0 return":               {Mark: Bits{Mask: 0x4000}, Effect: Returns},
			"ct state established,related accept":          {Never: true, Effect: Accepts},
			"ct state new fib daddr type != local accept":  {Effect: Accepts},
			"udp dport 53 notrack accept":                  {Protocol: policy.UDP, Port: 53, Effect: Untracks},

			"tcp dport != 22 drop":                            {Protocol: policy.TCP, Partial: true, Effect: Drops},
			"ip saddr 10.0.0.1-10.0.0.9 drop":                 {Version: 4, Partial: true, Effect: Drops},
			"ip saddr { 10.0.0.1, 10.0.0.9 } drop":            {Version: 4, Partial: true, Effect: Drops},
			"ip saddr & 255.0.255.0 == 10.0.1.0 drop":         {Version: 4, Partial: true, Effect: Drops},
			"ip daddr != 10.0.0.1 ip daddr != 10.0.0.2 drop":  {Version: 4, NotDestination: prefix("10.0.0.1/32"), Partial: true, Effect: Drops},
			`iifname vmap { "cni0" : accept, "cni1" : drop }`: {Partial: true, Effect: Delegates},
		} {
			runNFT(g, "flush ruleset\ntable inet t {\nchain next {\n}\nchain c {\n"+text+"\n}\n}")
			rules, err := TableID{unix.NFPROTO_INET, "t"}.Rules(conn, "c")
			g.Expect(err).NotTo(HaveOccurred())
			g.Expect(rules[0].Summary()).To(Equal(want), text)
		}
	})
}
