//go:build e2e

package e2e_test

import (
	"context"
	"fmt"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("a kernel without a module that only some policies need", Label("guest"), Ordered, func() {
	const (
		twoRanges = `"toPorts": "2000-2999,5000-5999"`
		snat      = `"snat": [{"to": "192.0.2.9", "destinations": ["198.18.0.0/24"]}]`
		sctpPorts = `"snat": [{"to": "192.0.2.9", "protocol": "sctp", "ports": [80]}]`
		pool      = `"snat": [{"to": "192.0.2.8/30", "destinations": ["198.18.0.0/24"]}]`
	)
	var guest *harness.Guest
	BeforeAll(func() {
		outside := harness.NewOutside()
		guest = outside.NewGuest("guest", harness.GuestSpec{Modules: slices.Concat(nftModules, []string{"nft_numgen", "xt_statistic", "xt_sctp"}), Iptables: "nft"})
		outside.Route("10.88.0.0/16", guest)
		// The specs install them one by one. A node that uses the legacy variant has its table loaded.
		guest.Sh(`mkdir /run/modules; cd /lib/modules/*/; mv nft_numgen.ko xt_statistic.ko xt_sctp.ko xt_nat.ko /run/modules; modprobe iptable_nat`)
	})
	install := func(module string) { guest.Sh(`mv "/run/modules/$1.ko" /lib/modules/*/`, module) }

	runtimeWith := func(backend, settings string) *bareRuntime {
		return newBareRuntime(&guest.Machine, parseConflist(fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "pods", "plugins": [
			{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}},
			{"type": "ip-masq", "backend": %q, %s}]}`, backend, settings)), "/opt/cni/bin")
	}
	status := func(r *bareRuntime) error { return r.cni.GetStatusNetworkList(context.Background(), r.network) }
	remove := func(c *bareContainer) {
		GinkgoHelper()
		Expect(c.del()).To(Succeed())
		guest.Sh(`kill "$(cat "/run/$1.pid")"; /usr/sbin/ip netns delete "$1"`, c.conf.ContainerID)
	}

	expectRefusal := func(backend, settings string, module string) {
		GinkgoHelper()
		runtime := runtimeWith(backend, settings)
		web := runtime.create("web")
		statusErr, addErr := status(runtime), web.add()
		Expect(statusErr).To(MatchError(ContainSubstring(module)), backend)
		Expect(addErr).To(MatchError(ContainSubstring(module)), backend)
		expectNothingOfOurs(&guest.Machine)
		remove(web)
	}
	expectWorks := func(backend, settings, chosen string) {
		GinkgoHelper()
		runtime := runtimeWith(backend, settings)
		Expect(status(runtime)).To(Succeed())
		web := runtime.run("web")
		Expect(web.seenBy(harness.Internet)).To(Equal(guest.Addr))
		Expect(backendsInUse(&guest.Machine)).To(ConsistOf(chosen))
		remove(web)
	}

	It("fails STATUS and ADD with the module's name", func() {
		expectRefusal("nftables", twoRanges, "nft_numgen")
		expectRefusal("auto", twoRanges, "nft_numgen")
		expectRefusal("auto", `"snat": [{"to": "192.0.2.9", "hosts": ["a.example"]}]`, "nft_queue")
		expectRefusal("nftables", pool, "nft_hash")
		for _, backend := range []string{"iptables-nft", "iptables-legacy"} {
			expectRefusal(backend, twoRanges, "xt_statistic")
			expectRefusal(backend, snat, "xt_nat")
			expectRefusal(backend, sctpPorts, "xt_sctp")
		}
	})

	It("has doctor offer auto only where that cures", func() {
		runtime := runtimeWith("nftables", `"configPaths": ["/run/policy"]`)
		web := runtime.run("web")
		doctorWith := func(settings string) string {
			return guest.Sh(`mkdir -p /run/policy; echo "{$1}" >/run/policy/a.json; /opt/cni/bin/ip-masq doctor || true`, settings)
		}
		Expect(doctorWith(twoRanges)).To(And(ContainSubstring("nft_numgen"), Not(ContainSubstring("backend: auto"))))
		Expect(doctorWith(`"backend": "iptables-nft", ` + snat)).To(And(ContainSubstring("xt_nat"), ContainSubstring("backend: auto")))
		remove(web)
	})

	It("serves a policy that needs none of them", func() {
		expectWorks("auto", `"toPorts": "2000-2999", `+sctpPorts, "nftables")
	})

	It("has auto choose the back end that can", func() {
		install("xt_statistic")
		expectWorks("auto", twoRanges, "iptables-nft")
		expectWorks("iptables-legacy", twoRanges, "iptables-legacy")
		install("nft_numgen")
		expectWorks("auto", twoRanges, "nftables")
	})
})
