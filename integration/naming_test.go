package integration_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

var _ = Describe("Naming a container:", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	network := pods(lab.Nftables, exempting)
	BeforeEach(func() { node = newNode(lab.Nftables) })
	listed := func(args ...string) (ids []string) {
		GinkgoHelper()
		for _, a := range toolJSON[struct{ Attachments []reportedFlow }](node, append([]string{"list"}, args...)...).Attachments {
			ids = append(ids, a.ContainerID)
		}
		return ids
	}

	It("nerdctl's names and short IDs serve every command", func() {
		digits := strings.Repeat("0a1b", 16)
		Expect(node.Sh(`mkdir /run/kept; mount --bind /var/lib/cni /run/kept
			mount -t tmpfs own /var/lib; mkdir /var/lib/cni; mount --bind /run/kept /var/lib/cni`)).To(Succeed())
		Expect(node.WriteFile("/var/lib/nerdctl/1935db59/etchosts/default/"+digits+"/meta.json", `{"ID": "`+digits+`", "Name": "web"}`)).To(Succeed())
		web := must(node.NewContainer("default-"+digits)).Arg("NERDCTL_CNI_DHCP_HOSTNAME", digits[:12])
		Expect(web.Add(network)).To(Succeed())
		bystander := must(node.RunContainer("web2", network))
		source := openFlow(web, lab.Flow{To: elsewhereV4})
		openFlow(bystander, lab.Flow{To: elsewhereV4})

		Expect(node.Tool("list").Stdout).To(MatchRegexp(`\n%s +default/web +pods `, digits[:12]))
		for _, name := range []string{"web", "default/web", digits[:12], digits, web.ID} {
			Expect(listed(name)).To(Equal([]string{web.ID}))
			Expect(flowsOn(node, name)).To(ConsistOf(HaveField("TranslatedSource", source)))
			Expect(node.Tool("explain", name, exemptV4).Stdout).To(ContainSubstring("from " + web.V4() + " "))
			Expect(node.Tool("gc", "--dry-run", "--container", name).Stdout).To(ContainSubstring(web.ID))
		}
		for _, loose := range []string{digits[:11], "default", "we", web.V4()} {
			Expect(node.Tool("gc", "--container", loose).Code).To(Equal(1), loose)
		}
		expectExempting(web)
		Expect(node.Tool("gc", "--container", "web").Err()).To(Succeed())
		expectUntranslated(web)
		expectExempting(bystander)
	})

	It("gc takes a whole ID before a name, and refuses a name that two have", func() {
		must(node.RunContainer("web", lab.NewNetwork("other", lab.Bridge("cni1", "10.245.1.0/24").With(`{"ipMasq": true}`))))
		first := runNamedPod(node, network, "c1", "shop", "web")
		Expect(node.Tool("gc", "--container", "web").Stdout).To(MatchRegexp(`removed +other +web `))
		second := runNamedPod(node, network, "c2", "billing", "web")
		Expect(node.Tool("gc", "--container", "web").Err()).To(MatchError(ContainSubstring("fits 2 containers")))
		expectExempting(first)
		expectExempting(second)
	})

	It("list narrows by network and by name", func() {
		runNamedPod(node, network, "c1", "shop", "web")
		runNamedPod(node, otherPods(lab.Nftables, "{}"), "c2", "billing", "web")
		runNamedPod(node, network, "c3", "shop", "db")
		Expect(listed("web")).To(Equal([]string{"c1", "c2"}))
		Expect(listed("--network", "pods")).To(Equal([]string{"c1", "c3"}))
		Expect(listed("--network", "other", "web")).To(Equal([]string{"c2"}))
		Expect(listed("--network", "other", "db")).To(BeEmpty())
		for _, mistyped := range []string{"10.244.1", "192.0.2.1:99999", ""} {
			Expect(node.Tool("flows", "--since", "1h", mistyped).Code).To(Equal(2), mistyped)
		}
	})
})
