package integration_test

import (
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

	It("S2: sync --watch is idle although containers run under two versions of our entry", func() {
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

	It("S7: an ADD that a whole sync overtakes gets the new policy", func() {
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
})
