package integration_test

import (
	"fmt"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	"ip-masq/integration/lab"
)

var _ = Describe("With gateways,", onGateways, func() {
	var f *fleet
	var job *lab.Container
	BeforeEach(func() {
		f = newFleet()
		job = must(f.w1.RunContainer("job", jobs()))
		Eventually(exitsInUse).WithArguments(job, noAnswer).Should(HaveLen(4))
	})
	asJSON := func(n *lab.Node, args ...string) gjson.Result {
		return gjson.Parse(n.Tool(append(args, "--json")...).Stdout)
	}
	// silence returns once the sender has noticed.
	silence := func(nodes ...*lab.Node) {
		GinkgoHelper()
		for _, n := range nodes {
			must(f.Silence(n))
		}
		Eventually(func() int {
			_, _ = exitsInUse(job, noAnswer) // traffic makes the kernel probe
			return strings.Count(f.w1.Tool("explain", "job", sshV4).Stdout, ": silent")
		}, 20*time.Second).Should(Equal(len(nodes)))
	}

	It("explain, trace, doctor and metrics follow each node's state", slow, func() {
		Expect(f.w1.Tool("explain", "job", sshV4).Stdout).To(ContainSubstring(`Verdict:    gateway
Seen as:    an address of the gateway fixed
Because:    an snat entry matches (network layer, /etc/cni/ip-masq.d/site.yaml:6)
Gateway:    10.2.1.2, as 203.0.113.1: up
Gateway:    10.2.2.2, as 203.0.113.2: up
`))
		for _, to := range []string{sshV4, "198.51.100.11:22", "198.51.100.12:22", tlsV4, tlsV6} {
			story := asJSON(f.w1, "trace", "job", to)
			Expect(story.Get("agrees").Bool()).To(BeTrue(), story.Raw)
			Expect(job.SeenBy(to)).To(Equal(story.Get("seenAs").Str))
		}
		own := must(f.g1.RunContainer("own", jobs()))
		Expect(asJSON(f.g1, "trace", "own", sshV6).Get("[agrees,seenAs]").Raw).To(MatchJSON(fmt.Sprintf("[true, %q]", must(own.SeenBy(sshV6)))))
		for _, n := range f.all {
			Expect(n.Tool("doctor").Stdout).To(And(MatchRegexp(`ok +gateways`), Not(ContainSubstring("fault ")), Not(ContainSubstring("warning "))), n.Name)
		}

		silence(f.g1)
		Expect(asJSON(f.w1, "explain", "job", sshV4).Get("seenAs").Str).To(Equal(must(job.SeenBy(sshV4))))
		Expect(f.w1.Tool("doctor").Stdout).To(MatchRegexp(`warning +gateways +10.2.1.2 does not answer`))
		Expect(f.w1.Tool("metrics").Stdout).To(And(
			ContainSubstring(`ip_masq_gateway_up{family="ipv4",gateway="fixed",node="10.2.1.2"} 0`),
			ContainSubstring(`ip_masq_gateway_up{family="ipv4",gateway="fixed",node="10.2.2.2"} 1`),
			MatchRegexp(`ip_masq_flows{network="jobs",verdict="gateway"} [1-9]`)))

		silence(f.g1, f.g2)
		Expect(asJSON(f.w1, "trace", "job", sshV4).Get("outcome").Str).To(Equal("dropped"))
		Expect(f.w1.Tool("doctor").Stdout).To(MatchRegexp(`fault +gateways .* connections are dropped`))
	})

	It("flows on the gateway names the sender, and the command that names the container there", func() {
		f.apply(fleetPolicy(fixedNodes)+"flowLog: /run/flows.log", f.g3)
		must(f.g3.Start(lab.Command{Args: []string{f.g3.Binary, "sync", "--watch"}}))
		Eventually(func() (string, error) {
			must(job.SeenBy(tlsV4))
			return f.g3.ReadFile("/run/flows.log")
		}).Should(ContainSubstring(`"sender":"10.1.1.2"`))
		for _, to := range []string{tlsV4, tlsV6} {
			conn := must(job.Dial(lab.Flow{To: to}))
			seen := must(conn.Ask()).Source.String()
			there := asJSON(f.g3, "flows", seen).Get("flows.0")
			Expect(there.Get("[sender,gateway,verdict]").Raw).To(MatchJSON(`["10.1.1.2", "other", "gateway"]`))
			Expect(f.g3.Tool("flows", seen).Stdout).To(ContainSubstring("run there: " + there.Get("ask").Str))
			Expect(f.w1.Run("sh", "-c", strings.Replace(there.Get("ask").Str, "ip-masq", f.w1.Binary, 1))).To(MatchRegexp(`job +.*jobs +tcp .* gateway`))
			Expect(conn.Close()).To(Succeed())
		}
	})

	It("sync lists and restarts the connections that come to take one", func() {
		conn := must(job.Dial(lab.Flow{Protocol: lab.UDP, To: serverV4}))
		DeferCleanup(conn.Close)
		Expect(must(conn.Ask()).Source.Addr().String()).To(Equal("10.1.1.2"))
		wider := fleetPolicy(fixedNodes) + "  - {gateway: other, protocol: udp}\n"
		f.apply(wider, f.g3)
		writePolicy(f.w1, wider)
		Expect(asJSON(f.w1, "sync", "--dry-run").Get("affected.#").Int()).To(BeEquivalentTo(1))
		Expect(f.w1.Tool("sync").Err()).To(Succeed())
		Expect(must(conn.Ask()).Source.Addr().String()).To(Equal("10.1.1.2"))
		Expect(f.w1.Tool("sync", "--flush-conntrack").Stdout).To(Equal("Flushed 1 flow.\n"))
		Expect(exitOf(must(conn.Ask()).Source.Addr())).To(Equal(3))
	})

	It("a container may ask for one that allowRequests names, and policy shows them", func() {
		f.apply(fleetPolicy(fixedNodes) + "allowRequests: {gateways: other}")
		asker := must(f.w1.NewContainer("asker")).Arg("IP_MASQ_GATEWAY", "other")
		Expect(asker.Add(jobs())).To(Succeed())
		for _, to := range []string{sshV4, serverV6} {
			Expect(exitTo(asker, lab.Flow{To: to})).To(Equal(3))
		}
		Expect(must(f.w1.NewContainer("greedy")).Arg("IP_MASQ_GATEWAY", "fixed").Add(jobs())).To(MatchError(ContainSubstring("allowRequests.gateways")))
		Expect(f.g1.Tool("policy").Stdout).To(MatchRegexp(`gateways +\{name: other, .*site.yaml:4`))
	})

	DescribeTable("doctor's remedy lets them through a FORWARD policy of drop at both ends", func(dropping string) {
		onEach(dropping, f.all...)
		expectNoWay(job.Host, sshV4, sshV6)
		for _, n := range f.all {
			applyRemedies(n, "gateways")
			Expect(n.Tool("doctor").Stdout).NotTo(MatchRegexp(`warning +gateways`))
		}
		for _, to := range []string{sshV4, sshV6, tlsV4, tlsV6} {
			Expect(exitTo(job, lab.Flow{To: to})).NotTo(BeZero())
		}
		Expect(job.SeenAs(lab.Flow{To: serverV4, Timeout: noAnswer})).Error().To(HaveOccurred(), "the rest is still dropped")
	},
		Entry("as Docker sets it", `for t in iptables ip6tables; do
			$t -N DOCKER-USER; $t -A DOCKER-USER -j RETURN; $t -A FORWARD -j DOCKER-USER; $t -P FORWARD DROP
			$t -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; $t -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
		done`),
		Entry("in a native table", `nft 'table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }'`),
	)

	It("doctor on a gateway finds what its probes do not", func() {
		Expect(f.g3.Sysctl("ipv4/ip_forward", "0")).To(Succeed())
		Expect(job.SeenAs(lab.Flow{To: tlsV4, Timeout: noAnswer})).Error().To(HaveOccurred())
		applyRemedies(f.g3, "forwarding")
		Expect(exitTo(job, lab.Flow{To: tlsV4})).To(Equal(3))

		onEach("sysctl -w net.ipv4.conf.all.rp_filter=2; ip addr del 203.0.113.3/32 dev lo; ip rule del pref 103", f.g3)
		Expect(f.g3.Tool("doctor").Stdout).To(And(
			MatchRegexp(`fault +gateways .*routing rule 103`), ContainSubstring("rp_filter is not strict"), ContainSubstring("203.0.113.3, which this node lacks")))

		unsynced := f.node("10.2.4.2")
		writePolicy(unsynced, fleetPolicy("{address: 10.2.4.2}"))
		Expect(unsynced.Tool("sync", "--dry-run").Stdout).To(ContainSubstring("would be a gateway of: fixed"))
		Expect(unsynced.Leftovers()).To(BeEmpty())
		Expect(unsynced.Tool("doctor").Stdout).To(MatchRegexp(`warning +gateways .*\n +ip-masq sync`))
	})
})
