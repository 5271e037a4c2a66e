package integration_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// The fleet has two gateways: "fixed" on g1 and g2 takes port 22, and "other" on g3
// takes port 443. So each of those nodes is a sender of the gateway that it is not.
const (
	fixedNodes = `{address: 10.2.1.2, to: [203.0.113.1, "2001:db8:e::1"]}, {address: 10.2.2.2, to: [203.0.113.2, "2001:db8:e::2"]}`
	thirdNode  = `{address: 10.2.3.2, to: [203.0.113.3, "2001:db8:e::3"]}`

	serverV4, serverV6 = "198.51.100.7", "2001:db8:5::7"
	sshV4, sshV6       = serverV4 + ":22", "[" + serverV6 + "]:22"
	tlsV4, tlsV6       = serverV4 + ":443", "[" + serverV6 + "]:443"
	// noAnswer is how long a spec waits for what must not come.
	noAnswer = 400 * time.Millisecond
)

func fleetPolicy(nodes string) string {
	return `nonMasqueradeCIDRs: [10.244.9.0/24]
gateways:
  - {name: fixed, from: [10.1.0.0/16, 10.2.0.0/16], nodes: [` + nodes + `]}
  - {name: other, from: [10.1.0.0/16, 10.2.0.0/16], nodes: [` + thirdNode + `]}
snat:
  - {gateway: fixed, protocol: tcp, ports: [22]}
  - {gateway: fixed, protocol: udp, ports: [22]}
  - {gateway: other, protocol: tcp, ports: [443]}
`
}

// jobs gives the containers of every node the same addresses, as Nomad does.
func jobs() lab.Network {
	return lab.NewNetwork("jobs", lab.Bridge("nomad", "172.26.64.0/20", "fd00:a::/64"), lab.Config{"type": "ip-masq"})
}

type fleet struct {
	*lab.Fleet
	w1, g1, g2, g3 *lab.Node
	all            []*lab.Node
}

var onGateways = Label("nftables", "gateway")

// newFleet has its gateways in service, and no container yet.
func newFleet() *fleet {
	GinkgoHelper()
	f := &fleet{Fleet: must(lab.NewFleet(22, 443, lab.Port))}
	DeferCleanup(func() { Expect(f.Close()).To(Succeed()) })
	f.w1 = f.node("10.1.1.2")
	for i, g := range []**lab.Node{&f.g1, &f.g2, &f.g3} {
		*g = f.node(fmt.Sprintf("10.2.%d.2", i+1), fmt.Sprint("203.0.113.", i+1), fmt.Sprint("2001:db8:e::", i+1))
	}
	f.apply(fleetPolicy(fixedNodes))
	return f
}

func (f *fleet) node(address string, fixed ...string) *lab.Node {
	GinkgoHelper()
	n := must(f.AddNode(address, fixed...))
	f.all = append(f.all, n)
	return n
}

func writePolicy(n *lab.Node, text string) {
	GinkgoHelper()
	Expect(n.WriteFile(lab.PolicyDir+"/site.yaml", text)).To(Succeed())
}

// apply rolls a policy out to some nodes, or else to all, the gateways first.
func (f *fleet) apply(text string, nodes ...*lab.Node) {
	GinkgoHelper()
	if nodes == nil {
		nodes = append(f.all[1:len(f.all):len(f.all)], f.w1)
	}
	for _, n := range nodes {
		writePolicy(n, text)
		Expect(n.Tool("sync").Err()).To(Succeed(), n.Name)
	}
}

// exitOf returns the number of the gateway node that has a fixed address, or 0.
func exitOf(source netip.Addr) int {
	for i := 1; i <= 3; i++ {
		if source.String() == fmt.Sprint("203.0.113.", i) || source.String() == fmt.Sprint("2001:db8:e::", i) {
			return i
		}
	}
	return 0
}

// exitTo returns the gateway node at whose address the server saw a connection.
func exitTo(c *lab.Container, flow lab.Flow) (int, error) {
	answer, err := c.Probe(flow)
	return exitOf(answer.Source.Addr()), err
}

