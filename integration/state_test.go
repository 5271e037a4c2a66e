package integration_test

import (
	"fmt"
	"regexp"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = Describe("A node's state:", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	backend := lab.Nftables
	BeforeEach(func() { node = newNode(backend) })

	It("sync --watch is idle although containers run under two versions of our entry", func() {
		web := must(node.RunContainer("web", pods(backend, exempting)))
		db := must(node.RunContainer("db", pods(backend, `{}`)))
		must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))

		// Each sync leaves its time in the state.
		lastSync := regexp.MustCompile(`"lastGoodSync":"[^"]+"`)
		syncs := map[string]bool{}
		look := func() int {
			if at := lastSync.FindString(must(node.ReadFile(lab.DataDir + "/state.json"))); at != "" {
				syncs[at] = true
			}
			return len(syncs)
		}
		Eventually(look).ShouldNot(BeZero())
		// The first sync finds out which files to watch, so one more may follow it.
		Consistently(look, 2*time.Second, 10*time.Millisecond).Should(BeNumerically("<=", 2))
		expectExempting(web)
		Expect(db.SeenBy(exemptV4)).To(Equal(lab.NodeV4))
	})

	It("an ADD that a whole sync overtakes gets the new policy", func() {
		network := pods(backend, `{}`)
		Expect(node.WriteFile(policyFile, swappedFile)).To(Succeed())
		must(node.RunContainer("first", network))
		late := startWithout(node, "late", network)

		// A pipe in place of the parsed policy holds the ADD once it has read the files.
		cache := must(node.Glob(lab.DataDir + "/policies/*.cache"))[0]
		Expect(node.Sh("mv " + cache + " /run/cache; mkfifo " + cache)).To(Succeed())
		add := must(node.Start(node.Command(late.Call("ADD", network))))
		Expect(node.Sh("exec 9>" + cache + "; rm " + cache + "; cp /run/cache " + cache +
			"; printf '" + exemptingFile + "' >" + policyFile + "; " + node.Binary + " sync 9>&-; cat /run/cache >&9")).To(Succeed())
		Expect(add.Wait().Err()).To(Succeed())
		expectExempting(late)

		Expect(node.WriteFile(policyFile, "nonMasqueradeCIDRs: [")).To(Succeed())
		expectExempting(must(node.RunContainer("next", network)))
	})

	DescribeTable("the log follows its settings alike from", func(inFile bool) {
		configure := func(settings string) lab.Network {
			if !inFile {
				return pods(backend, settings)
			}
			Expect(node.WriteFile(policyFile, settings)).To(Succeed())
			return pods(backend, `{}`)
		}
		call := func(verb string, c *lab.Container, network lab.Network) string {
			result := node.Plugin(c.Call(verb, network))
			Expect(result.Err()).To(Succeed())
			return result.Stderr
		}
		network := configure(`{"logLevel": "debug"}`)
		web := startWithout(node, "web", network)
		Expect(call("ADD", web, network)).To(ContainSubstring(`"added"`))
		Expect(call("DEL", web, network)).To(ContainSubstring(`"deleted"`))

		network = configure(`{"logLevel": "error"}`)
		call("ADD", web, network)
		Expect(node.Flush(backend)).To(Succeed())
		Expect(call("ADD", web, network)).To(BeEmpty())

		const log = "/run/ip-masq.log"
		network = configure(`{"logFile": "` + log + `"}`)
		call("ADD", web, network)
		for _, repair := range []func() string{
			func() string { return call("ADD", startWithout(node, "db", network), network) },
			func() string { return node.Tool("sync").Stderr },
		} {
			Expect(node.WriteFile(log, "")).To(Succeed())
			Expect(node.Flush(backend)).To(Succeed())
			Expect(repair()).To(BeEmpty())
			Expect(node.ReadFile(log)).To(ContainSubstring("were put back"))
		}
	}, Entry("the conflist", false), Entry("a policy file", true))

	It("a network with neither conflist nor container, or that is uninstalled, is forgotten", func() {
		expectKnown := func(count string, names ...string) {
			GinkgoHelper()
			var known []string
			for _, match := range regexp.MustCompile(`ip_masq_policy_fault\{network="(.*)"`).FindAllStringSubmatch(node.Tool("metrics").Stdout, -1) {
				known = append(known, match[1])
			}
			Expect(known).To(ConsistOf(names))
			Expect(node.Tool("doctor").Stdout).To(ContainSubstring("the files of " + count + " are"))
		}
		Expect(node.WriteFile(policyFile, exemptingFile)).To(Succeed())
		network := pods(backend, `{}`)
		for i := range 30 {
			network.Name = fmt.Sprint("job", i)
			Expect(must(node.RunContainer("once", network)).Del(network)).To(Succeed())
		}
		const conflist = "/etc/cni/net.d/10-job.conflist"
		Expect(node.WriteFile(conflist, network.JSON())).To(Succeed())
		must(node.RunContainer("web", otherPods(backend, `{}`)))
		expectKnown("2 networks", "job29", "other")

		Expect(node.Sh("mkdir /run/bin")).To(Succeed())
		Expect(node.Tool("uninstall", "--conflist", conflist, "--bin-dir", "/run/bin").Err()).To(Succeed())
		expectKnown("1 network", "other")

		By("keeping the last good policy for a month, as the conflist may be one that we cannot see")
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.WriteFile(policyFile, "nonMasqueradeCIDRs: [")).To(Succeed())
		network.Name = "job0"
		expectExempting(must(node.RunContainer("again", network)))
		Expect(node.Sh("touch -d '31 days ago' " + lab.DataDir + "/policies/*.network")).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Glob(lab.DataDir + "/policies/*.network")).To(HaveLen(2))
	})
})
