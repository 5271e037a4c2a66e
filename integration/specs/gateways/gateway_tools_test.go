package gateways_test

import (
	"fmt"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("With gateways,", OnGateways, func() {
	var f *Fleet
	var job *lab.Container
	BeforeEach(func() {
		f = NewFleet()
		job = Must(f.W1.RunContainer("job", Jobs()))
		Eventually(exitsInUse).WithArguments(job, NoAnswer).Should(HaveLen(4))
	})
	asJSON := func(n *lab.Node, args ...string) gjson.Result {
		return gjson.Parse(n.Tool(append(args, "--json")...).Stdout)
	}
	// silence returns once the sender has noticed.
	silence := func(nodes ...*lab.Node) {
		GinkgoHelper()
		for _, n := range nodes {
			Must(f.Silence(n))
		}
		Eventually(func() int {
			return strings.Count(f.W1.Tool("explain", "job", SSHV4).Stdout, ": silent")
		}, 20*time.Second).Should(Equal(len(nodes)))
	}

	It("explain, trace, doctor and metrics follow each node's state", Slow, func() {
		Expect(f.W1.Tool("explain", "job", SSHV4).Stdout).To(ContainSubstring(`Verdict:    gateway
Seen as:    an address of the gateway fixed
Because:    an snat entry matches (network layer, /etc/cni/ip-masq.d/site.yaml:6)
Gateway:    10.2.1.2, as 203.0.113.1: up
Gateway:    10.2.2.2, as 203.0.113.2: up
`))
		for _, to := range []string{SSHV4, "198.51.100.11:22", "198.51.100.12:22", TLSV4, TLSV6} {
			story := asJSON(f.W1, "trace", "job", to)
			Expect(story.Get("agrees").Bool()).To(BeTrue(), story.Raw)
			Expect(job.SeenBy(to)).To(Equal(story.Get("seenAs").Str))
		}
		own := Must(f.G1.RunContainer("own", Jobs()))
		Expect(asJSON(f.G1, "trace", "own", SSHV6).Get("[agrees,seenAs]").Raw).To(MatchJSON(fmt.Sprintf("[true, %q]", Must(own.SeenBy(SSHV6)))))
		for _, n := range f.All {
			Expect(n.Tool("doctor").Stdout).To(And(MatchRegexp(`ok +gateways`), Not(ContainSubstring("fault ")), Not(ContainSubstring("warning "))), n.Name)
		}

		silence(f.G1)
		Expect(asJSON(f.W1, "explain", "job", SSHV4).Get("seenAs").Str).To(Equal(Must(job.SeenBy(SSHV4))))
		Expect(f.W1.Tool("doctor").Stdout).To(MatchRegexp(`warning +gateways +10.2.1.2 does not answer`))
		Expect(f.W1.Tool("metrics").Stdout).To(And(
			ContainSubstring(`ip_masq_gateway_up{family="ipv4",gateway="fixed",gateway_node="10.2.1.2"} 0`),
			ContainSubstring(`ip_masq_gateway_up{family="ipv4",gateway="fixed",gateway_node="10.2.2.2"} 1`),
			MatchRegexp(`ip_masq_flows{network="jobs",verdict="gateway"} [1-9]`)))

		silence(f.G1, f.G2)
		Expect(asJSON(f.W1, "trace", "job", SSHV4).Get("outcome").Str).To(Equal("dropped"))
		Expect(f.W1.Tool("doctor").Stdout).To(MatchRegexp(`fault +gateways .* connections are dropped`))
	})

	It("flows on the gateway names the sender, and the command that names the container there", func() {
		f.Apply(FleetPolicy(FixedNodes)+"flowLog: /run/flows.log", f.G3)
		Must(f.G3.Start(lab.Command{Args: []string{f.G3.Binary, "sync", "--watch"}}))
		Eventually(func() (string, error) {
			Must(job.SeenBy(TLSV4))
			return f.G3.ReadFile("/run/flows.log")
		}).Should(ContainSubstring(`"sender":"10.1.1.2"`))
		for _, to := range []string{TLSV4, TLSV6} {
			conn := Must(job.Dial(lab.Flow{To: to}))
			seen := Must(conn.Ask()).Source.String()
			there := asJSON(f.G3, "flows", seen).Get("flows.0")
			Expect(there.Get("[sender,gateway,verdict]").Raw).To(MatchJSON(`["10.1.1.2", "other", "gateway"]`))
			Expect(f.G3.Tool("flows", seen).Stdout).To(ContainSubstring("run there: " + there.Get("ask").Str))
			Expect(f.W1.Run("sh", "-c", strings.Replace(there.Get("ask").Str, "ip-masq", f.W1.Binary, 1))).To(MatchRegexp(`job +.*jobs +tcp .* gateway`))
			Expect(conn.Close()).To(Succeed())
		}
	})

	It("sync lists and restarts the connections that come to take one", func() {
		conn := Must(job.Dial(lab.Flow{Protocol: lab.UDP, To: ServerV4}))
		DeferCleanup(conn.Close)
		Expect(Must(conn.Ask()).Source.Addr().String()).To(Equal("10.1.1.2"))
		wider := FleetPolicy(FixedNodes) + "  - {gateway: other, protocol: udp}\n"
		f.Apply(wider, f.G3)
		WritePolicy(f.W1, wider)
		Expect(asJSON(f.W1, "sync", "--dry-run").Get("affected.#").Int()).To(BeEquivalentTo(1))
		Expect(f.W1.Tool("sync").Err()).To(Succeed())
		Expect(Must(conn.Ask()).Source.Addr().String()).To(Equal("10.1.1.2"))
		Expect(f.W1.Tool("sync", "--flush-conntrack").Stdout).To(Equal("Flushed 1 flow.\n"))
		Expect(ExitOf(Must(conn.Ask()).Source.Addr())).To(Equal(3))
	})

	It("a container may ask for one that allowRequests names, and policy shows them", func() {
		f.Apply(FleetPolicy(FixedNodes) + "allowRequests: {gateways: other}")
		asker := Must(f.W1.NewContainer("asker")).Arg("IP_MASQ_GATEWAY", "other")
		Expect(asker.Add(Jobs())).To(Succeed())
		for _, to := range []string{SSHV4, ServerV6} {
			Expect(ExitTo(asker, lab.Flow{To: to})).To(Equal(3))
		}
		Expect(Must(f.W1.NewContainer("greedy")).Arg("IP_MASQ_GATEWAY", "fixed").Add(Jobs())).To(MatchError(ContainSubstring("allowRequests.gateways")))
		Expect(f.G1.Tool("policy").Stdout).To(MatchRegexp(`gateways +\{name: other, .*site.yaml:4`))
	})

	DescribeTable("doctor's remedy lets them through a FORWARD policy of drop at both ends", func(dropping string) {
		OnEach(dropping, f.All...)
		expectNoWay(job.Host, SSHV4, SSHV6)
		for _, n := range f.All {
			applyRemedies(n, "gateways")
			Expect(n.Tool("doctor").Stdout).NotTo(MatchRegexp(`warning +gateways`))
		}
		for _, to := range []string{SSHV4, SSHV6, TLSV4, TLSV6} {
			Expect(ExitTo(job, lab.Flow{To: to})).NotTo(BeZero())
		}
		Expect(job.SeenAs(lab.Flow{To: ServerV4, Timeout: NoAnswer})).Error().To(HaveOccurred(), "the rest is still dropped")
	},
		Entry("as Docker sets it", `for t in iptables ip6tables; do
			$t -N DOCKER-USER; $t -A DOCKER-USER -j RETURN; $t -A FORWARD -j DOCKER-USER; $t -P FORWARD DROP
			$t -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; $t -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
		done`),
		Entry("in a native table", `nft 'table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }'`),
	)

	It("doctor on a gateway finds what its probes do not", func() {
		Expect(f.G3.Sysctl("ipv4/ip_forward", "0")).To(Succeed())
		Expect(job.SeenAs(lab.Flow{To: TLSV4, Timeout: NoAnswer})).Error().To(HaveOccurred())
		applyRemedies(f.G3, "forwarding")
		Expect(ExitTo(job, lab.Flow{To: TLSV4})).To(Equal(3))

		OnEach("ip addr del 203.0.113.3/32 dev lo; ip rule del pref 32763", f.G3)
		Expect(f.G3.Tool("doctor").Stdout).To(And(
			MatchRegexp(`fault +gateways .*routing rule 32763`), ContainSubstring("203.0.113.3, which this node lacks")))

		unsynced := f.Node("10.2.4.2")
		WritePolicy(unsynced, FleetPolicy("{address: 10.2.4.2}"))
		Expect(unsynced.Tool("sync", "--dry-run").Stdout).To(ContainSubstring("would be a gateway of: fixed"))
		Expect(unsynced.Leftovers()).To(BeEmpty())
		Expect(unsynced.Tool("doctor").Stdout).To(MatchRegexp(`warning +gateways .*\n +ip-masq sync`))
	})
})
