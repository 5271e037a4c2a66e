package gateways_test

import (
	"fmt"
	"os"
	"regexp"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("On a node with gateways,", OnGateways, func() {
	var f *Fleet
	BeforeEach(func() {
		f = NewFleet()
		Must(f.W1.RunContainer("job", Jobs()))
	})

	// A round that looks at files lists the policy folder, and so does each sync.
	It("the watcher rests beside 2,000 Service addresses, until a routing rule or a file changes", Slow, func() {
		Expect(f.W1.Sh(`ip link add services type bridge
			for i in $(seq 2000); do echo "address add 10.96.$((i / 250)).$((i % 250 + 1))/32 dev services"; done | ip -batch -`)).To(Succeed())
		watcher := Must(f.W1.Start(lab.Command{Args: []string{f.W1.Binary, "sync", "--watch"}}))
		Eventually(os.Readlink).WithArguments(fmt.Sprintf("/proc/%d/exe", watcher.Pid())).Should(HaveSuffix("ip-masq"))
		fd := Must(unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC))
		DeferCleanup(unix.Close, fd)
		Must(unix.InotifyAddWatch(fd, fmt.Sprintf("/proc/%d/root%s", watcher.Pid(), lab.PolicyDir), unix.IN_OPEN))
		looks := func() bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 2000)
			_, _ = unix.Read(fd, make([]byte, 1<<16))
			return n != 0
		}
		for _, change := range []string{"touch " + lab.PolicyDir, "ip rule add priority 30000 from 192.0.2.77 lookup 77", "ip address add 10.97.0.1/32 dev services"} {
			Eventually(looks, "40s").Should(BeFalse(), "it is never idle for 2 s")
			Expect(f.W1.Sh(change)).To(Succeed())
			Eventually(looks).Should(BeTrue(), change)
		}
	})

	It("no metric has a label that Prometheus or the chart's PodMonitor sets", func() {
		text := f.W1.Tool("metrics").Stdout
		Expect(text).To(ContainSubstring(`gateway_node="10.2.1.2"`))
		taken := regexp.MustCompile(`[{,](node|job|instance|namespace|pod|container|endpoint)="`)
		Expect(taken.FindAllString(text, -1)).To(BeEmpty())
	})
})
