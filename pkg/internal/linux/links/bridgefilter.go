package links

import (
	"net/netip"
	"os"
	"strings"
)

// BridgeFilterSetting returns the sysctl that shows bridged packets of an
// address's family to the node's IP rules. It exists once br_netfilter is loaded.
func BridgeFilterSetting(addr netip.Addr) string {
	return "net.bridge.bridge-nf-call-" + iptablesOf(addr)
}

// FiltersBridged reports whether that setting, or the bridge's own, is on.
func FiltersBridged(bridge string, addr netip.Addr) bool {
	everywhere, err := os.ReadFile("/proc/sys/" + strings.ReplaceAll(BridgeFilterSetting(addr), ".", "/"))
	own, _ := os.ReadFile("/sys/class/net/" + bridge + "/bridge/nf_call_" + iptablesOf(addr))
	return err == nil && strings.Contains(string(everywhere)+string(own), "1")
}

func iptablesOf(addr netip.Addr) string {
	if addr.Is4() {
		return "iptables"
	}
	return "ip6tables"
}
