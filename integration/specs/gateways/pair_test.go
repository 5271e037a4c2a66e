package gateways_test

import (
	"fmt"
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

const (
	exitV4, exitV6 = "203.0.113.1", "2001:db8:e::1"
	firstNode      = `{address: 10.2.1.2, to: [` + exitV4 + `, "` + exitV6 + `"]}`
)

// onePolicy sends port 22 by some nodes.
func onePolicy(nodes, more string) string {
	return `nonMasqueradeCIDRs: [10.244.9.0/24]
gateways: [{name: fixed, from: [10.1.0.0/16, 10.2.0.0/16], nodes: [` + nodes + `]}]
snat: [{gateway: fixed, protocol: tcp, ports: [22]}, {gateway: fixed, protocol: udp, ports: [22]}]
` + more
}

// pair is the smallest fleet. Both nodes have IPv6 of their own, and no policy yet.
type pair struct {
	*lab.Fleet
	sender, gateway *lab.Node
}

func newPair() *pair {
	GinkgoHelper()
	p := &pair{Fleet: Must(lab.NewFleet(22, 443, lab.Port))}
	DeferCleanup(func() { Expect(p.Close()).To(Succeed()) })
	p.sender = Must(p.AddNode("10.1.1.2", "2001:db8:d::1"))
	p.gateway = Must(p.AddNode("10.2.1.2", exitV4, exitV6))
	return p
}

// start gives each node a policy and a container.
func (p *pair) start(policy string) (onSender, onGateway *lab.Container) {
	GinkgoHelper()
	WritePolicy(p.gateway, policy)
	WritePolicy(p.sender, policy)
	onGateway = Must(p.gateway.RunContainer("own", Jobs()))
	return Must(p.sender.RunContainer("job", Jobs())), onGateway
}

// addSecondLink gives node 10.N.1.2 the link eth1, with 10.9.N.2 and 2001:db8:9:N::2 and no route beyond the router.
func (p *pair) addSecondLink(n *lab.Node) {
	GinkgoHelper()
	number := netip.MustParseAddr(n.Name).As4()[1]
	far := fmt.Sprint("second", number)
	addresses := func(host int, link string) []string {
		return []string{fmt.Sprintf("addr add 10.9.%d.%d/24 dev %s", number, host, link), fmt.Sprintf("addr add 2001:db8:9:%d::%d/64 dev %s", number, host, link)}
	}
	Expect(p.Router.Join(far, n.Host, "eth1")).To(Succeed())
	Expect(p.Router.IP(addresses(1, far)...)).To(Succeed())
	Expect(n.IP(addresses(2, "eth1")...)).To(Succeed())
}

// countLeaks counts the packets to port 22 that reach the router other than from a fixed address.
func (p *pair) countLeaks() func() int {
	GinkgoHelper()
	v4, v6 := Count(p.Router, "ip saddr != "+exitV4+" th dport 22"), Count(p.Router, "ip6 saddr != "+exitV6+" th dport 22")
	return func() int { return v4() + v6() }
}

// expectSeenAs proves port 22 in both families and protocols.
func expectSeenAs(c *lab.Container, v4, v6 string) {
	GinkgoHelper()
	for to, want := range map[string]string{SSHV4: v4, SSHV6: v6} {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			Expect(c.SeenAs(lab.Flow{Protocol: protocol, To: to})).To(Equal(want), "%s from %s to %s", protocol, c.Name, to)
		}
	}
}

// hold opens a flow in each family, and has had an answer on both.
func hold(c *lab.Container, protocol string) (conns []*lab.Conn) {
	GinkgoHelper()
	for _, to := range []string{SSHV4, SSHV6} {
		conn := Must(c.Dial(lab.Flow{Protocol: protocol, To: to}))
		DeferCleanup(conn.Close)
		Must(conn.Ask())
		conns = append(conns, conn)
	}
	return conns
}

// exitOn asks on an open flow, and does not wait long for an answer that may have been lost.
func exitOn(conn *lab.Conn) (int, error) {
	answer, err := conn.AskWithin(NoAnswer)
	return ExitOf(answer.Source.Addr()), err
}
