package plugin_test

import (
	"fmt"
	"regexp"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("A node's state:", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	backend := lab.Nftables
	BeforeEach(func() { node = NewNode(backend) })

	It("sync --watch is idle although containers run under two versions of our entry", func() {
		web := Must(node.RunContainer("web", Pods(backend, Exempting)))
		db := Must(node.RunContainer("db", Pods(backend, `{}`)))
		Must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))

		// Each sync leaves its time in the state.
		lastSync := regexp.MustCompile(`"lastGoodSync":"[^"]+"`)
		syncs := map[string]bool{}
		look := func() int {
			if at := lastSync.FindString(Must(node.ReadFile(lab.DataDir + "/state.json"))); at != "" {
				syncs[at] = true
			}
			return len(syncs)
		}
		Eventually(look).ShouldNot(BeZero())
		// The first sync finds out which files to watch, so one more may follow it.
		Consistently(look, 2*time.Second, 10*time.Millisecond).Should(BeNumerically("<=", 2))
		ExpectExempting(web)
		Expect(db.SeenBy(ExemptV4)).To(Equal(lab.NodeV4))
	})

	It("an ADD that a whole sync overtakes gets the new policy", func() {
		network := Pods(backend, `{}`)
		Expect(node.WriteFile(PolicyFile, SwappedFile)).To(Succeed())
		Must(node.RunContainer("first", network))
		late := StartWithout(node, "late", network)

		// A pipe in place of the parsed policy holds the ADD once it has read the files.
		cache := Must(node.Glob(lab.DataDir + "/policies/*.cache"))[0]
		Expect(node.Sh("mv " + cache + " /run/cache; mkfifo " + cache)).To(Succeed())
		add := Must(node.Start(node.Command(late.Call("ADD", network))))
		Expect(node.Sh("exec 9>" + cache + "; rm " + cache + "; cp /run/cache " + cache +
			"; printf '" + ExemptingFile + "' >" + PolicyFile + "; " + node.Binary + " sync 9>&-; cat /run/cache >&9")).To(Succeed())
		Expect(add.Wait().Err()).To(Succeed())
		ExpectExempting(late)

		Expect(node.WriteFile(PolicyFile, "nonMasqueradeCIDRs: [")).To(Succeed())
		ExpectExempting(Must(node.RunContainer("next", network)))
	})

	DescribeTable("the log follows its settings alike from", func(inFile bool) {
		configure := func(settings string) lab.Network {
			if !inFile {
				return Pods(backend, settings)
			}
			Expect(node.WriteFile(PolicyFile, settings)).To(Succeed())
			return Pods(backend, `{}`)
		}
		call := func(verb string, c *lab.Container, network lab.Network) string {
			result := node.Plugin(c.Call(verb, network))
			Expect(result.Err()).To(Succeed())
			return result.Stderr
		}
		network := configure(`{"logLevel": "debug"}`)
		web := StartWithout(node, "web", network)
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
			func() string { return call("ADD", StartWithout(node, "db", network), network) },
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
		Expect(node.WriteFile(PolicyFile, ExemptingFile)).To(Succeed())
		network := Pods(backend, `{}`)
		for i := range 30 {
			network.Name = fmt.Sprint("job", i)
			Expect(Must(node.RunContainer("once", network)).Del(network)).To(Succeed())
		}
		const conflist = "/etc/cni/net.d/10-job.conflist"
		Expect(node.WriteFile(conflist, network.JSON())).To(Succeed())
		Must(node.RunContainer("web", OtherPods(backend, `{}`)))
		expectKnown("2 networks", "job29", "other")

		Expect(node.Sh("mkdir /run/bin")).To(Succeed())
		Expect(node.Tool("uninstall", "--conflist", conflist, "--bin-dir", "/run/bin").Err()).To(Succeed())
		expectKnown("1 network", "other")

		By("keeping the last good policy for a month, as the conflist may be one that we cannot see")
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(node.WriteFile(PolicyFile, "nonMasqueradeCIDRs: [")).To(Succeed())
		network.Name = "job0"
		ExpectExempting(Must(node.RunContainer("again", network)))
		Expect(node.Sh("touch -d '31 days ago' " + lab.DataDir + "/policies/*.network")).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Glob(lab.DataDir + "/policies/*.network")).To(HaveLen(2))
	})
})
