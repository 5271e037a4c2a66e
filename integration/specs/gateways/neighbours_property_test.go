package gateways_test

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"pgregory.net/rapid"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// crowdedNode is a node of a fleet with a second uplink, on which other programs settle.
type crowdedNode struct {
	*lab.Node
	number int
	job    *lab.Container
}

const (
	noGateway  = "nonMasqueradeCIDRs: [10.244.9.0/24]\n"
	oneGateway = noGateway + `gateways: [{name: fixed, from: [10.1.0.0/16], nodes: [{address: 10.2.1.2, to: [203.0.113.1, "2001:db8:e::1"]}]}]
snat: [{gateway: fixed, destinations: [198.51.100.0/24, "2001:db8:5::/64"], protocol: tcp, ports: [22]}, {gateway: fixed, protocol: udp, ports: [22]}]
`
	// Each neighbour has a range of its own, to which no TCP is chosen.
	mostNeighbours = 4
)

func neighbourRanges(i int) (v4, v6 string) {
	return fmt.Sprintf("198.18.%d.0/24", i), fmt.Sprintf("2001:db8:18:%d::/64", i+1)
}

func newCrowdedNode(fleet *lab.Fleet, number int, fixed ...string) *crowdedNode {
	GinkgoHelper()
	n := &crowdedNode{Node: Must(fleet.AddNode(fmt.Sprintf("10.%d.1.2", number), fixed...)), number: number}
	link := fmt.Sprint("second", number)
	Expect(fleet.Router.Join(link, n.Host, "eth1")).To(Succeed())
	Expect(fleet.Router.IP(n.expand("addr add 10.30.N.1/24 dev "+link), n.expand("addr add 2001:db8:30:N::1/64 dev "+link))).To(Succeed())
	Expect(n.IP(n.expand("addr add 10.30.N.2/24 dev eth1"), n.expand("addr add 2001:db8:30:N::2/64 dev eth1"))).To(Succeed())
	return n
}

func (n *crowdedNode) expand(text string) string {
	return strings.NewReplacer(".N.", fmt.Sprintf(".%d.", n.number), ":N:", fmt.Sprintf(":%d:", n.number)).Replace(text)
}

// drawNeighbour returns the script with which the node's ith other program starts.
func (n *crowdedNode) drawNeighbour(t *rapid.T, i int) string {
	v4, v6 := neighbourRanges(i)
	table := 50 + i
	priority := rapid.SampledFrom([]string{"", "", "pref 60", "pref 102", "pref 103", "pref 1000", "pref 5270", "pref 32000"}).Draw(t, "priority")
	// The second uplink takes all but the fleet and the containers.
	routes := n.expand(fmt.Sprintf(`ip route add default via 10.30.N.1 table %[1]d; ip -6 route add default via 2001:db8:30:N::1 table %[1]d
		for local in 10.0.0.0/8 172.26.64.0/20; do ip route add throw $local table %[1]d; done
		`, table))
	rules := func(selector4, selector6 string) string {
		return routes + fmt.Sprintf("ip -4 rule add %[1]s %[2]s lookup %[4]d; ip -6 rule add %[1]s %[3]s lookup %[4]d\n", priority, selector4, selector6, table)
	}
	chain := func(name, hook string, priority int, rules ...string) string {
		return fmt.Sprintf("nft 'table inet other%d { chain %s { type filter hook %s priority %d; %s; }; }'\n", i, name, hook, priority, strings.Join(rules, "; "))
	}
	inRange := func(statement string, sides ...string) (rules []string) {
		for _, side := range sides {
			rules = append(rules, fmt.Sprintf("ip %s %s meta l4proto tcp %s", side, v4, statement), fmt.Sprintf("ip6 %s %s meta l4proto tcp %s", side, v6, statement))
		}
		return rules
	}
	// Cilium's and NetBird's marks have our top bit, and the last two could be our own.
	mark := rapid.SampledFrom([]int{0x1, 0x4000, 0x3e00, 0x1bd11, 0xca6c, 0x1000, 0x1001, 0x100a}).Draw(t, "mark")
	early := rapid.SampledFrom([]int{-199, -160, -151}).Draw(t, "hook's priority")

	switch rapid.SampledFrom([]string{"range", "VPN", "packet mark", "connection mark", "marks on all", "reverse path", "rp_filter"}).Draw(t, "neighbour") {
	case "range":
		// Strict reverse-path checks pass, since the replies come the same way.
		return rules("to "+v4, "to "+v6)
	case "VPN":
		// wg-quick's rules. Those for IPv6 fail a strict reverse-path check with no gateway too, so that has a plainer one.
		const spareLocal = "ip -4 rule add lookup main suppress_prefixlength 0"
		if n.number > 1 {
			// A gateway follows its VPN, where a fixed address of another link has no way back.
			return rules("to "+v4, "to "+v6) + spareLocal
		}
		return rules("not fwmark 51820", "to 2001:db8:4::/46") + spareLocal
	case "packet mark":
		selector := fmt.Sprintf("fwmark %#x", mark)
		return rules(selector+" to "+v4, selector+" to "+v6) + chain("marking", "prerouting", early, inRange(fmt.Sprintf("meta mark set %#x", mark), "daddr", "saddr")...) +
			chain("checking", "forward", 0, inRange(fmt.Sprintf("meta mark != %#x reject with tcp reset", mark), "daddr", "saddr")...)
	case "connection mark":
		hook := rapid.SampledFrom([]string{"prerouting", "forward", "postrouting"}).Draw(t, "hook")
		return chain("marking", hook, early, inRange(fmt.Sprintf("ct state new ct mark set %#x", mark), "daddr")...) +
			chain("checking", "forward", 0, inRange(fmt.Sprintf("ct mark != %#x drop", mark), "saddr")...)
	case "marks on all":
		// As Tailscale and Calico do, in bits of their own.
		hook := rapid.SampledFrom([]string{"prerouting", "forward"}).Draw(t, "hook")
		const marks = " ct mark set ct mark | 0x1000000 meta mark set meta mark | 0x40000"
		return chain("marking", hook, early,
			"ip daddr != 198.18.0.0/16 ip saddr != 198.18.0.0/16"+marks, "ip6 daddr != 2001:db8:18::/48 ip6 saddr != 2001:db8:18::/48"+marks)
	case "reverse path":
		return chain("strict", "prerouting", rapid.SampledFrom([]int{-150, 10}).Draw(t, "check's priority"),
			"icmpv6 type { nd-router-advert, nd-neighbor-solicit } accept", "fib saddr . mark . iif oif missing drop")
	}
	return fmt.Sprintf("sysctl -w net.ipv4.conf.all.rp_filter=%d net.ipv4.conf.all.src_valid_mark=1", rapid.IntRange(1, 2).Draw(t, "rp_filter"))
}