// servers returns some destinations on port 22, half in each family.
func servers(count int) (all []string) {
	for i := range count / 2 {
		all = append(all, fmt.Sprintf("198.51.100.%d:22", 10+i), fmt.Sprintf("[2001:db8:5::%x]:22", 10+i))
	}
	return all
}

// exitsInUse returns, for each of many servers, the family and the exit, as "v4:1".
func exitsInUse(c *lab.Container, timeout time.Duration) (exits []string, err error) {
	for _, to := range servers(48) {
		exit, err := exitTo(c, lab.Flow{To: to, Timeout: timeout})
		if err != nil {
			return nil, err
		}
		family := map[bool]string{false: "v4", true: "v6"}[strings.HasPrefix(to, "[")]
		if used := fmt.Sprintf("%s:%d", family, exit); !slices.Contains(exits, used) {
			exits = append(exits, used)
		}
	}
	return exits, nil
}

// expectFleetPolicy proves both gateways in both families, and that the rest goes directly.
func expectFleetPolicy(c *lab.Container, node *lab.Node) {
	GinkgoHelper()
	for _, to := range []string{sshV4, sshV6} {
		Expect(exitTo(c, lab.Flow{To: to})).To(BeElementOf(1, 2), "%s to %s", node.Name, to)
		Expect(exitTo(c, lab.Flow{To: to, Protocol: lab.UDP})).To(BeElementOf(1, 2), "%s to UDP %s", node.Name, to)
	}
	for _, to := range []string{tlsV4, tlsV6} {
		Expect(exitTo(c, lab.Flow{To: to})).To(Equal(3), "%s to %s", node.Name, to)
	}
	Expect(c.SeenBy(serverV4)).To(Equal(node.Name))
}

// count has a host count the packets that match at its first hook, and returns the reader.
func count(h *lab.Host, match string) (packets func() int) {
	GinkgoHelper()
	counters++
	table := fmt.Sprint("count", counters)
	Expect(h.NFT(fmt.Sprintf("table inet %s { chain in { type filter hook prerouting priority -500; %s counter; }; }", table, match))).To(Succeed())
	return func() (n int) {
		GinkgoHelper()
		var listing []byte
		Expect(h.Do(func() (err error) {
			listing, err = exec.Command("nft", "list", "table", "inet", table).Output()
			return err
		})).To(Succeed())
		_, after, _ := strings.Cut(string(listing), "counter packets ")
		must(fmt.Sscan(after, &n))
		return n
	}
}

var counters int

// countLeaks counts the chosen packets that reach the router other than from a fixed address.
func (f *fleet) countLeaks() func() int {
	GinkgoHelper()
	v4 := count(f.Router, "ip saddr != 203.0.113.0/29 th dport { 22, 443 }")
	v6 := count(f.Router, "ip6 saddr != 2001:db8:e::/64 th dport { 22, 443 }")
	return func() int { return v4() + v6() }
}

// expectNoWay proves that none of some flows gets an answer.
func expectNoWay(c *lab.Host, destinations ...string) {
	GinkgoHelper()
	answers := make(chan string, 2*len(destinations))
	var probes sync.WaitGroup
	for _, to := range destinations {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			if protocol == lab.UDP && strings.HasSuffix(to, ":443") {
				continue // no entry has that
			}
			probes.Go(func() {
				if answer, err := c.Probe(lab.Flow{Protocol: protocol, To: to, Timeout: noAnswer}); err == nil {
					answers <- fmt.Sprintf("%s to %s was seen as %s", protocol, to, answer.Source)
				}
			})
		}
	}
	probes.Wait()
	Expect(answers).NotTo(Receive())
}

// applyRemedies pastes what doctor prints for one of its checks.
func applyRemedies(n *lab.Node, check string) {
	GinkgoHelper()
	var report struct {
		Findings []struct {
			Check, Remedy string
		}
	}
	Expect(json.Unmarshal([]byte(n.Tool("doctor", "--json").Stdout), &report)).To(Succeed())
	var commands []string
	for _, f := range report.Findings {
		if f.Check == check && f.Remedy != "" {
			commands = append(commands, f.Remedy)
		}
	}
	Expect(commands).NotTo(BeEmpty(), "%s", n.Tool("doctor").Stdout)
	onEach(strings.Join(commands, "\n"), n)
}
