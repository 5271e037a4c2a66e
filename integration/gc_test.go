package integration_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = inEachMode("GC", func(backend lab.Backend) {
	var node *lab.Node
	var live, gone, foreign *lab.Container
	network, other := pods(backend, exempting), otherPods(backend, exempting)
	BeforeEach(func() {
		node = newNode(backend)
		live, gone = must(node.RunContainer("live", network)), must(node.RunContainer("gone", network))
		// The same ID, so only the network tells the two apart.
		foreign = must(node.RunContainer("gone", other))
	})
	expectNothingElse := func(kept ...*lab.Container) {
		GinkgoHelper()
		for _, c := range kept {
			expectExempting(c)
			Expect(c.Del(network)).To(Succeed())
		}
		expectExempting(foreign)
		Expect(foreign.Check(other)).To(Succeed())
		Expect(foreign.Del(other)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	}

	It("removes what is not in the list, and spares the rest and other networks", func() {
		Expect(node.Plugin(lab.GC(network, live))).To(And(HaveField("Code", 0), HaveField("Stdout", "")))
		expectUntranslated(gone)
		Expect(live.Check(network)).To(Succeed())
		expectNothingElse(live)
	})

	It("removes a vanished container's rules without its record", func() {
		Expect(gone.Kill()).To(Succeed())
		Expect(node.Sh("rm " + recordOf(node, gone))).To(Succeed())
		Expect(node.Plugin(lab.GC(network, live)).Err()).To(Succeed())
		expectNothingElse(live)
	})

	It("spares a valid container that has lost its record", func() {
		Expect(node.Sh("rm " + recordOf(node, live))).To(Succeed())
		Expect(node.Plugin(lab.GC(network, live)).Err()).To(Succeed())
		expectNothingElse(live)
	})

	It("tells the interfaces of one container apart", func() {
		Expect(node.Plugin(lab.GC(network, live, gone.Interface("eth1"))).Err()).To(Succeed())
		expectUntranslated(gone)
		expectNothingElse(live)
	})

	DescribeTable("finds none valid in", func(list string) {
		call := lab.GC(network)
		call.Input = call.Input.With(`{"cni.dev/valid-attachments": ` + list + `}`)
		Expect(node.Plugin(call).Err()).To(Succeed())
		expectUntranslated(live)
		expectNothingElse()
	},
		Entry("null", "null"),
		Entry("an empty list", "[]"),
	)

	It("with no list removes only what is proven dead", func() {
		Expect(gone.Kill()).To(Succeed())
		Expect(node.Plugin(lab.Call{Verb: "GC", Input: network.Input("ip-masq")}).Err()).To(Succeed())
		expectNothingElse(live)
	})
})

// recordOf returns the path of the one record that holds c's address.
func recordOf(node *lab.Node, c *lab.Container) string {
	GinkgoHelper()
	paths := strings.Fields(must(node.Run("grep", "-rlF", `"`+c.V4()+"/", lab.DataDir+"/attachments")))
	Expect(paths).To(HaveLen(1))
	return paths[0]
}
