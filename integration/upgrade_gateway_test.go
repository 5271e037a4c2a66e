package integration_test

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

// releasedFleet is a fleet on the previous release, with a container on the
// sender and one on g3, which is a gateway and a sender.
type releasedFleet struct {
	*fleet
	upgrade    map[*lab.Node]func()
	jobs       map[*lab.Node]*lab.Container
	expectOpen []func()
}

func newReleasedFleet() *releasedFleet {
	GinkgoHelper()
	f := &releasedFleet{fleet: &fleet{Fleet: must(lab.NewFleet(22, 443, lab.Port))}, upgrade: map[*lab.Node]func(){}, jobs: map[*lab.Node]*lab.Container{}}
	DeferCleanup(func() { Expect(f.Close()).To(Succeed()) })
	f.w1 = f.node("10.1.1.2")
	for i, g := range []**lab.Node{&f.g1, &f.g2, &f.g3} {
		*g = f.node(fmt.Sprintf("10.2.%d.2", i+1), fmt.Sprint("203.0.113.", i+1), fmt.Sprint("2001:db8:e::", i+1))
	}
	for _, n := range f.all {
		f.upgrade[n] = useReleased(n)
	}
	f.apply(fleetPolicy(fixedNodes) + "dropInvalid: true\n")
	for _, n := range []*lab.Node{f.w1, f.g3} {
		f.jobs[n] = must(n.RunContainer("job", jobs()))
		f.expectOpen = append(f.expectOpen, holdOpen(f.jobs[n], sshV4, sshV6, tlsV4, tlsV6, serverV4))
	}
	return f
}

func (f *releasedFleet) expectAllWell() {
	GinkgoHelper()
	for _, expectOpen := range f.expectOpen {
		expectOpen()
	}
	for n, job := range f.jobs {
		expectFleetPolicy(job, n)
		Expect(job.Check(jobs())).To(Succeed(), n.Name)
	}
}

var _ = Describe("An upgrade of a fleet with gateways", onGateways, slow, func() {
	DescribeTable("keeps connections and fixed addresses, one node after another", func(order func(*fleet) []*lab.Node) {
		f := newReleasedFleet()
		leaks := f.countLeaks()
		for _, n := range order(f.fleet) {
			By("upgrading " + n.Name)
			f.upgrade[n]()
			f.expectAllWell()
			Expect(n.Tool("sync").Err()).To(Succeed())
			f.expectAllWell()
			Expect(n.Rules()).NotTo(ContainSubstring("netdev"))
		}
		Expect(leaks()).To(BeZero())
	},
		Entry("the gateways first", func(f *fleet) []*lab.Node { return []*lab.Node{f.g1, f.g2, f.g3, f.w1} }),
		Entry("the sender first", func(f *fleet) []*lab.Node { return []*lab.Node{f.w1, f.g3, f.g2, f.g1} }),
	)

	It("keeps them when an ADD on a gateway is the first to run", func() {
		f := newReleasedFleet()
		f.upgrade[f.g3]()
		expectFleetPolicy(must(f.g3.RunContainer("new", jobs())), f.g3)
		f.expectAllWell()
	})
})
