package repair_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("GC", func(backend lab.Backend) {
	var node *lab.Node
	var live, gone, foreign *lab.Container
	network, other := Pods(backend, Exempting), OtherPods(backend, Exempting)
	BeforeEach(func() {
		node = NewNode(backend)
		live, gone = Must(node.RunContainer("live", network)), Must(node.RunContainer("gone", network))
		// The same ID, so only the network tells the two apart.
		foreign = Must(node.RunContainer("gone", other))
	})
	expectNothingElse := func(kept ...*lab.Container) {
		GinkgoHelper()
		for _, c := range kept {
			ExpectExempting(c)
			Expect(c.Del(network)).To(Succeed())
		}
		ExpectExempting(foreign)
		Expect(foreign.Check(other)).To(Succeed())
		Expect(foreign.Del(other)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	}

	It("removes what is not in the list, and spares the rest and other networks", func() {
		Expect(node.Plugin(lab.GC(network, live))).To(And(HaveField("Code", 0), HaveField("Stdout", "")))
		ExpectUntranslated(gone)
		Expect(live.Check(network)).To(Succeed())
		expectNothingElse(live)
	})

	It("removes a vanished container's rules without its record", func() {
		Expect(gone.Kill()).To(Succeed())
		Expect(node.Sh("rm " + RecordOf(node, gone))).To(Succeed())
		Expect(node.Plugin(lab.GC(network, live)).Err()).To(Succeed())
		expectNothingElse(live)
	})

	It("spares a valid container that has lost its record", func() {
		Expect(node.Sh("rm " + RecordOf(node, live))).To(Succeed())
		Expect(node.Plugin(lab.GC(network, live)).Err()).To(Succeed())
		expectNothingElse(live)
	})

	It("tells the interfaces of one container apart", func() {
		Expect(node.Plugin(lab.GC(network, live, gone.Interface("eth1"))).Err()).To(Succeed())
		ExpectUntranslated(gone)
		expectNothingElse(live)
	})

	DescribeTable("finds none valid in", func(list string) {
		call := lab.GC(network)
		call.Input = call.Input.With(`{"cni.dev/valid-attachments": ` + list + `}`)
		Expect(node.Plugin(call).Err()).To(Succeed())
		ExpectUntranslated(live)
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
