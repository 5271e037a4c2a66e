package repair_test

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("Cleanup of leases:", func() {
	// leak returns containers that died an hour ago, with no DEL and no rules.
	leak := func(s *site, count int) (leaked []*lab.Container) {
		GinkgoHelper()
		s.stock.Plugins[0]["ipMasq"] = false
		s.writeConflist(s.network)
		for i := range count {
			c := Must(s.RunContainer(fmt.Sprint("leak", i), s.stock))
			Expect(c.Kill()).To(Succeed())
			leaked = append(leaked, c)
		}
		Expect(s.Sh("touch -d '1 hour ago' " + leaseDir + "/*")).To(Succeed())
		return leaked
	}
	expectLeased := func(s *site, containers ...*lab.Container) {
		GinkgoHelper()
		var want []string
		for _, c := range containers {
			want = append(want, leaseDir+"/"+c.V4(), leaseDir+"/"+c.V6())
		}
		Expect(s.Glob(leaseDir + "/[1f]*")).To(ConsistOf(want))
	}
	mentionOfLeases := func(pattern string) OmegaMatcher {
		return ContainElement(HaveField("Message", And(ContainSubstring("lease"), MatchRegexp(pattern))))
	}

	on("doctor counts those of vacant addresses, and gc --leases alone releases the old ones", func(s *site) {
		live, stock, vm := s.start("live", 443), s.startStock("stock", 80), s.start("guest", 81)
		Must(vm.HideAddresses())
		leaked := leak(s, 3)
		Expect(Complaints(s.Node)).To(mentionOfLeases(`(^| )6 `))

		young := leaked[2]
		Expect(s.Sh(fmt.Sprintf("cd %s; touch -d '9 minutes ago' %s %s", leaseDir, young.V4(), young.V6()))).To(Succeed())
		s.run("gc")
		s.run("sync")
		Expect(s.Plugin(lab.GC(s.network, live.Container, stock.Container, vm.Container)).Err()).To(Succeed())
		Expect(s.run("gc", "--leases", "--dry-run")).To(ContainSubstring(leaked[0].V4()))
		expectLeased(s, append(leaked, live.Container, stock.Container, vm.Container)...)

		Expect(s.run("gc", "--leases")).To(And(ContainSubstring(leaked[0].V4()), ContainSubstring(leaked[1].V6())))
		expectLeased(s, young, live.Container, stock.Container, vm.Container)
		s.expectWorking(live, stock, s.start("heir", 82, leaked[0].V4(), leaked[0].V6()))
	}, allNftables, ptpOnNftables)

	on("gc --leases waits for host-local's lock", func(s *site) {
		leaked := leak(s, 1)
		holder := HoldLock(s.Node, leaseDir+"/lock")
		gc := Must(s.Start(lab.Command{Args: []string{s.Binary, "gc", "--leases"}}))
		Consistently(s.Glob, "500ms", "50ms").WithArguments(leaseDir + "/" + leaked[0].V4()).Should(HaveLen(1))
		holder.Kill()
		Expect(gc.Wait().Err()).To(Succeed())
		expectLeased(s)
	}, allNftables)

	on("gc --leases keeps one that a veth with no address could be using", func(s *site) {
		vm := s.startStock("guest", 443)
		Must(vm.HideAddresses())
		leak(s, 0)
		s.run("gc", "--leases")
		expectLeased(s, vm.Container)
	}, allNftables, ptpOnNftables)

	on("gc --leases keeps all where nothing can show an address to be vacant", func(s *site) {
		leaked := leak(s, 1)
		Expect(s.Tool("gc", "--leases").Code).To(BeElementOf(0, 1))
		expectLeased(s, leaked...)
	}, allNftables.withoutCensus())
})
