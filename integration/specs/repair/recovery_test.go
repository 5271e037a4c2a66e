package repair_test

import (
	"regexp"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("Recovery", func(backend lab.Backend) {
	var node *lab.Node
	var web, foreign *lab.Container
	network, other := Pods(backend, Exempting), OtherPods(backend, Exempting)
	BeforeEach(func() {
		node = NewNode(backend)
		web, foreign = Must(node.RunContainer("web", network)), Must(node.RunContainer("foreign", other))
	})
	expectNextADDRestores := func(live ...*lab.Container) {
		GinkgoHelper()
		live = append(live, Must(node.RunContainer("next", network)))
		for _, c := range live {
			ExpectExempting(c)
			Expect(c.Check(network)).To(Succeed())
		}
	}
	mention := func(c *lab.Container) OmegaMatcher {
		return MatchRegexp(`(%s|%s)\b`, regexp.QuoteMeta(c.V4()), c.V6())
	}

	It("after a flush the next ADD brings back every network's live containers, and nothing dead", func() {
		dead := Must(node.RunContainer("dead", network))
		Expect(dead.Kill()).To(Succeed())
		Expect(node.Rules()).To(mention(dead))
		Expect(node.Flush(backend)).To(Succeed())
		ExpectUntranslated(web)

		expectNextADDRestores(web)
		ExpectExempting(foreign)
		Expect(node.Rules()).NotTo(mention(dead))
	})

	It("after a flush that leaves the empty chains, likewise", func() {
		if backend == lab.Nftables {
			Expect(node.Sh("nft flush table inet cni_ip_masq")).To(Succeed())
		} else {
			InBothFamilies(node, "$iptables -t nat -F", nil)
		}
		ExpectUntranslated(web)
		expectNextADDRestores(web)
	})

	if backend != lab.Nftables {
		DescribeTable("after a partial flush, likewise", func(command string) {
			Expect(node.Sh(command)).To(Succeed())
			expectNextADDRestores(web)
		},
			Entry("of POSTROUTING", "iptables -t nat -F POSTROUTING"),
			Entry("of the node chain", "iptables -t nat -F CNI-IPMASQ"),
			Entry("of IPv6 alone", "ip6tables -t nat -F"),
		)
	}

	It("after old rules are restored, the next ADD brings back the new and removes the deleted", func() {
		deleted := Must(node.RunContainer("deleted", network))
		restore := Must(node.SaveRules(backend))
		Expect(deleted.Del(network)).To(Succeed())
		young := Must(node.RunContainer("young", network))
		Expect(restore()).To(Succeed())
		ExpectUntranslated(young)

		expectNextADDRestores(web, young)
		Expect(node.Rules()).NotTo(mention(deleted))
	})

	It("after old rules are restored, a DEL in between does not hide the loss", func() {
		restore := Must(node.SaveRules(backend))
		young := Must(node.RunContainer("young", network))
		Expect(restore()).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		expectNextADDRestores(young)
	})

	It("after rules from before a sync are restored, the next ADD brings back the new policy", func() {
		restore := Must(node.SaveRules(backend))
		Expect(node.WriteFile(PolicyFile, "nonMasqueradeCIDRs: [10.128.0.0/16]\n")).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		Expect(restore()).To(Succeed())
		Expect(web.SeenBy("10.128.0.9")).To(Equal(lab.NodeV4))
		expectNextADDRestores(web)
		Expect(web.SeenBy("10.128.0.9")).To(Equal(PodV4))
	})

	It("after a flush an ADD with IPv4 alone brings back IPv6 too", func() {
		Expect(node.Flush(backend)).To(Succeed())
		Must(node.RunContainer("next", lab.NewNetwork("third", lab.PTP("10.246.1.0/24"), backend.Plugin(`{}`))))
		ExpectExempting(web)
	})

	It("after a flush DEL succeeds and leaves nothing", func() {
		Expect(node.Flush(backend)).To(Succeed())
		Expect(web.Del(network)).To(Succeed())
		Expect(foreign.Del(other)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	DescribeTable("after a reboot the earlier boot's containers stay out", func(restoreRules bool) {
		restore := Must(node.SaveRules(backend))
		Expect(node.Reboot()).To(Succeed())
		if restoreRules {
			Expect(restore()).To(Succeed())
		}
		next := Must(node.RunContainer("next", network))
		ExpectExempting(next)
		Expect(node.Rules()).NotTo(mention(web))
		if !restoreRules {
			Expect(node.Tool("sync").Err()).To(Succeed())
			Expect(node.Rules()).NotTo(mention(foreign))
		}

		Expect(next.Del(network)).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("with no rules", false),
		Entry("with the old rules restored", true),
	)
})
