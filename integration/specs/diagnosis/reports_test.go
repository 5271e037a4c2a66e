package diagnosis_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"syscall"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

const eachVerdict = `{"nonMasqueradeCIDRs": ["10.240.0.0/16"], "snat": [{"to": "` + lab.SpareV4 + `", "protocol": "tcp", "ports": [22]}]}`

var _ = OnEachBackend("flows", func(backend lab.Backend) {
	It("names the right one of 100 containers that share the node's address", Label("slow"), func() {
		node := NewNode(backend)
		network := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4), backend.Plugin("{}"))
		seenAs := make([]string, 100)
		for i := range seenAs {
			c := RunNamedPod(node, network, fmt.Sprint("c", i), "shop", fmt.Sprint("web-", i))
			// All from one port, so only the translation tells them apart.
			seenAs[i] = OpenFlow(c, lab.Flow{To: ElsewhereV4, From: c.V4() + ":40000"})
		}
		for i, source := range seenAs {
			Expect(source).To(HavePrefix(lab.NodeV4 + ":"))
			Expect(FlowsOn(node, source)).To(Equal([]ReportedFlow{{
				ContainerID: fmt.Sprint("c", i), Namespace: "shop", Name: fmt.Sprint("web-", i), Protocol: "tcp", Verdict: "masquerade",
				Destination: ElsewhereV4 + ":9000", TranslatedDestination: ElsewhereV4 + ":9000", TranslatedSource: source,
			}}))
		}
	})

	It("and metrics tell the verdicts apart, and no report changes anything", func() {
		node := NewNode(backend)
		web := Must(node.RunContainer("web", Pods(backend, eachVerdict)))
		Expect(node.Sh("iptables -t nat -A PREROUTING -d 10.96.0.1 -j DNAT --to " + ExemptV4)).To(Succeed())
		Expect(node.Outside.Listen(lab.Port)).To(Succeed())
		for flow, verdict := range map[lab.Flow]string{
			{To: "10.96.0.1"}: "keep", {To: ElsewhereV4 + ":22"}: "snat", {To: ElsewhereV4}: "masquerade", {To: ElsewhereV6, Protocol: lab.UDP}: "masquerade",
		} {
			Expect(FlowsOn(node, OpenFlow(web, flow))).To(ConsistOf(HaveField("Verdict", verdict)), flow.To)
		}
		Expect(node.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4), "the node's own connection is not listed")
		Expect(FlowsOn(node)).To(HaveLen(4))

		before := RulesAndRecords(node)
		Expect(node.Tool("flows").Stdout).To(MatchRegexp(`web +- +pods +tcp +10.244.1.2:\d+ +10.244.1.2:\d+ +10.96.0.1:9000 +10.240.0.9:9000 +keep\n`))
		Expect(strings.Split(node.Tool("metrics").Stdout, "\n")).To(ContainElements(
			`ip_masq_attachments{backend="`+backend.Name+`",network="pods",state="live"} 1`,
			`ip_masq_flows{network="pods",verdict="keep"} 1`,
			`ip_masq_flows{network="pods",verdict="masquerade"} 2`,
			`ip_masq_flows{network="pods",verdict="snat"} 1`,
			`ip_masq_policy_fault{network="pods"} 0`))
		Expect(node.Tool("list").Err()).To(Succeed())
		Expect(node.Tool("explain", "web", ExemptV4).Err()).To(Succeed())
		Expect(RulesAndRecords(node)).To(Equal(before))
	})
})

