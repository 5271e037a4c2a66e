//go:build e2e

package e2e_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"ip-masq/integration/e2e/harness"
	"ip-masq/integration/lab"
)

var _ = Describe("the address guard on Debian's kernel", Label("guest"), Ordered, func() {
	const gateway, ownerAddr, otherAddr = "10.88.0.1", "10.88.0.2", "10.88.0.3"
	var guest *harness.Guest
	runtimeOf := func(name, main, subnet, guard string) *bareRuntime {
		return newBareRuntime(&guest.Machine, parseConflist(fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "plugins": [
			{"type": %q, "isGateway": true, "ipam": {"type": "host-local", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}},
			{"type": "ip-masq", "guardAddresses": %s, "snat": [{"to": "192.0.2.9", "destinations": ["198.18.0.0/24"]}]}]}`,
			name, main, subnet, guard)), "/opt/cni/bin")
	}
	doctor := func() string { return guest.Sh(`/opt/cni/bin/ip-masq doctor || true`) }

	// heardAsOwner has other send the owner's address behind 0 to 3 tags, and then
	// its own. It returns the number of tags of each forgery that the node received.
	heardAsOwner := func() []string {
		GinkgoHelper()
		send := func(source, text string, tags int) string {
			broadcast := []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 2, 0, 0, 0, 0, 3}
			stack := slices.Repeat([]lab.Tag{{Protocol: unix.ETH_P_8021Q}}, tags)
			var escaped strings.Builder
			for _, b := range append(broadcast, lab.TaggedDatagram(netip.MustParseAddr(source), netip.MustParseAddr(gateway), text+"\n", stack...)...) {
				fmt.Fprintf(&escaped, `\%03o`, b)
			}
			return fmt.Sprintf("printf '%s' >/run/frame; nsenter --net=/run/netns/other socat -u OPEN:/run/frame INTERFACE:eth0\n", &escaped)
		}
		script := ": >/run/heard\n"
		for tags := range 4 {
			script += send(ownerAddr, fmt.Sprint(tags), tags)
		}
		guest.Sh(script + send(otherAddr, "end", 1))
		heard := func() string { return guest.Run("cat", "/run/heard") }
		Eventually(heard, "30s").Should(HaveSuffix("end"))
		return strings.Fields(strings.TrimSuffix(heard(), "end"))
	}

	BeforeAll(func() {
		guest = harness.NewOutside().NewGuest("guest", harness.GuestSpec{Modules: append(slices.Clone(nftModules), "nft_meta_bridge"), Iptables: "nft"})
		guest.Sh(`mv /lib/modules/*/nft_meta_bridge.ko /run
			setsid socat -u "UDP4-RECV:$1" OPEN:/run/heard,creat,append >/dev/null 2>&1 </dev/null &
			until [ -e /run/heard ]; do sleep 0.1; done`, fmt.Sprint(lab.ForgedPort))
	})

	It("without nft_meta_bridge fails an ADD that demands it on a bridge, but not on ptp", func() {
		refused := runtimeOf("strict", "bridge", "10.87.0.0/24", "true").create("refused")
		Expect(refused.add()).To(MatchError(And(ContainSubstring("guardAddresses"), ContainSubstring("nft_meta_bridge"))))
		expectNothingOfOurs(&guest.Machine)
		Expect(refused.del()).To(Succeed())
		guest.Sh("/usr/sbin/ip link delete cni0")

		routed := runtimeOf("routed", "ptp", "10.89.0.0/24", "true").run("routed")
		Expect(doctor()).To(ContainSubstring("guardAddresses is on"))
		Expect(routed.del()).To(Succeed())
		expectNothingOfOurs(&guest.Machine)
	})

	It("goes on under auto with a warning, and guards from the first sync after the module is installed", func() {
		pods := runtimeOf("pods", "bridge", "10.88.0.0/24", `"auto"`)
		pods.run("owner")
		other := pods.run("other")
		Expect(other.check()).To(Succeed())
		Expect(doctor()).To(And(ContainSubstring("guardAddresses does not cover 2 attachments"), ContainSubstring("nft_meta_bridge")))
		Expect(heardAsOwner()).To(Equal([]string{"0", "1", "2", "3"}))

		guest.Sh(`mv /run/nft_meta_bridge.ko /lib/modules/*/; /opt/cni/bin/ip-masq sync`)
		Expect(heardAsOwner()).To(BeEmpty())
		Expect(other.check()).To(Succeed())
	})
})
