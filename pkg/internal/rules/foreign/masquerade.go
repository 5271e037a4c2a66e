package foreign

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/containernetworking/plugins/pkg/ip"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/shim"
)

// Masquerade makes ipMasq's rules with bridge's own code, so that bridge's DEL
// will find them. That code takes its iptables from the process's PATH.
func Masquerade(a names.Attachment, addresses []netip.Prefix, comments bool) error {
	dir, err := os.MkdirTemp("", "ip-masq-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	// uninstall may have removed our own file by now.
	env, err := shim.Prepare(dir, fmt.Sprintf("/proc/%d/exe", os.Getpid()), comments)
	if err != nil {
		return err
	}
	for _, pair := range env {
		name, value, _ := strings.Cut(pair, "=")
		defer func(before string) { _ = os.Setenv(name, before) }(os.Getenv(name))
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	var networks []*net.IPNet
	for _, own := range addresses {
		networks = append(networks, &net.IPNet{IP: own.Addr().AsSlice(), Mask: net.CIDRMask(own.Bits(), own.Addr().BitLen())})
	}
	variant := "iptables"
	return ip.SetupIPMasqForNetworks(&variant, networks, a.Network, a.IfName, a.ContainerID)
}
