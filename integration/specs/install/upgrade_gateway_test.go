package install_test

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// releasedFleet is a fleet on the previous release, with a container on the
// sender and one on g3, which is a gateway and a sender.
type releasedFleet struct {
	*Fleet
	upgrade    map[*lab.Node]func()
	jobs       map[*lab.Node]*lab.Container
	expectOpen []func()
}

func newReleasedFleet() *releasedFleet {
	GinkgoHelper()
	f := &releasedFleet{Fleet: &Fleet{Fleet: Must(lab.NewFleet(22, 443, lab.Port))}, upgrade: map[*lab.Node]func(){}, jobs: map[*lab.Node]*lab.Container{}}
	DeferCleanup(func() { Expect(f.Close()).To(Succeed()) })
	f.W1 = f.Node("10.1.1.2")
	for i, g := range []**lab.Node{&f.G1, &f.G2, &f.G3} {
		*g = f.Node(fmt.Sprintf("10.2.%d.2", i+1), fmt.Sprint("203.0.113.", i+1), fmt.Sprint("2001:db8:e::", i+1))
	}
	for _, n := range f.All {
		f.upgrade[n] = UseReleased(n)
	}
	f.Apply(FleetPolicy(FixedNodes) + "dropInvalid: true\n")
	for _, n := range []*lab.Node{f.W1, f.G3} {
		f.jobs[n] = Must(n.RunContainer("job", Jobs()))
		f.expectOpen = append(f.expectOpen, holdOpen(f.jobs[n], SSHV4, SSHV6, TLSV4, TLSV6, ServerV4))
	}
	return f
}

func (f *releasedFleet) expectAllWell() {
	GinkgoHelper()
	for _, expectOpen := range f.expectOpen {
		expectOpen()
	}
	for n, job := range f.jobs {
		ExpectFleetPolicy(job, n)
		Expect(job.Check(Jobs())).To(Succeed(), n.Name)
	}
}

var _ = Describe("An upgrade of a fleet with gateways", OnGateways, Slow, func() {
	DescribeTable("keeps connections and fixed addresses, one node after another", func(order func(*Fleet) []*lab.Node) {
		f := newReleasedFleet()
		leaks := f.CountLeaks()
		for _, n := range order(f.Fleet) {
			By("upgrading " + n.Name)
			f.upgrade[n]()
			f.expectAllWell()
			Expect(n.Tool("sync").Err()).To(Succeed())
			f.expectAllWell()
			Expect(n.Rules()).NotTo(ContainSubstring("netdev"))
			Expect(n.Run("sh", "-c", "ip link; ip -4 rule; ip -6 rule; ip nexthop")).NotTo(MatchRegexp(`(?m)ipmasq|^10[234]:|^id `))
		}
		Expect(leaks()).To(BeZero())
	},
		Entry("the gateways first", func(f *Fleet) []*lab.Node { return []*lab.Node{f.G1, f.G2, f.G3, f.W1} }),
		Entry("the sender first", func(f *Fleet) []*lab.Node { return []*lab.Node{f.W1, f.G3, f.G2, f.G1} }),
	)

	It("goes by the earlier release's marks only while its connections last", func() {
		f := newReleasedFleet()
		f.upgrade[f.W1]()
		state := func() string {
			Expect(f.W1.Tool("sync").Err()).To(Succeed())
			return Must(f.W1.ReadFile(lab.DataDir + "/state.json"))
		}
		Expect([]string{state(), state()}).To(HaveEach(ContainSubstring(`"inherits"`)))
		f.expectAllWell()
		Expect(f.FlushConntrack()).To(Succeed())
		Expect(state()).NotTo(ContainSubstring(`"inherits"`))
		ExpectFleetPolicy(f.jobs[f.W1], f.W1)
	})

	It("keeps them when an ADD on a gateway is the first to run", func() {
		f := newReleasedFleet()
		f.upgrade[f.G3]()
		ExpectFleetPolicy(Must(f.G3.RunContainer("new", Jobs())), f.G3)
		f.expectAllWell()
	})
})
