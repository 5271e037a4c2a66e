package diagnosis_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// The node's /run is its own.
const flowLogDir, flowLog = "/run/log", "/run/log/flows.jsonl"

type loggedEvent struct {
	Time, Since                                        time.Time
	Event, Reason, ContainerID, Name, TranslatedSource string
	Lines                                              int
	Ended, Uncertain                                   bool
}

type flowHistory struct {
	Flows, Gaps []loggedEvent
	Warnings    []string
}

func flowsSince(node *lab.Node, args ...string) flowHistory {
	GinkgoHelper()
	return ToolJSON[flowHistory](node, append([]string{"flows", "--since", "1h"}, args...)...)
}

// tally returns the number of flow lines, and the number that lost lines own up to.
func tally(text string) (logged, lost int) {
	GinkgoHelper()
	for line := range strings.Lines(text[:strings.LastIndex(text, "\n")+1]) {
		var e loggedEvent
		Expect(json.Unmarshal([]byte(line), &e)).To(Succeed(), line)
		if lost += e.Lines; e.Event == "flow" {
			logged++
		}
	}
	return logged, lost
}

func keepFlowLog(node *lab.Node) *lab.Process {
	GinkgoHelper()
	watcher := Must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))
	Eventually(watcher.Output).Should(ContainSubstring("keeping the flow log"))
	return watcher
}

// openFlows opens one UDP flow to each of the ports from first on.
func openFlows(c *lab.Container, first, count int) {
	GinkgoHelper()
	Expect(c.Do(func() error {
		socket, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer func() { _ = socket.Close() }()
		for port := first; port < first+count && err == nil; port++ {
			_, err = socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr(ElsewhereV4), uint16(port)))
		}
		return err
	})).To(Succeed())
}

var _ = OnEachBackend("The flow log", func(backend lab.Backend) {
	It("names a container after it is deleted and its address reused", func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		Expect(node.WriteFile(PolicyFile, "flowLog: "+flowLog)).To(Succeed())
		keepFlowLog(node)
		const hostile = "a\"}\n{\x1b[2J"
		seenAs := map[string]string{}
		for _, id := range []string{"first", "second"} {
			c := Must(node.NewContainer(id)).Pin(PodV4, PodV6).Arg("K8S_POD_NAME", hostile+id)
			Expect(c.Add(network)).To(Succeed())
			Expect(c.SeenBy(ExemptV4)).To(Equal(PodV4))
			Expect(node.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
			for _, flow := range []lab.Flow{{To: ElsewhereV4}, {To: ElsewhereV6, Protocol: lab.UDP}} {
				source := OpenFlow(c, flow)
				seenAs[source] = id
				Eventually(node.ReadFile).WithArguments(flowLog).Should(ContainSubstring(source))
			}
			if id == "first" {
				Expect(c.Del(network)).To(Succeed())
			}
		}

		for source, id := range seenAs {
			Expect(flowsSince(node, source).Flows).To(ConsistOf(And(
				HaveField("ContainerID", id), HaveField("Name", hostile+id), HaveField("Ended", id == "first"),
				HaveField("Time", BeTemporally("~", time.Now(), 10*time.Minute)))))
			Expect(node.Tool("flows", "--since", "1h", source).Stdout).To(And(ContainSubstring(`\x1b[2J`+id), Not(ContainSubstring("\x1b"))))
		}
		Expect(flowsSince(node, "first")).To(And(HaveField("Flows", HaveLen(2)), HaveField("Gaps", BeEmpty())))
		Expect(FlowsOn(node, "second")).To(HaveLen(3))
		Expect(FlowsOn(node, "--since", "1ns", "first")).To(BeEmpty())
		logged, _ := tally(Must(node.ReadFile(flowLog)))
		Expect(logged).To(Equal(len(seenAs)), "only containers' translated connections are logged")
	})
})