// unchosenSources returns what each destination that takes no gateway sees of the node's container.
func (n *crowdedNode) unchosenSources(g Gomega) map[string]string {
	destinations := []string{TLSV4, TLSV6}
	for i := range mostNeighbours {
		destinations = append(destinations, fmt.Sprintf("198.18.%d.9:22", i), fmt.Sprintf("[2001:db8:18:%d::9]:22", i+1))
	}
	seen := map[string]string{}
	for _, to := range destinations {
		source, err := n.job.SeenBy(to)
		g.Expect(err).NotTo(HaveOccurred(), "%s to %s", n.Name, to)
		seen[to] = source
	}
	return seen
}

var _ = It("A gateway among random neighbours takes the chosen connections, and changes no other", OnGateways, Slow, func() {
	rapid.Check(GinkgoTB(), func(t *rapid.T) {
		var story strings.Builder
		g := NewGomega(func(message string, _ ...int) { t.Fatalf("%s\n%s", message, &story) })
		fleet := Must(lab.NewFleet(22, 443))
		defer func() { g.Expect(fleet.Close()).To(Succeed()) }()
		sender, gateway := newCrowdedNode(fleet, 1, "2001:db8:d::1"), newCrowdedNode(fleet, 2, "203.0.113.1", "2001:db8:e::1")
		nodes := []*crowdedNode{gateway, sender}
		apply := func(policy string) {
			for _, n := range nodes {
				WritePolicy(n.Node, policy)
				g.Expect(n.Tool("sync").Err()).To(Succeed(), n.Name)
			}
		}

		for _, n := range nodes {
			var scripts []string
			for i := range rapid.IntRange(1, mostNeighbours).Draw(t, "neighbours on "+n.Name) {
				scripts = append(scripts, n.drawNeighbour(t, i))
			}
			ours := rapid.IntRange(0, len(scripts)).Draw(t, "how many start before us")
			for _, script := range slices.Insert(scripts, ours, "") {
				fmt.Fprintf(&story, "# on %s\n%s\n", n.Name, cmp.Or(script, "# ip-masq starts"))
				if script != "" {
					g.Expect(n.Sh(script)).To(Succeed())
					continue
				}
				WritePolicy(n.Node, oneGateway)
				job, err := n.RunContainer("job", Jobs())
				g.Expect(err).NotTo(HaveOccurred())
				n.job = job
			}
		}
		apply(oneGateway)
		var beside []map[string]string
		for _, n := range nodes {
			for _, flow := range []lab.Flow{{To: SSHV4}, {To: SSHV6}, {To: SSHV4, Protocol: lab.UDP}, {To: SSHV6, Protocol: lab.UDP}} {
				g.Expect(ExitTo(n.job, flow)).To(Equal(1), "from %s: %+v", n.Name, flow)
			}
			beside = append(beside, n.unchosenSources(g))
		}

		apply(noGateway)
		for i, n := range nodes {
			g.Expect(beside[i]).To(Equal(n.unchosenSources(g)), n.Name)
		}
	})
})
