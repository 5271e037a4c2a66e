//go:build e2e

package e2e_test

import (
	"fmt"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// expectAddressFloats moves an address from one container's machine to the other's. Each
// keeps a connection open, so both kernels give an entry another source.
func expectAddressFloats(outside *harness.Outside, containers ...*bareContainer) {
	GinkgoHelper()
	policy := fmt.Sprintf(`gateways: [{name: partner, floating: [%s, %q], from: 192.0.2.0/24, nodes: [{address: %s}, {address: %s}]}]
snat: [{gateway: partner, protocol: tcp, ports: [22, %s]}]`, vrrpV4, vrrpV6, containers[0].machine.Addr, containers[1].machine.Addr, harness.StreamPort)
	const change = `link=$(/usr/sbin/ip route show default | cut -d' ' -f5)
		[ -z "$1" ] || { /usr/sbin/ip address "$1" "$2/32" dev "$link"; /usr/sbin/ip address "$1" "$3/128" dev "$link" nodad preferred_lft 0; }
		/usr/sbin/ip neighbour flush dev "$link"; ip-masq sync`
	for _, c := range containers {
		c.machine.WriteFile(defaultPolicyFile, policy)
	}
	for round, steps := range [][]string{{"add", ""}, {"delete", "add"}} {
		for i, c := range containers {
			c.machine.Sh(change, steps[i], vrrpV4, vrrpV6)
		}
		outside.Run("ip", "neighbour", "flush", "all")
		for _, c := range containers {
			if round == 0 {
				c.machine.Sh(`mkfifo /run/asks; setsid "$@" <>/run/asks >/run/answers 2>&1 &`,
					append(slices.Clone(c.enter), "busybox", "nc", harness.Internet, harness.StreamPort)...)
			}
			Eventually(c.seenOnPort).WithArguments(harness.Internet, "22").Should(Equal(vrrpV4))
			Eventually(c.seenOnPort).WithArguments(harness.Internet6, "22").Should(Equal(vrrpV6))
			c.machine.Sh("echo >/run/asks")
			Eventually(func() []string { return strings.Fields(c.machine.Run("cat", "/run/answers")) }).Should(Equal(slices.Repeat([]string{vrrpV4}, 1+round)))
		}
	}
	Expect(containers[0].check()).To(Succeed())
	Eventually(containers[0].machine.Run).WithArguments("ip-masq", "explain", "web", harness.Internet+":22").Should(ContainSubstring(vrrpV4 + ": up"))
}