var _ = Describe("The flow log", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	var web *lab.Container
	network := Pods(lab.Nftables, Exempting)
	BeforeEach(func() {
		node = NewNode(lab.Nftables)
		Expect(node.WriteFile(PolicyFile, "flowLog: "+flowLog)).To(Succeed())
		web = Must(node.RunContainer("web", network))
	})
	accountedFor := func(text string) int {
		logged, lost := tally(text)
		return logged + lost
	}
	readLog := func() string { return Must(node.ReadFile(flowLog)) }
	expectRepair := func() {
		GinkgoHelper()
		Expect(node.Flush(lab.Nftables)).To(Succeed())
		Eventually(node.Rules).Should(ContainSubstring(PodV4))
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
	}

	It("and conntrack give a connection one verdict, also when its snat entry has gone", func() {
		Expect(node.WriteFile(PolicyFile, fmt.Sprintf("flowLog: %s\nsnat: [{to: %s, protocol: tcp}, {to: '%s', protocol: tcp}]", flowLog, lab.SpareV4, lab.SpareV6))).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		keepFlowLog(node)
		verdicts := map[string]string{}
		for _, to := range []string{ElsewhereV4, ElsewhereV6} {
			verdicts[OpenFlow(web, lab.Flow{To: to})] = "snat"
			verdicts[OpenFlow(web, lab.Flow{To: to, Protocol: lab.UDP})] = "masquerade"
		}
		Eventually(readLog).Should(WithTransform(accountedFor, Equal(len(verdicts))))
		Expect(node.WriteFile(PolicyFile, "flowLog: "+flowLog)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		for source, verdict := range verdicts {
			Expect(FlowsOn(node, "--since", "1h", source)).To(ConsistOf(HaveField("Verdict", verdict)), source)
			Expect(FlowsOn(node, source)).To(ConsistOf(HaveField("Verdict", verdict)), source)
		}
	})

	It("counts the lines that a full disk costs, and repairs meanwhile", func() {
		Expect(node.Sh("mkdir " + flowLogDir + "; mount -t tmpfs -o size=1m small " + flowLogDir + "; fallocate -l 1016k " + flowLogDir + "/filler")).To(Succeed())
		watcher := keepFlowLog(node)
		openFlows(web, 1, 500)
		Eventually(watcher.Output).Should(ContainSubstring("no space left"))
		expectRepair()
		Expect(node.Sh("rm " + flowLogDir + "/filler")).To(Succeed())
		Eventually(readLog).Should(WithTransform(accountedFor, Equal(501)))
		Expect(node.Tool("flows", "--since", "1h", "web").Stderr).To(MatchRegexp(`lacks at least \d+ connections.*no space left`))
	})

	It("counts the lines that a slow reader costs, and repairs meanwhile", Slow, func() {
		Expect(node.Sh("mkdir " + flowLogDir + "; mkfifo " + flowLog)).To(Succeed())
		reader := Must(node.Start(lab.Command{Args: []string{"sh", "-c", "exec 0<>" + flowLog + "; echo open >&2; exec cat"}}))
		Eventually(reader.Output).Should(Equal("open\n"))
		Expect(reader.Pause()).To(Succeed())
		watcher := keepFlowLog(node)
		const moreThanTheQueueHolds = 17_000
		openFlows(web, 1, moreThanTheQueueHolds)
		Eventually(watcher.Output, "1m").Should(ContainSubstring("more slowly"))
		expectRepair()
		Expect(reader.Signal(syscall.SIGCONT)).To(Succeed())
		Eventually(func() int { return accountedFor(strings.TrimSuffix(reader.Output(), "open\n")) }, "1m", "300ms").Should(Equal(moreThanTheQueueHolds + 1))
	})

	It("tells of events that the kernel had to drop", Slow, func() {
		watcher := keepFlowLog(node)
		Expect(watcher.Pause()).To(Succeed())
		began := time.Now()
		const moreThanTheKernelQueues = 60_000
		openFlows(web, 1, moreThanTheKernelQueues)
		Expect(watcher.Signal(syscall.SIGCONT)).To(Succeed())
		Eventually(flowsSince, "1m", "300ms").WithArguments(node, lab.SpareV4).Should(HaveField("Gaps", ContainElement(And(
			HaveField("Reason", ContainSubstring("faster than they were read")), HaveField("Since", BeTemporally("<", began.Add(time.Second)))))))
	})

	It("rotates within flowLogMiB, and searches the older files", func() {
		Expect(node.WriteFile(PolicyFile, "flowLogMiB: 1\nflowLog: "+flowLog)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		keepFlowLog(node)
		logged := func(source string) []loggedEvent {
			return flowsSince(node, source).Flows
		}
		var sources []string
		for round := range 3 {
			sources = append(sources, Must(web.Probe(lab.Flow{To: ElsewhereV4})).Source.String())
			openFlows(web, 10_000+round*1500, 1500)
		}
		last := Must(web.Probe(lab.Flow{To: ElsewhereV6})).Source.String()
		Eventually(logged).WithArguments(last).Should(ConsistOf(HaveField("Time", Not(BeZero()))))
		Expect(web.Del(network)).To(Succeed())
		Expect(len(Must(node.Run("sh", "-c", "cat "+flowLog+"*")))).To(BeNumerically("~", 7<<17, 1<<17))
		ofTCP := func(source string) []ReportedFlow { return FlowsOn(node, "--since", "1h", source) }
		Expect(ofTCP(sources[2])).To(ContainElement(HaveField("Protocol", "tcp")))
		Expect(ofTCP(sources[0])).NotTo(ContainElement(HaveField("Protocol", "tcp")))
		Expect(flowsSince(node, sources[0]).Warnings).To(ConsistOf(ContainSubstring("has nothing from before")))
	})

	It("tells of the time in which nothing kept it", func() {
		watcher := keepFlowLog(node)
		source := OpenFlow(web, lab.Flow{To: ElsewhereV4})
		Expect(watcher.Signal(syscall.SIGTERM)).To(Succeed())
		Expect(watcher.Wait().Err()).To(Succeed())
		Expect(readLog()).To(ContainSubstring(source))
		stopped := time.Now()
		Expect(flowsSince(node).Warnings).To(ContainElement(ContainSubstring("nothing is writing")))

		keepFlowLog(node)
		Eventually(flowsSince).WithArguments(node).Should(HaveField("Gaps", ConsistOf(And(
			HaveField("Since", And(Not(BeZero()), BeTemporally("<", stopped))), HaveField("Time", BeTemporally(">", stopped))))))
		Expect(flowsSince(node).Warnings).NotTo(ContainElement(ContainSubstring("nothing is writing")))
	})

	It("does not swear to an owner when it read late and the address had changed hands", func() {
		gone := Must(node.RunContainer("gone", network))
		watcher := keepFlowLog(node)
		// Stopped in its first sync, the watcher would keep the node's lock.
		Eventually(node.Tool).WithArguments("metrics").Should(HaveField("Stdout", MatchRegexp(`timestamp_seconds [1-9]`)))
		holder := HoldLock(node, NodeLock)
		Expect(watcher.Pause()).To(Succeed())
		holder.Kill()
		source := OpenFlow(web, lab.Flow{To: ElsewhereV4})
		OpenFlow(gone, lab.Flow{To: ElsewhereV4})
		Expect(gone.Del(network)).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(Must(node.NewContainer("heir")).Pin(PodV4, PodV6).Add(network)).To(Succeed())
		time.Sleep(time.Second)
		Expect(watcher.Signal(syscall.SIGCONT)).To(Succeed())
		Eventually(flowsSince).WithArguments(node, source).Should(And(
			HaveField("Flows", ConsistOf(HaveField("Uncertain", true))),
			HaveField("Gaps", ConsistOf(HaveField("Reason", ContainSubstring("read late"))))))
	})

	It("follows its settings while it runs, for each network", func() {
		Expect(node.WriteFile(PolicyFile, "{}")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.Tool("flows", "--since", "1h").Err()).To(MatchError(ContainSubstring("set flowLog")))
		db := Must(node.RunContainer("db", OtherPods(lab.Nftables, fmt.Sprintf(`{"configPaths": [], "flowLog": "%s/other"}`, flowLogDir))))
		keepFlowLog(node)
		Expect(flowsSince(node).Warnings).To(ConsistOf("network pods has no flowLog", flowLogDir+"/other has no lines yet"))

		Expect(node.WriteFile(PolicyFile, "flowLog: "+flowLog)).To(Succeed())
		Eventually(node.Glob).WithArguments(flowLog).Should(HaveLen(1))
		for path, c := range map[string]*lab.Container{flowLog: web, flowLogDir + "/other": db} {
			source := OpenFlow(c, lab.Flow{To: ElsewhereV4})
			Eventually(node.ReadFile).WithArguments(path).Should(And(ContainSubstring(source), WithTransform(accountedFor, Equal(1))))
		}
	})
})

var _ = It("The flow log is kept by the agent, from a node's first container on", Label(lab.Nftables.Name), func() {
	site := NewInstallSite(lab.Nftables, "10-pods.conflist", NetworkBeforeInstall(`{}`).JSON())
	Expect(site.WriteFile(site.Dir+"/configmap/config", "flowLog: "+flowLog)).To(Succeed())
	agent := Must(site.Start(lab.Command{Args: []string{
		site.Binary, "agent", "--policy-from", site.Dir + "/configmap", "--conflist", site.Conflist, "--bin-dir", site.BinDir,
	}}))
	Eventually(agent.Output).Should(ContainSubstring("keeping the flow log"))
	source := OpenFlow(Must(site.RunContainer("web", site.FirstNetwork())), lab.Flow{To: ElsewhereV4})
	Eventually(site.ReadFile).WithArguments(flowLog).Should(ContainSubstring(source))
})