var _ = Describe("The reports", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	network := Pods(lab.Nftables, Exempting)
	BeforeEach(func() { node = NewNode(lab.Nftables) })

	It("follow new flows while an address changes hands, and stop on SIGTERM", func() {
		text, asJSON := FollowFlowsOn(node), FollowFlowsOn(node, "--json", lab.NodeV4)
		for _, id := range []string{"first", "second"} {
			c := Must(node.NewContainer(id)).Arg("IP", PodV4).Arg("K8S_POD_NAME", "a\n\x1b[2J")
			Expect(c.Add(network)).To(Succeed())
			source := Must(c.Probe(lab.Flow{To: ElsewhereV4})).Source
			Eventually(text.Output).Should(ContainSubstring(
				`seen-as=%s destination=203.0.113.9:9000 dnat-to=- verdict=masquerade network="pods" container=%q name="a\n\x1b[2J"`+"\n", source, id))
			Eventually(asJSON.Output).Should(MatchRegexp(`"event":"flow".*"containerID":%q.*"translatedSource":"%s"`, id, source))
			Expect(c.SeenBy(ExemptV4)).To(Equal(PodV4))
			Eventually(text.Output).Should(ContainSubstring(`verdict=keep network="pods" container=%q`, id))
			Expect(c.Del(network)).To(Succeed())
		}
		Expect(asJSON.Signal(syscall.SIGTERM)).To(Succeed())
		ended := asJSON.Wait()
		Expect(ended.Code).To(Equal(0))
		Expect(strings.Count(ended.Stdout, "\n")).To(Equal(2))
	})

	It("say when events were lost, and go on", Label("slow"), func() {
		web := Must(node.RunContainer("web", network))
		follower := FollowFlowsOn(node, "--json", lab.NodeV4)
		Expect(follower.Pause()).To(Succeed())
		Expect(web.Do(func() error {
			socket, err := net.ListenUDP("udp4", nil)
			if err != nil {
				return err
			}
			defer func() { _ = socket.Close() }()
			const moreThanTheQueueHolds = 60_000
			for port := uint16(1); port <= moreThanTheQueueHolds && err == nil; port++ {
				_, err = socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr(ExemptV4), port))
			}
			return err
		})).To(Succeed())
		Expect(follower.Signal(syscall.SIGCONT)).To(Succeed())
		Eventually(follower.Output).Should(ContainSubstring(`"event":"lost"}`))
		Eventually(func() string {
			Expect(web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
			return follower.Output()
		}).Should(ContainSubstring(`"verdict":"masquerade"`))
	})

	It("refuse to follow a kernel that sends no events", func() {
		Expect(node.Sysctl("netfilter/nf_conntrack_events", "0")).To(Succeed())
		Expect(node.Tool("flows", "--follow").Err()).To(MatchError(ContainSubstring("nf_conntrack_events=1")))
	})

	It("list live and dead containers with their policy, and keep names as text", func() {
		Expect(node.Tool("list", "--json").Stdout).To(MatchJSON(`{"attachments": []}`))
		Expect(node.WriteFile(PolicyFile, "allowRequests: {snatTo: 192.0.2.9}\nworkloads:\n- match: {K8S_POD_NAMESPACE: billing}")).To(Succeed())
		api := Must(node.NewContainer(strings.Repeat("ab", 32))).Arg("K8S_POD_NAMESPACE", "billing").Arg("K8S_POD_NAME", "api\x1b[2J").Arg("IP_MASQ_SNAT_TO", lab.SpareV4)
		Expect(api.Add(network)).To(Succeed())
		Expect(Must(node.RunContainer("gone", network)).Kill()).To(Succeed())

		Expect(node.Tool("list").Stdout).To(MatchRegexp(`^CONTAINER +NAME +NETWORK +INTERFACE +ADDRESSES +EGRESS +BACKEND +POLICY +STATE
ababababababa +billing/api\\x1b\[2J +pods +eth0 +10.244.1.2,fd00:244:1::2 +192.0.2.9 +nftables +\w{8}\+workload\+request +live
gone +- +pods +eth0 +10.244.1.3,fd00:244:1::3 +- +nftables +\w{8} +dead
$`))
		varying := regexp.MustCompile(`"(added|revision|reason)": "[^"]+"`)
		Expect(varying.ReplaceAllString(node.Tool("list", "--json").Stdout, `"$1": "x"`)).To(MatchJSON(`{"attachments": [
			{"network": "pods", "containerID": "` + api.ID + `", "ifName": "eth0", "namespace": "billing", "name": "api\u001b[2J",
			 "addresses": ["10.244.1.2", "fd00:244:1::2"], "fixedAddresses": ["192.0.2.9"], "backend": "nftables", "wrapped": false, "state": "live", "added": "x",
			 "policy": {"revision": "x", "workload": {"file": "` + PolicyFile + `", "line": 3}, "request": {"snatTo": ["192.0.2.9"]}}},
			{"network": "pods", "containerID": "gone", "ifName": "eth0",
			 "addresses": ["10.244.1.3", "fd00:244:1::3"], "backend": "nftables", "wrapped": false, "state": "dead", "added": "x",
			 "reason": "x", "policy": {"revision": "x"}}]}`))
	})

	It("count sweeps, repairs, policy errors and syncs", func() {
		samples := func() []string { return strings.Split(Must(node.Run(node.Binary, "metrics")), "\n") }
		counted := []string{"sweep_removals_total", "drift_repairs_total", "policy_errors_total", "last_good_sync_timestamp_seconds"}
		Must(node.RunContainer("web", network))
		Expect(Must(node.RunContainer("gone", network)).Kill()).To(Succeed())
		for _, name := range counted {
			Expect(samples()).To(ContainElement("ip_masq_" + name + " 0"))
		}

		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Sh("nft flush ruleset")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.WriteFile(PolicyFile, "sweep: [")).To(Succeed())
		Must(node.RunContainer("late", network))
		for _, name := range counted {
			Expect(samples()).To(ContainElement(MatchRegexp(`^ip_masq_%s [1-9]\d*$`, name)))
		}
		Expect(samples()).To(ContainElement(`ip_masq_policy_fault{network="pods"} 1`))
	})

	It("are served by sync --watch, with a health check", func() {
		const address = "127.0.0.1:9641"
		Must(node.RunContainer("web", network))
		watcher := Must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch", "--metrics-addr", address}}))
		get := func(path string) (answer string, err error) {
			err = node.Do(func() error {
				conn, err := net.Dial("tcp", address)
				if err != nil {
					return err
				}
				defer func() { _ = conn.Close() }()
				fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: node\r\n\r\n", path)
				data, err := io.ReadAll(conn)
				answer = string(data)
				return err
			})
			return answer, err
		}
		Eventually(get).WithArguments("/healthz").Should(HavePrefix("HTTP/1.1 200 "))
		Eventually(get).WithArguments("/metrics").Should(MatchRegexp(`(?s)state="live"} 1\n.*\nip_masq_last_good_sync_timestamp_seconds [1-9]`))
		Expect(watcher.Signal(syscall.SIGTERM)).To(Succeed())
		Expect(watcher.Wait().Code).To(Equal(0))
	})

	It("ask for root in plain words", func() {
		Must(node.RunContainer("web", network))
		// A copy, since the checkout may be closed to other users.
		Expect(node.Sh("install -m 755 " + node.Binary + " /run/ip-masq-copy")).To(Succeed())
		for _, args := range [][]string{{"list"}, {"explain", "web", ExemptV4}, {"flows"}, {"metrics"}} {
			result := node.Exec(lab.Command{Args: append([]string{"setpriv", "--reuid=65534", "/run/ip-masq-copy"}, args...)})
			Expect(result.Code).To(Equal(1), args[0])
			Expect(result.Stderr).To(ContainSubstring("as root, for example with sudo"), args[0])
		}
	})
})
