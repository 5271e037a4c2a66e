package install_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// The outside answers for this address too.
const linkLocalOutside = "169.254.7.7"

var _ = OnEachBackend("install beside another masquerader", func(backend lab.Backend) {
	const spared = "10.50.0.9"

	It("says so beforehand, changes only what the policy names, and uninstalls without --force", func() {
		stock := NetworkBeforeInstall(`{}`)
		site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
		web := Must(site.RunContainer("web", stock))
		Expect(site.MustInvoke("install", "--dry-run")).To(ContainSubstring("pods is not served (no other program masqueraded a test packet)"))

		Expect(site.Sh("iptables -t nat -A POSTROUTING -s " + SubnetV4 + " ! -d 10.50.0.0/16 -j MASQUERADE")).To(Succeed())
		for _, to := range []string{spared, ExemptV4} {
			open := Must(web.Dial(lab.Flow{To: to}))
			DeferCleanup(open.Close)
		}
		saysServed := And(ContainSubstring("pods is served (another program"), ContainSubstring("to "+ExemptV4), Not(ContainSubstring(spared)))
		state := site.State()
		Expect(site.MustInvoke("install", "--dry-run")).To(saysServed)
		Expect(site.State()).To(Equal(state))
		Expect(site.MustInvoke("install")).To(saysServed)
		for _, c := range []*lab.Container{web, Must(site.RunContainer("later", site.Network()))} {
			ExpectSources(c, map[string]string{spared: c.V4(), ExemptV4: c.V4(), ElsewhereV4: lab.NodeV4, linkLocalOutside: lab.NodeV4})
		}

		site.MustInvoke("uninstall")
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		Expect(web.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("goes on masquerading link-local where ipMasq did", func() {
		stock := NetworkBeforeInstall(`{"ipMasq": true}`)
		site := NewInstallSite(backend, "10-pods.conflist", stock.JSON())
		web := Must(site.RunContainer("web", stock))
		Expect(web.SeenBy(linkLocalOutside)).To(Equal(lab.NodeV4))
		Expect(site.MustInvoke("install")).To(ContainSubstring("pods is not served"))
		Expect(web.SeenBy(linkLocalOutside)).To(Equal(lab.NodeV4))
		ExpectExempting(web)
	})
})
