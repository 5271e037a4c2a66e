//go:build e2e

package e2e_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// peerFamily is one family's addresses on and beyond the link to the peer, a
// namespace in the guest.
type peerFamily struct {
	node, peer, link, containers, container, fixed string
	// A tunnel for the containers' range leads to inTunnel, one for the node's own
	// address to inNodesTunnel, and none to plain.
	inTunnel, inNodesTunnel, plain string
}

var peerFamilies = []peerFamily{
	{"198.18.0.1", "198.18.0.2", "/24", "10.88.0.0/16", "10.88.0.2", "198.18.0.9", "198.19.1.1", "198.19.2.1", "198.19.3.1"},
	{"2001:db8:18::1", "2001:db8:18::2", "/64", "fd00:88::/64", "fd00:88::2", "2001:db8:18::9", "2001:db8:19::1", "2001:db8:19::2", "2001:db8:19::3"},
}

// The peer answers port 9000 with the source that it saw, and counts what reaches it unencrypted.
const makePeer = `ip=/usr/sbin/ip
	$ip netns add peer
	$ip link add wan up type veth peer name wan netns peer
	$ip -n peer link set lo up
	$ip -n peer link set wan up
	$ip netns exec peer nft 'table inet wire { counter clear {}; chain in {
		type filter hook prerouting priority -300; iifname wan tcp dport 9000 meta ipsec missing counter name clear; }; }'
	for listen in TCP4-LISTEN:9000 TCP6-LISTEN:9000,ipv6only; do
		setsid $ip netns exec peer socat $listen,fork,reuseaddr SYSTEM:'echo $SOCAT_PEERADDR' >/dev/null 2>&1 </dev/null &
	done`

const addPeerFamily = `ip=/usr/sbin/ip node=$1 peer=$2 link=$3 containers=$4 fixed=$5
	shift 5
	$ip address add $fixed dev lo
	$ip address add $node$link dev wan
	$ip -n peer address add $peer$link dev wan $(case $peer in *:*) echo nodad; esac)
	$ip -n peer route add $containers via $node
	$ip -n peer route add $fixed via $node
	for address; do
		$ip -n peer address add $address dev lo
		$ip route add $address via $peer
	done`

const addTunnel = `node=$1 peer=$2 near=$3 far=$4 id=$5
	there="src $node dst $peer proto esp" back="src $peer dst $node proto esp" tunnel="reqid $id mode tunnel"
	key="aead rfc4106(gcm(aes)) 0x$(head -c 20 /dev/urandom | xxd -p) 128"
	states="xfrm state add $there spi 0x10$id $tunnel $key
		xfrm state add $back spi 0x20$id $tunnel $key"
	echo "$states
		xfrm policy add src $near dst $far dir out tmpl $there $tunnel
		xfrm policy add src $far dst $near dir in tmpl $back $tunnel
		xfrm policy add src $far dst $near dir fwd tmpl $back $tunnel" | /usr/sbin/ip -batch -
	echo "$states
		xfrm policy add src $far dst $near dir out tmpl $back $tunnel
		xfrm policy add src $near dst $far dir in tmpl $there $tunnel" | /usr/sbin/ip -n peer -batch -`

