//go:build e2e

package e2e_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// masqueraderChain holds the rules of the network's own masquerader.
const masqueraderChain = "NETWORK-POSTRTG"

// renew takes all pods and policy away, and leaves the masquerading to a chain with these rules.
func (c *kubeCluster) renew(rules func(*kubeNode) []string) {
	GinkgoHelper()
	c.kubectl("delete", "pods", "--all", "--timeout=100s")
	c.kubectl("delete", "events", "--field-selector=source=ip-masq")
	c.kubectl("--namespace=kube-system", "delete", "configmaps", "ip-masq", "ip-masq-agent", "--ignore-not-found")
	for _, node := range c.nodes {
		node.ipMasq = false
		// An agent that was deleted leaves its copy of the policy, and the next would keep that.
		node.Sh("rm -f /etc/cni/ip-masq.d/configmap-*")
		node.WriteFile(kubeConflist, node.stockConflist())
		node.Sh(`iptables -t nat -F "$1" 2>/dev/null || { iptables -t nat -N "$1"; iptables -t nat -A POSTROUTING -j "$1"; }`, masqueraderChain)
		for _, rule := range rules(node) {
			node.Sh("iptables -t nat -A " + masqueraderChain + " " + rule)
		}
		node.TellSources()
	}
}

// randomDestinations has the outside answer on addresses of every kind, which Ginkgo's seed chooses.
func (c *kubeCluster) randomDestinations() (destinations []string) {
	GinkgoHelper()
	random := rand.New(rand.NewPCG(uint64(GinkgoRandomSeed()), 0))
	// None overlaps the cluster's own ranges.
	for _, within := range []string{"10.0.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/12", "169.254.7.0/24", "198.18.0.0/15"} {
		prefix := netip.MustParsePrefix(within)
		for range 4 {
			addr := prefix.Addr().As4()
			for bit := prefix.Bits(); bit < 32; bit++ {
				addr[bit/8] |= byte(random.IntN(2)) << (7 - bit%8)
			}
			destination := netip.AddrFrom4(addr).String()
			c.outside.Run("ip", "address", "replace", destination, "dev", "lo")
			destinations = append(destinations, destination)
		}
	}
	return destinations
}

// sourcesSeen holds, for "NODE to DESTINATION", the source of that node's pod; "pod" for its own address.
type sourcesSeen map[string]string

// survey takes one pod of each node, and also sends each to the other and to both nodes.
func (c *kubeCluster) survey(pods []kubePod, destinations []string) sourcesSeen {
	GinkgoHelper()
	const script = `for to in %s %s %s; do printf '%%s ' $to; nc -w 3 $to %s -e sh -c 'cat >&2' 2>&1 || echo; done`
	seen := sourcesSeen{}
	for i, pod := range pods {
		lines := pod.node.Run(pod.command(fmt.Sprintf(script, strings.Join(destinations, " "), c.nodes[0].Addr, c.nodes[1].Addr, harness.SourcePort))...)
		byPod, err := pod.seenByPod(pods[1-i].addr)
		Expect(err).NotTo(HaveOccurred())
		for line := range strings.Lines(lines + "\npod " + byPod) {
			destination, source, _ := strings.Cut(strings.TrimSpace(line), " ")
			Expect(netip.ParseAddr(source)).Error().NotTo(HaveOccurred(), "from %s to %s", pod.addr, line)
			if source == pod.addr {
				source = "pod"
			}
			seen[pod.node.Name+" to "+destination] = source
		}
	}
	return seen
}

// rewriteConflists does what a network's own pod does when it starts, five times a second until stop.
func (c *kubeCluster) rewriteConflists() (stop func()) {
	GinkgoHelper()
	const script = `while cp /run/stock.conflist "$1.new" && mv "$1.new" "$1" && echo written; do sleep 0.2; done`
	var writers []*harness.Daemon
	for _, node := range c.nodes {
		node.WriteFile("/run/stock.conflist", node.stockConflist())
		writer := node.Start("rewrites", "sh", "-c", script, "sh", kubeConflist)
		before := writer.Log()
		Eventually(writer.Log).ShouldNot(Equal(before))
		writers = append(writers, writer)
	}
	return func() {
		GinkgoHelper()
		for _, writer := range writers {
			writer.Stop()
		}
	}
}
