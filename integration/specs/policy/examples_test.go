package policy_test

import (
	"os"
	"path/filepath"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("The example conflist", func() {
	// The first spec fails if these do.
	root, _ := lab.Checkout()
	paths, _ := filepath.Glob(filepath.Join(root, "conflist-examples/*.conflist"))

	It("folder has one for each runtime", func() { Expect(paths).To(HaveLen(5)) })

	for _, path := range paths {
		It(filepath.Base(path)+" is valid, and works", func() {
			node := NewNode(lab.Nftables)
			Expect(node.Tool("validate", path)).To(And(HaveField("Code", 0), HaveField("Stderr", "")))

			network := Must(lab.ParseNetwork(Must(os.ReadFile(path))))
			if delegate, ok := network.Plugins[0]["delegate"].(map[string]any); ok {
				// flannel is not among the reference plugins; this is what it passes on.
				network.Plugins[0] = lab.Bridge("cni0", SubnetV4).With(lab.Config(delegate).JSON())
				network.Plugins[0]["ipam"] = lab.HostLocal(SubnetV4).With(`{"routes": [{"dst": "10.244.0.0/16"}]}`)
			}
			web := Must(node.NewContainer("web")).Publish(lab.TCP, 8080)
			Expect(web.Add(network)).To(Succeed())
			Expect(web.Listen(lab.Port)).To(Succeed())
			ExpectExempting(web)
			Expect(node.Outside.SeenBy(lab.NodeV4 + ":8080")).To(Equal(lab.OutsideV4))
			Expect(web.Del(network)).To(Succeed())
			Expect(node.Leftovers()).To(BeEmpty())
		})
	}
})
