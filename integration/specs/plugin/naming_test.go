package plugin_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("Naming a container:", Label(lab.Nftables.Name), func() {
	var node *lab.Node
	network := Pods(lab.Nftables, Exempting)
	BeforeEach(func() { node = NewNode(lab.Nftables) })
	listed := func(args ...string) (ids []string) {
		GinkgoHelper()
		for _, a := range ToolJSON[struct{ Attachments []ReportedFlow }](node, append([]string{"list"}, args...)...).Attachments {
			ids = append(ids, a.ContainerID)
		}
		return ids
	}

	It("nerdctl's names and short IDs serve every command", func() {
		digits := strings.Repeat("0a1b", 16)
		Expect(node.Sh(`mkdir /run/kept; mount --bind /var/lib/cni /run/kept
			mount -t tmpfs own /var/lib; mkdir /var/lib/cni; mount --bind /run/kept /var/lib/cni`)).To(Succeed())
		Expect(node.WriteFile("/var/lib/nerdctl/1935db59/etchosts/default/"+digits+"/meta.json", `{"ID": "`+digits+`", "Name": "web"}`)).To(Succeed())
		web := Must(node.NewContainer("default-"+digits)).Arg("NERDCTL_CNI_DHCP_HOSTNAME", digits[:12])
		Expect(web.Add(network)).To(Succeed())
		bystander := Must(node.RunContainer("web2", network))
		source := OpenFlow(web, lab.Flow{To: ElsewhereV4})
		OpenFlow(bystander, lab.Flow{To: ElsewhereV4})

		Expect(node.Tool("list").Stdout).To(MatchRegexp(`\n%s +default/web +pods `, digits[:12]))
		for _, name := range []string{"web", "default/web", digits[:12], digits, web.ID} {
			Expect(listed(name)).To(Equal([]string{web.ID}))
			Expect(FlowsOn(node, name)).To(ConsistOf(HaveField("TranslatedSource", source)))
			Expect(node.Tool("explain", name, ExemptV4).Stdout).To(ContainSubstring("from " + web.V4() + " "))
			Expect(node.Tool("gc", "--dry-run", "--container", name).Stdout).To(ContainSubstring(web.ID))
		}
		for _, loose := range []string{digits[:11], "default", "we", web.V4()} {
			Expect(node.Tool("gc", "--container", loose).Code).To(Equal(1), loose)
		}
		ExpectExempting(web)
		Expect(node.Tool("gc", "--container", "web").Err()).To(Succeed())
		ExpectUntranslated(web)
		ExpectExempting(bystander)
	})

	It("gc takes a whole ID before a name, and refuses a name that two have", func() {
		Must(node.RunContainer("web", lab.NewNetwork("other", lab.Bridge("cni1", "10.245.1.0/24").With(`{"ipMasq": true}`))))
		first := RunNamedPod(node, network, "c1", "shop", "web")
		Expect(node.Tool("gc", "--container", "web").Stdout).To(MatchRegexp(`removed +other +web `))
		second := RunNamedPod(node, network, "c2", "billing", "web")
		Expect(node.Tool("gc", "--container", "web").Err()).To(MatchError(ContainSubstring("fits 2 containers")))
		ExpectExempting(first)
		ExpectExempting(second)
	})

	It("list narrows by network and by name", func() {
		RunNamedPod(node, network, "c1", "shop", "web")
		RunNamedPod(node, OtherPods(lab.Nftables, "{}"), "c2", "billing", "web")
		RunNamedPod(node, network, "c3", "shop", "db")
		Expect(listed("web")).To(Equal([]string{"c1", "c2"}))
		Expect(listed("--network", "pods")).To(Equal([]string{"c1", "c3"}))
		Expect(listed("--network", "other", "web")).To(Equal([]string{"c2"}))
		Expect(listed("--network", "other", "db")).To(BeEmpty())
		for _, mistyped := range []string{"10.244.1", "192.0.2.1:99999", ""} {
			Expect(node.Tool("flows", "--since", "1h", mistyped).Code).To(Equal(2), mistyped)
		}
	})
})
