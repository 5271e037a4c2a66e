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
})
