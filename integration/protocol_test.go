package integration_test

import (
	"encoding/json"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = onEachBackend("CNI version", func(backend lab.Backend) {
	DescribeTable("works", func(version string, hasCheck bool) {
		node, network := newNode(backend), pods(backend, exempting)
		network.Version = version
		web := must(node.RunContainer("web", network))
		expectExempting(web)

		again := web.Call("ADD", network)
		Expect(node.Plugin(again).Stdout).To(MatchJSON(must(json.Marshal(again.Input["prevResult"]))))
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

var _ = onEachBackend("STATUS and logging", func(backend lab.Backend) {
	It("STATUS succeeds in silence before the first ADD, after a flush and while the lock is held", func() {
		node, network := newNode(backend), pods(backend, exempting)
		status := lab.Call{Verb: "STATUS", Input: network.Input("ip-masq")}
		succeedInSilence := And(HaveField("Code", 0), HaveField("Stdout", ""))
		Expect(node.Plugin(status)).To(succeedInSilence)
		Expect(node.Leftovers()).To(BeEmpty())

		must(node.RunContainer("web", network))
		Expect(node.Flush(backend)).To(Succeed())
		holdLock(node, nodeLock)
		Expect(node.Plugin(status)).To(succeedInSilence)
	})

	It("logFile gets one line for each change, and none when nothing changed", func() {
		node, network := newNode(backend), pods(backend, `{"logFile": "/run/ip-masq.log"}`)
		lines := func() []string {
			return strings.Split(strings.TrimSpace(must(node.ReadFile("/run/ip-masq.log"))), "\n")
		}
		first := must(node.RunContainer("first", network))
		start := len(lines())

		web := must(node.NewContainer("web")).Arg("K8S_POD_NAME", "two\nlines \x1b[2J")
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
		node := newNode(backend)
		must(node.RunContainer("web", pods(backend, `{"logFile": "/run/ip-masq.log", "logLevel": "error"}`)))
		Expect(node.Sh("test ! -s /run/ip-masq.log")).To(Succeed())
		expectExempting(must(node.RunContainer("db", pods(backend, lab.Config{"logFile": "/proc/none/log"}.With(exempting).JSON()))))
	})
})

var _ = Describe("VERSION", func() {
	It("lists the versions and has no side effects", func() {
		node := newNode(lab.Nftables)
		result := node.Plugin(lab.Call{Verb: "VERSION", Input: lab.Config{"cniVersion": "1.1.0"}})
		Expect(result.Stdout).To(MatchJSON(`{"cniVersion": "1.1.0", "supportedVersions": ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]}`))
		Expect(node.Rules()).To(BeEmpty())
		Expect(node.Glob("/var/lib/cni/*")).To(BeEmpty())
	})
})