var _ = Describe("Debian's kernel", Label("guest"), Ordered, ContinueOnFailure, func() {
	var (
		outside *harness.Outside
		guest   *harness.Guest
	)
	BeforeAll(func() {
		modules := slices.Concat(nftModules, strings.Fields(`iptable_mangle ip6table_mangle xt_policy nft_objref ip_vs ip_vs_rr
			nft_meta_bridge nft_numgen nft_hash xt_statistic
			nft_queue nfnetlink_queue br_netfilter
			xfrm_user esp4 esp6 gcm ghash-generic ctr seqiv drbg sha512_generic hmac`))
		outside = harness.NewOutside()
		guest = outside.NewGuest("guest", harness.GuestSpec{
			Modules: modules, Iptables: "nft", Programs: []string{"ipvsadm", "dnsmasq"}, Files: []string{"go.mod", "bin/specs/policy.test", "bin/specs/hosts.test"},
		})
		guest.Sh(`cd /checkout/bin; ln -s /opt/cni/bin/ip-masq .; ln -s /opt/cni/bin plugins`)
		guest.Sh(`modprobe -a esp4 esp6 gcm ghash-generic ctr seqiv drbg sha512_generic hmac ip_vs ip_vs_rr`)
		guest.Sh(makePeer)
		for i, f := range peerFamilies {
			guest.Sh(addPeerFamily, f.node, f.peer, f.link, f.containers, f.fixed, f.inTunnel, f.inNodesTunnel, f.plain)
			guest.Sh(addTunnel, f.node, f.peer, f.containers, f.inTunnel, fmt.Sprint(2*i+1))
			guest.Sh(addTunnel, f.node, f.peer, f.node, f.inNodesTunnel, fmt.Sprint(2*i+2))
		}
	})

	arrivedInClear := func() bool {
		GinkgoHelper()
		counter := guest.Run("nsenter", "--net=/run/netns/peer", "nft", "reset", "counter", "inet", "wire", "clear")
		Expect(counter).To(ContainSubstring("packets "))
		return !strings.Contains(counter, "packets 0 ")
	}
	// onTheWire returns the source that the peer saw, and how the packets came.
	onTheWire := func(c *bareContainer, destination string) string {
		GinkgoHelper()
		arrivedInClear()
		seen, err := c.seenOnPort(destination, harness.SourcePort)
		Expect(err).NotTo(HaveOccurred(), "to %s", destination)
		source, err := netip.ParseAddr(strings.Trim(seen, "[]"))
		Expect(err).NotTo(HaveOccurred(), "to %s", destination)
		if arrivedInClear() {
			return source.String() + " in clear"
		}
		return source.String() + " encrypted"
	}
	apply := func(policy string) {
		GinkgoHelper()
		guest.WriteFile(defaultPolicyFile, policy)
		guest.Run("ip-masq", "sync")
	}

	DescribeTableSubtree("with our rules in", func(backend string) {
		var web *bareContainer
		BeforeAll(func() {
			guest.Sh(`rm -rf /var/lib/cni /etc/cni`)
			network := exampleConflist("containerd").with("ip-masq", fmt.Sprintf(`{"backend": %q}`, backend))
			network.Plugins = slices.DeleteFunc(network.Plugins, func(entry map[string]any) bool { return entry["type"] == "portmap" })
			web = newBareRuntime(&guest.Machine, network, "/opt/cni/bin").run("web")
			Expect(backendsInUse(&guest.Machine)).To(ConsistOf(backend))
			guest.Run("/usr/sbin/ip", "neigh", "flush", "dev", "cni0")
			// The bridge's IPv6 address takes a moment.
			Eventually(web.seenBy).WithArguments(harness.Internet6).Should(Equal(guest.Addr6))
		})
		AfterAll(func() {
			Expect(web.del()).To(Succeed())
			guest.Sh(`kill -TERM "-$(cat /run/web.pid)"; /usr/sbin/ip netns delete web`)
		})

		It("keeps in an IPsec tunnel what its policy covers, and masquerades into a tunnel of the node's address", func() {
			for _, f := range peerFamilies {
				Expect(onTheWire(web, f.inTunnel)).To(Equal(f.container + " encrypted"))
				Expect(onTheWire(web, f.inNodesTunnel)).To(Equal(f.node + " encrypted"))
				Expect(onTheWire(web, f.plain)).To(Equal(f.node + " in clear"))
			}
		})

		It("lets no snat entry take a connection out of its tunnel", func() {
			apply(fmt.Sprintf("snat: [{to: %q}, {to: %q}]", peerFamilies[0].fixed, peerFamilies[1].fixed))
			for _, f := range peerFamilies {
				Expect(onTheWire(web, f.inTunnel)).To(Equal(f.container + " encrypted"))
				Expect(onTheWire(web, f.plain)).To(Equal(f.fixed + " in clear"))
			}
		})

		It("gives the address of a pool that explain names, or each in turn", func() {
			pools := fmt.Sprintf("[%q, %q, %q, %q]", peerFamilies[0].fixed, peerFamilies[0].node, peerFamilies[1].fixed, peerFamilies[1].node)
			apply("snat: [{to: " + pools + "}]")
			for _, f := range peerFamilies {
				source, _, _ := strings.Cut(onTheWire(web, f.plain), " ")
				Expect(guest.Run("ip-masq", "explain", "web", f.plain)).To(ContainSubstring(" " + source + ", of the pool"))
			}
			apply("snat: [{to: " + pools + ", sticky: false}]")
			for _, f := range peerFamilies {
				Expect([]string{onTheWire(web, f.plain), onTheWire(web, f.plain)}).To(ConsistOf(f.fixed+" in clear", f.node+" in clear"))
			}
		})

		It("lets masqueradeCIDRs take a connection out of its tunnel", func() {
			apply(fmt.Sprintf("masqueradeCIDRs: [%q, %q]", peerFamilies[0].inTunnel, peerFamilies[1].inTunnel))
			for _, f := range peerFamilies {
				Expect(onTheWire(web, f.inTunnel)).To(Equal(f.node + " in clear"))
			}
		})

		It("sends packets as policy.Decide says, for random policies under an IPsec policy", func() {
			Expect(guest.Sh(`cd /checkout/bin; CI=true specs/policy.test -ginkgo.no-color -ginkgo.silence-skips -ginkgo.fail-on-empty \
				-ginkgo.label-filter="esp && $1" -rapid.checks=3`, backend)).To(ContainSubstring("SUCCESS"))
		})

		It("drops invalid packets by default, but none of IPVS without conntrack", func() {
			// A bare FIN to port 9000, of no connection.
			const stray = `printf '\043\050\043\050\0\0\0\1\0\0\0\1\120\021\377\377\0\0\0\0' | nsenter --net=/run/netns/web socat -u - "IP-SENDTO:$1:6"`
			leaks := func(destination string) bool {
				arrivedInClear()
				guest.Sh(stray, destination)
				return arrivedInClear()
			}
			destinations := []string{peerFamilies[0].plain, "[" + peerFamilies[1].plain + "]"}
			apply("dropInvalid: false")
			for _, destination := range destinations {
				Expect(leaks(destination)).To(BeTrue(), "to %s, with dropInvalid off", destination)
			}
			apply("{}")
			for _, destination := range destinations {
				Expect(leaks(destination)).To(BeFalse(), "to %s", destination)
			}

			guest.Sh(`echo 0 >/proc/sys/net/ipv4/vs/conntrack; ipvsadm --clear`)
			for i, own := range []string{guest.Addr, guest.Addr6} {
				f := peerFamilies[i]
				const addService = `ipvsadm -A -t "$1" -s rr; ipvsadm -a -t "$1" -r "$2" -m`
				guest.Sh(addService, net.JoinHostPort(own, "8080"), net.JoinHostPort(f.container, "80"))
				guest.Sh(addService, net.JoinHostPort(own, "8081"), net.JoinHostPort(f.plain, harness.SourcePort))
				Expect(outside.Fetch(own, "8080")).To(Equal("web"), "a service that leads to the container")
				Expect(web.seenOnPort(own, "8081")).NotTo(BeEmpty(), "a service that the container uses")
			}
		})
	}, Entry("nftables", "nftables"), Entry("iptables-nft", "iptables-nft"), Entry("iptables-legacy", "iptables-legacy"))

	It("keeps the guarantees of hosts, wherever the resolver is", Label("hosts"), func() { expectHostsHoldIn(guest) })
})
