package integration_test

import (
	"fmt"
	"os"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"ip-masq/integration/lab"
)

// That a process has not ended says nothing on a busy machine, where it may not
// have begun. These return once it is seen to wait.

// awaitLockWaiter returns once a process is queued for the flock of a file.
func awaitLockWaiter(node *lab.Node, path string) {
	GinkgoHelper()
	var major, minor, inode uint64
	must(fmt.Sscan(must(node.Run("stat", "--format=%Hd %Ld %i", path)), &major, &minor, &inode))
	waiter := fmt.Sprintf(`-> FLOCK .* %02x:%02x:%d `, major, minor, inode)
	Eventually(os.ReadFile).WithArguments("/proc/locks").Should(MatchRegexp(waiter))
}

// awaitLabelPolls returns once a process has looked at the cluster's files again and again.
func awaitLabelPolls(process *lab.Process) {
	GinkgoHelper()
	fd := must(unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC))
	defer func() { _ = unix.Close(fd) }()
	must(unix.InotifyAddWatch(fd, fmt.Sprintf("/proc/%d/root%s/cluster/namespaces", process.Pid(), lab.DataDir), unix.IN_OPEN|unix.IN_CLOSE))
	const looks, eventsPerLook = 5, 2
	events := 0
	Eventually(func() int {
		// Each read gives at least one event.
		if size, _ := unix.Read(fd, make([]byte, 4096)); size > 0 {
			events++
		}
		return events
	}).Should(BeNumerically(">=", looks*eventsPerLook))
	Expect(process.Exited()).To(BeFalse())
}

// A full reading of our rules ends by removing the chains that nothing uses, so one that stays shows that there was none.
var _ = It("The quick ADD and DEL do not read the nftables table", Label(lab.Nftables.Name), func() {
	node, network := newNode(lab.Nftables), pods(lab.Nftables, exempting)
	first := must(node.RunContainer("first", network))
	Expect(node.Sh("nft 'add chain inet cni_ip_masq unused; add rule inet cni_ip_masq unused counter'")).To(Succeed())
	web := must(node.RunContainer("web", network))
	expectExempting(web)
	Expect(web.Del(network)).To(Succeed())
	Expect(node.Rules()).To(And(ContainSubstring("chain unused"), Not(ContainSubstring("web net=pods"))))

	By("a repeated ADD, which does read it")
	Expect(node.Plugin(first.Call("ADD", network)).Err()).To(Succeed())
	Expect(node.Rules()).NotTo(ContainSubstring("chain unused"))
})
