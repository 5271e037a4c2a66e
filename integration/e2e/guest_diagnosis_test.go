//go:build e2e

package e2e_test

import (
	"encoding/json"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("diagnosis on a kernel that loads its modules", Label("guest"), Ordered, ContinueOnFailure, func() {
	const network = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}},
		{"type": "ip-masq", "nonMasqueradeCIDRs": ["10.240.0.0/16"]}]}`
	var (
		guest *harness.Guest
		web   *bareContainer
	)
	BeforeAll(func() {
		outside := harness.NewOutside()
		modules := slices.Concat(nftModules, []string{"vrf", "br_netfilter", "nft_meta_bridge", "nft_fib_inet", "ip_vs", "ip_vs_rr"})
		guest = outside.NewGuest("guest", harness.GuestSpec{Modules: modules, Iptables: "nft", Programs: []string{"ipvsadm"}})
		outside.Route("10.88.0.0/16", guest)
		runtime := newBareRuntime(&guest.Machine, parseConflist(network), "/opt/cni/bin")
		web = runtime.run("web")
		runtime.run("db")
	})

	It("traces across a bridge without br_netfilter", func() {
		expectTrace(&guest.Machine, "web", harness.Internet, guest.Addr)
		Expect(guest.Run("ip-masq", "trace", "web", harness.Internet)).To(ContainSubstring("would reach the container"))
		expectTrace(&guest.Machine, "web", "10.88.0.3", "10.88.0.2")
	})

	It("loads br_netfilter for a Service on the same bridge", func() {
		askService := func() (string, error) {
			return guest.Try(append(slices.Clone(web.enter), "busybox", "nc", "-w", "2", "10.96.0.10", "80")...)
		}
		// Without br_netfilter, nothing undoes the DNAT in db's reply.
		guest.Sh(`iptables -t nat -A PREROUTING -d 10.96.0.10 -j DNAT --to-destination 10.88.0.3`)
		Expect(askService()).Error().To(HaveOccurred())

		var report struct{ Findings []finding }
		Expect(json.Unmarshal([]byte(guest.Run("ip-masq", "doctor", "--json")), &report)).To(Succeed())
		var found finding
		Expect(report.Findings).To(ContainElement(And(HaveField("Check", "bridge"), HaveField("Remedy", HavePrefix("modprobe"))), &found))
		guest.Sh(found.Remedy)
		Expect(askService()).To(Equal("db"))
		web.expectExempting("10.88.0.2")
	})

	It("warns of IPVS without conntrack where an interface takes its connections", func() {
		const service = "10.96.0.5"
		guest.WriteFile(defaultPolicyFile, "snat: [{interface: "+harness.Uplink+"}]")
		guest.Sh(`ip-masq sync; modprobe -a ip_vs ip_vs_rr; /usr/sbin/ip address add "$1" dev lo
			ipvsadm -A -t "$1:$3" -s rr; ipvsadm -a -t "$1:$3" -r "$2:$3" -m`, service, harness.Internet, harness.SourcePort)
		DeferCleanup(func() {
			guest.WriteFile(defaultPolicyFile, "{}")
			guest.Sh("ipvsadm --clear; ip-masq sync")
		})
		Expect(web.seenBy(service)).Error().To(HaveOccurred())

		var report struct{ Findings []finding }
		Expect(json.Unmarshal([]byte(guest.Run("ip-masq", "doctor", "--json")), &report)).To(Succeed())
		var found finding
		Expect(report.Findings).To(ContainElement(HaveField("Message", ContainSubstring("IPVS does not use conntrack")), &found))
		guest.Sh(found.Remedy)
		Expect(guest.Run("ip-masq", "doctor")).NotTo(ContainSubstring("IPVS"))
		Expect(web.seenBy(service)).To(Equal(guest.Addr))
	})

	It("names no source in a VRF, where trace names the one that is seen", func() {
		guest.Sh(`ip=/usr/sbin/ip
			$ip link add blue up type vrf table 5
			$ip link set cni0 master blue
			$ip route add default via "$1" dev "$2" table 5
			$ip route add 10.88.0.0/16 dev cni0`, harness.Gateway, harness.Uplink)
		for _, to := range []string{harness.Internet, harness.Intranet} {
			seen, err := web.seenBy(to)
			Expect(err).NotTo(HaveOccurred())
			var explained, traced struct{ SeenAs, Outcome string }
			Expect(json.Unmarshal([]byte(guest.Run("ip-masq", "explain", "--json", "web", to)), &explained)).To(Succeed())
			Expect(json.Unmarshal([]byte(guest.Run("ip-masq", "trace", "--json", "web", to)), &traced)).To(Succeed())
			Expect(explained.SeenAs).To(BeElementOf("", seen))
			Expect(traced).To(And(HaveField("Outcome", "left"), HaveField("SeenAs", seen)))
		}
		web.expectExempting("10.88.0.2")
	})
})
