package integration_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// The outside answers for this address too.
const linkLocalOutside = "169.254.7.7"

var _ = onEachBackend("install beside another masquerader", func(backend lab.Backend) {
	const spared = "10.50.0.9"

	It("says so beforehand, changes only what the policy names, and uninstalls without --force", func() {
		stock := networkBeforeInstall(`{}`)
		site := newInstallSite(backend, "10-pods.conflist", stock.JSON())
		web := must(site.RunContainer("web", stock))
		Expect(site.mustRun("install", "--dry-run")).To(ContainSubstring("pods is not served (no other program masqueraded a test packet)"))

		Expect(site.Sh("iptables -t nat -A POSTROUTING -s " + subnetV4 + " ! -d 10.50.0.0/16 -j MASQUERADE")).To(Succeed())
		for _, to := range []string{spared, exemptV4} {
			open := must(web.Dial(lab.Flow{To: to}))
			DeferCleanup(open.Close)
		}
		saysServed := And(ContainSubstring("pods is served (another program"), ContainSubstring("to "+exemptV4), Not(ContainSubstring(spared)))
		state := site.state()
		Expect(site.mustRun("install", "--dry-run")).To(saysServed)
		Expect(site.state()).To(Equal(state))
		Expect(site.mustRun("install")).To(saysServed)
		for _, c := range []*lab.Container{web, must(site.RunContainer("later", site.network()))} {
			expectSources(c, map[string]string{spared: c.V4(), exemptV4: c.V4(), elsewhereV4: lab.NodeV4, linkLocalOutside: lab.NodeV4})
		}

		site.mustRun("uninstall")
		Expect(site.ReadFile(site.conflist)).To(Equal(stock.JSON()))
		Expect(web.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4))
	})

	It("goes on masquerading link-local where ipMasq did", func() {
		stock := networkBeforeInstall(`{"ipMasq": true}`)
		site := newInstallSite(backend, "10-pods.conflist", stock.JSON())
		web := must(site.RunContainer("web", stock))
		Expect(web.SeenBy(linkLocalOutside)).To(Equal(lab.NodeV4))
		Expect(site.mustRun("install")).To(ContainSubstring("pods is not served"))
		Expect(web.SeenBy(linkLocalOutside)).To(Equal(lab.NodeV4))
		expectExempting(web)
	})
})
