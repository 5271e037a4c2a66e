//go:build e2e

package e2e_test

import (
	"regexp"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// vpnAddress is the host's on the link of layVPN.
const vpnAddress = "10.7.0.2"

// engineHost is a host for an engine that has no CNI. It also holds 192.0.2.20 to .23.
type engineHost struct {
	*harness.Host
	outside *harness.Outside
}

func newEngineHost(name string) engineHost {
	GinkgoHelper()
	outside := harness.NewOutside()
	h := engineHost{outside.NewHost(name), outside}
	h.InstallPlugin()
	h.holdSpareAddresses()
	return h
}

func (h engineHost) holdSpareAddresses() {
	GinkgoHelper()
	h.Sh(`for n in 20 21 22 23; do ip address add 192.0.2.$n/24 dev "$1"; done`, harness.Uplink)
}

// faults returns the report of a doctor that must fail.
func (h engineHost) faults() string {
	GinkgoHelper()
	report, err := h.Try("ip-masq", "doctor")
	Expect(err).To(MatchError(ContainSubstring("exit status 1")))
	return report
}

// noteSenders has the outside note the source of each packet that fits an nft match.
func (h engineHost) noteSenders(match string) (senders func() []string) {
	GinkgoHelper()
	h.outside.Run("nft", "table ip witness { set seen { type ipv4_addr; flags dynamic; }; "+
		"chain in { type filter hook prerouting priority 0; "+match+" add @seen { ip saddr }; }; }")
	return func() []string {
		return regexp.MustCompile(`\d+(\.\d+){3}`).FindAllString(h.outside.Run("nft", "list", "set", "ip", "witness", "seen"), -1)
	}
}

// layVPN makes the link wg0. A veth stands in for WireGuard, which the kernel may lack.
func (h engineHost) layVPN() {
	GinkgoHelper()
	h.AddLink("wg0")
	h.outside.Run("ip", "address", "add", "10.7.0.1/24", "dev", "wg0")
	h.Sh(`ip link set wg0 up
		ip address add "$1"/24 dev wg0
		ip route add default via 10.7.0.1 metric 500`, vpnAddress)
}

// addGateway starts the gateway "fixed", which requests may name, and returns its address.
func (h engineHost) addGateway() string {
	GinkgoHelper()
	gateway := h.outside.NewHost("gateway")
	gateways := "gateways: [{name: fixed, from: 192.0.2.0/24, nodes: [" + holdFixedAddresses(h.outside, &gateway.Machine, 1) + "]}]\n" +
		"allowRequests: {gateways: [fixed]}\n"
	for _, host := range []*harness.Host{gateway, h.Host} {
		host.WriteFile("/etc/cni/ip-masq.d/gateways.yaml", gateways)
	}
	gateway.Run(harness.ProjectPath("bin/ip-masq"), "sync")
	fixed, _ := fixedAddresses(1)
	return fixed
}
