//go:build e2e

package e2e_test

import (
	"os"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("a throwaway host", Label("harness"), func() {
	var (
		outside *harness.Outside
		host    *harness.Host
	)
	BeforeEach(func() {
		outside = harness.NewOutside()
		host = outside.NewHost("one")
	})

	It("shares a segment with other hosts and the listeners", func() {
		other := outside.NewHost("two")
		Expect(host.Run("busybox", "nc", harness.Internet, harness.SourcePort)).To(Equal("192.0.2.10"))
		Expect(other.Run("busybox", "nc", harness.Intranet, harness.SourcePort)).To(Equal("192.0.2.11"))
		Expect(other.Run("busybox", "nc", harness.Internet6, harness.SourcePort)).To(Equal("2001:db8::11"))

		server := other.Start("server", "busybox", "nc", "-ll", "-p", "80", "-e", "hostname")
		Eventually(outside.Fetch).WithArguments(other.Addr, "80").Should(Equal("two"))
		Expect(host.Run("busybox", "nc", other.Addr, "80")).To(Equal("two"))
		server.Stop()
	})

	It("keeps its files and settings from the machine", func() {
		for _, dir := range []string{"/etc", "/opt", "/run", "/usr", "/var"} {
			host.WriteFile(dir+"/ip-masq-e2e", "private")
			_, err := os.Stat(dir + "/ip-masq-e2e")
			Expect(err).To(MatchError(os.ErrNotExist))
		}
		Expect(host.Sh(`find /proc/sys/kernel/panic /proc/sys/vm/overcommit_memory /proc/sys/net/ipv4/ip_forward -writable`)).
			To(Equal("/proc/sys/net/ipv4/ip_forward"))
	})

	It("loses all but its files in a reboot", func() {
		bootID := host.Run("cat", "/proc/sys/kernel/random/boot_id")
		host.Sh(`touch /var/kept /run/lost; nft add table inet lost`)
		sleeper := host.Start("sleeper", "sleep", "600")
		Expect(sleeper.Running()).To(BeTrue())

		host.Reboot()
		Expect(host.Run("cat", "/proc/sys/kernel/random/boot_id")).To(And(HaveLen(36), Not(Equal(bootID))))
		Expect(host.Sh(`find /var /run -maxdepth 1 -name kept -o -name lost`)).To(Equal("/var/kept"))
		Expect(host.Run("nft", "list", "tables")).To(BeEmpty())
		Expect(host.Sh(`cat /proc/[0-9]*/comm`)).NotTo(ContainSubstring("sleep"))
		Expect(host.Run("busybox", "nc", harness.Internet, harness.SourcePort)).To(Equal("192.0.2.10"))
	})

	It("runs containers", func() {
		host.StartContainerd("default")
		Expect(host.Run("ctr", "run", "--rm", harness.Image, "hello", "echo", "hello")).To(Equal("hello"))
	})
})
