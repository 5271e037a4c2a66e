package gateways_test

import (
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("A floating address", OnGateways, func() {
	var t *trio
	BeforeEach(func() { t = newTrio() })

	It("takes every node's new connections and a sender's open ones with it, with no sync", func() {
		t.start(floatingPolicy(candidates, ""))
		leaks := t.countLeaks()
		expectNoWay(t.jobs[1].Host, SSHV4, SSHV6)

		t.moveTo(t.a)
		t.expectAllSeenAtIt()
		open := openConnections{}
		open.add(hold(t.jobs[0], lab.TCP)...)
		var listener net.Listener
		Expect(t.Server.IP("addr add " + ServerV4 + " dev lo")).To(Succeed())
		Expect(t.Server.Do(func() (err error) { listener, err = net.Listen("tcp4", ":23"); return err })).To(Succeed())
		DeferCleanup(listener.Close)
		t.jobs[0].ListenNowhere()
		client, server := Must(t.jobs[0].Dial(lab.Flow{To: ServerV4 + ":23"})), Must(listener.Accept())
		DeferCleanup(client.Close)
		DeferCleanup(server.Close)

		t.moveTo(t.b)
		t.expectAllSeenAtIt()
		open.expectUnchanged()

		By("a server that speaks first, which the new holder must not reset")
		strays := Count(t.b.Host, "tcp sport 23")
		Must(server.Write([]byte("!")))
		Eventually(strays).Should(BeNumerically(">", 1))
		Must(client.Write([]byte("?")))
		Expect(client.SetReadDeadline(time.Now().Add(time.Minute))).To(Succeed())
		Expect(io.ReadFull(client, make([]byte, 1))).To(Equal(1))

		By("full-sized packets through the standby's tunnel")
		t.jobs[1].ListenNowhere()
		Expect(Must(t.Server.Echo(t.jobs[1].Host, ServerV4+":24", 1<<20)).String()).To(Equal(floatingV4))
		Expect(leaks()).To(BeZero())
		for i, n := range t.nodes {
			Expect(t.jobs[i].SeenBy(ServerV4)).To(Equal(n.Name))
			Expect(t.jobs[i].Check(Jobs())).To(Succeed())
		}
	})

	It("keeps the candidates' own open connections too after a sync, there and back, within toPorts", func() {
		t.moveTo(t.a)
		t.start(floatingPolicy(candidates, "toPorts: [2000-2999, 5000-9999]"))
		OnEach(`nft 'table inet services { chain in { type nat hook prerouting priority dstnat; ip daddr 10.96.0.5 dnat ip to `+ServerV4+`; }; }'`, t.nodes...)
		leaks, open := t.countLeaks(), openConnections{}
		var datagrams []*lab.Conn
		for _, job := range t.jobs {
			viaService := Must(job.Dial(lab.Flow{To: "10.96.0.5:22"}))
			DeferCleanup(viaService.Close)
			open.add(append(hold(job, lab.TCP), viaService)...)
			datagrams = append(datagrams, hold(job, lab.UDP)...)
		}
		for _, first := range open {
			Expect(first.Source.Port()).To(Or(BeNumerically("~", 2500, 500), BeNumerically("~", 7500, 2500)))
		}
		for _, n := range []*lab.Node{t.b, t.a} {
			t.moveTo(n)
			Expect(gjson.Get(n.Tool("sync", "--dry-run", "--json").Stdout, "ending.#").Int()).To(BeZero())
			t.sync()
			open.expectUnchanged()
			open.expectUnchanged()
			for _, conn := range datagrams {
				Expect(Must(conn.Ask()).Source.Addr().String()).To(BeElementOf(floatingV4, floatingV6))
			}
		}

		By("an edit of nodes, while the address is away")
		t.release()
		for _, n := range t.nodes {
			WritePolicy(n, floatingPolicy(", nodes: [{address: 10.2.1.2}, {address: 10.2.2.2}, {address: 10.1.1.2}]", "toPorts: [2000-2999, 5000-9999]"))
		}
		t.sync()
		t.moveTo(t.sender)
		t.sync()
		open.expectUnchanged()
		Expect(leaks()).To(BeZero())
	})

	It("with no nodes makes a gateway of whichever node it comes to, under sync --watch", Slow, func() {
		policy := strings.Replace(floatingPolicy("", ""), "10.1.0.0/16", "10.1.0.0/16, 10.2.1.0/24", 1)
		for _, n := range t.nodes {
			WritePolicy(n, policy)
			Must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
		}
		t.jobs = []*lab.Container{Must(t.sender.RunContainer("job", Jobs())), Must(t.a.RunContainer("job", Jobs()))}
		leaks := t.countLeaks()
		Expect(t.b.Paths()).To(BeEmpty())
		for _, n := range []*lab.Node{t.b, t.a, t.b} {
			t.moveTo(n)
			moved := time.Now()
			for _, job := range t.jobs {
				for to, want := range map[string]string{SSHV4: floatingV4, SSHV6: floatingV6} {
					Eventually(job.SeenAs, time.Minute, time.Millisecond).WithArguments(lab.Flow{To: to, Timeout: 100 * time.Millisecond}).Should(Equal(want), "held by "+n.Name)
				}
			}
			AddReportEntry("from the move to new connections", time.Since(moved), ReportEntryVisibilityFailureOrVerbose)
		}
		Expect(leaks()).To(BeZero())
	})

	It("leaves by the second link that it is on, from the moment that it comes", func() {
		second := pair{Fleet: t.Fleet}
		second.addSecondLink(t.a)
		Expect(t.a.IP("route add default via 10.9.2.1 metric 2000", "route add ::/0 via 2001:db8:9:2::1 metric 2000",
			"route add "+floatingV4+" via 10.9.2.1", "route add "+floatingV6+" via 2001:db8:9:2::1")).To(Succeed())
		// The tunnel itself follows the node's routing.
		Expect(t.a.IP("route add default via 10.9.2.1 table 9", "rule add from "+floatingV4+" lookup 9")).To(Succeed())
		t.start(floatingPolicy(candidates, ""))
		astray := Count(t.Router, `iifname "to10.2.1.2" th dport 22`)
		t.link = "eth1"
		t.moveBy(t.a, "10.9.2.2", "2001:db8:9:2::2")
		t.expectAllSeenAtIt()
		Expect(astray()).To(BeZero())
	})

	It("lets nothing out from another source after a flush, and its saved rules load", func() {
		t.moveTo(t.a)
		t.start(floatingPolicy(candidates, "toPorts: [2000, 5000-9999]"))
		OnEach("(echo flush ruleset; nft list ruleset) >/run/saved; nft -f /run/saved", t.nodes...)
		for _, job := range t.jobs {
			Expect(job.Check(Jobs())).To(Succeed())
		}
		t.expectAllSeenAtIt()

		t.sync() // it gives the containers their kill switches
		leaks := t.countLeaks()
		OnEach(reload, t.a, t.b)
		Concurrently(len(t.jobs), func(i int) { expectNoWay(t.jobs[i].Host, SSHV4, SSHV6) })
		t.sync()
		t.expectAllSeenAtIt()
		Expect(leaks()).To(BeZero())
	})

	It("has its place in each command", Slow, func() {
		t.moveTo(t.a)
		t.start(floatingPolicy(candidates, ""))
		t.sync()
		states := map[*lab.Node]string{t.sender: "up", t.a: "this node", t.b: "up"}
		for n, state := range states {
			for to, want := range map[string]string{SSHV4: floatingV4, SSHV6: floatingV6} {
				Eventually(func() string { return n.Tool("explain", "job", to).Stdout }).
					Should(ContainSubstring("Gateway:    %s, as %s: %s\n", floatingV4, want, state))
				Expect(gjson.Get(n.Tool("trace", "job", to, "--json").Stdout, "[agrees,seenAs]").Raw).To(MatchJSON(fmt.Sprintf("[true, %q]", want)), n.Name)
			}
			Expect(Complaints(n)).NotTo(ContainElement(HaveField("Check", Not(Equal("install")))), n.Name)
		}
		Expect(t.b.Tool("doctor").Stdout).To(ContainSubstring("this node stands by for partner"))
		Expect(t.b.Tool("list").Stdout).To(ContainSubstring(" gateway:partner "))
		Expect(t.b.Tool("policy").Stdout).To(ContainSubstring("floating: [" + floatingV4))
		for n, holds := range map[*lab.Node]int{t.a: 1, t.b: 0} {
			Expect(n.Tool("metrics").Stdout).To(And(
				ContainSubstring(`ip_masq_gateway_holder{address=%q,gateway="partner"} %d`, floatingV4, holds),
				ContainSubstring(`ip_masq_gateway_up{family="ipv6",gateway="partner",gateway_node=%q} 1`, n.Name)))
		}
		seen := Must(hold(t.jobs[2], lab.TCP)[0].Ask()).Source.String()
		Expect(gjson.Get(t.a.Tool("flows", seen, "--json").Stdout, "flows.0.[sender,gateway]").Raw).To(MatchJSON(`["10.2.2.2", "partner"]`))

		By("what can be wrong")
		Expect(t.a.IP("addr del " + floatingV6 + "/128 dev " + t.link)).To(Succeed())
		Expect(t.a.Sysctl("netfilter/nf_conntrack_tcp_loose", "0")).To(Succeed())
		Expect(Complaints(t.a)).To(ContainElements(BeFinding("warning", "gateways", "and lacks "+floatingV6), BeFinding("warning", "gateways", "nf_conntrack_tcp_loose is 0")))
		Expect(t.a.IP("addr add " + floatingV6 + "/128 dev " + t.link)).To(Succeed())
		t.moveTo(t.sender)
		ExpectComplaint(t.sender, "fault", "gateways", `is not listed in its "nodes"`)
		expectNoWay(t.jobs[0].Host, SSHV4)
		Eventually(Complaints).WithArguments(t.b).Should(ContainElement(BeFinding("fault", "gateways", "no node answers at "+floatingV4)))

		By("uninstall, which leaves the address to whoever put it there")
		t.moveTo(t.a)
		for i, n := range t.nodes[1:] {
			Expect(t.jobs[1+i].Del(Jobs())).To(Succeed())
			Expect(n.HideInstallations()).To(Succeed())
			Expect(n.Tool("uninstall").Err()).To(Succeed())
			Expect(n.Leftovers()).To(BeEmpty())
		}
		Expect(t.a.Run("ip", "address")).To(ContainSubstring(floatingV4))
	})

	It("is what validate and doctor offer for one to on two nodes, which a check makes work", Slow, func() {
		policy := func(check string) string {
			return fmt.Sprintf(`gateways: [{name: partner, %sfrom: 10.1.0.0/16, nodes: [{address: 10.2.1.2, to: %s}, {address: 10.2.2.2, to: %[2]s}]}]
snat: [{gateway: partner, protocol: tcp, ports: [22]}]`, check, floatingV4)
		}
		t.moveTo(t.a)
		t.start(policy(""))
		refused := t.sender.Tool("validate", lab.PolicyDir)
		Expect([]any{refused.Code, refused.Stdout}).To(HaveExactElements(1, ContainSubstring("use floating: "+floatingV4)))
		ExpectComplaint(t.sender, "fault", "policy", `shares its "to" address `+floatingV4)

		for _, n := range t.nodes {
			WritePolicy(n, policy("check: '"+ServerV4+":9000', "))
			Must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
		}
		Expect(t.sender.Tool("validate", lab.PolicyDir).Err()).To(Succeed())
		for _, n := range []*lab.Node{t.a, t.b} {
			t.moveTo(n)
			Eventually(func() string { return t.sender.Tool("explain", "job", SSHV4).Stdout }, time.Minute).
				Should(And(ContainSubstring("%s, as %s: up", n.Name, floatingV4), ContainSubstring(": silent")))
			Eventually(func(g Gomega) {
				for i := range 16 {
					g.Expect(t.jobs[0].SeenAs(lab.Flow{To: fmt.Sprintf("198.51.100.%d:22", 10+i), Timeout: NoAnswer})).To(Equal(floatingV4))
				}
			}, time.Minute).Should(Succeed())
		}
	})
})
