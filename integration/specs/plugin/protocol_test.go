package plugin_test

import (
	"encoding/json"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("CNI version", func(backend lab.Backend) {
	DescribeTable("works", func(version string, hasCheck bool) {
		node, network := NewNode(backend), Pods(backend, Exempting)
		network.Version = version
		web := Must(node.RunContainer("web", network))
		ExpectExempting(web)

		again := web.Call("ADD", network)
		Expect(node.Plugin(again).Stdout).To(MatchJSON(Must(json.Marshal(again.Input["prevResult"]))))
		if hasCheck {
			Expect(web.Check(network)).To(Succeed())
		}
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("at 0.3.0", "0.3.0", false),
		Entry("at 0.3.1", "0.3.1", false),
		Entry("at 0.4.0", "0.4.0", true),
		Entry("at 1.0.0", "1.0.0", true),
		Entry("at 1.1.0", "1.1.0", true),
	)
})

var _ = OnEachBackend("STATUS and logging", func(backend lab.Backend) {
	It("STATUS succeeds in silence before the first ADD, after a flush and while the lock is held", func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		status := lab.Call{Verb: "STATUS", Input: network.Input("ip-masq")}
		succeedInSilence := And(HaveField("Code", 0), HaveField("Stdout", ""))
		Expect(node.Plugin(status)).To(succeedInSilence)
		Expect(node.Leftovers()).To(BeEmpty())

		Must(node.RunContainer("web", network))
		Expect(node.Flush(backend)).To(Succeed())
		HoldLock(node, NodeLock)
		Expect(node.Plugin(status)).To(succeedInSilence)
	})

	It("logFile gets one line for each change, and none when nothing changed", func() {
		node, network := NewNode(backend), Pods(backend, `{"logFile": "/run/ip-masq.log"}`)
		lines := func() []string {
			return strings.Split(strings.TrimSpace(Must(node.ReadFile("/run/ip-masq.log"))), "\n")
		}
		first := Must(node.RunContainer("first", network))
		start := len(lines())

		web := Must(node.NewContainer("web")).Arg("K8S_POD_NAME", "two\nlines \x1b[2J")
		Expect(web.Add(network)).To(Succeed())
		Expect(web.Check(network)).To(Succeed())
		Expect(node.Plugin(web.Call("STATUS", network)).Err()).To(Succeed())
		Expect(node.Plugin(lab.GC(network, first, web)).Err()).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		aboutWeb := And(ContainSubstring("web"), ContainSubstring("pods"), Not(ContainSubstring("\x1b")))
		Expect(lines()[start:]).To(HaveExactElements(And(aboutWeb, ContainSubstring("10.244.1.3")), aboutWeb))
	})

	It("logLevel quietens it, and a logFile that cannot be written stops nothing", func() {
		node := NewNode(backend)
		Must(node.RunContainer("web", Pods(backend, `{"logFile": "/run/ip-masq.log", "logLevel": "error"}`)))
		Expect(node.Sh("test ! -s /run/ip-masq.log")).To(Succeed())
		ExpectExempting(Must(node.RunContainer("db", Pods(backend, lab.Config{"logFile": "/proc/none/log"}.With(Exempting).JSON()))))
	})
})

var _ = Describe("VERSION", func() {
	It("lists the versions and has no side effects", func() {
		node := NewNode(lab.Nftables)
		result := node.Plugin(lab.Call{Verb: "VERSION", Input: lab.Config{"cniVersion": "1.1.0"}})
		Expect(result.Stdout).To(MatchJSON(`{"cniVersion": "1.1.0", "supportedVersions": ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]}`))
		Expect(node.Rules()).To(BeEmpty())
		Expect(node.Glob("/var/lib/cni/*")).To(BeEmpty())
	})
})
