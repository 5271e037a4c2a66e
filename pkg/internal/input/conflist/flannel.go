package conflist

import (
	"cmp"
	"net/netip"
	"strings"

	"ip-masq/pkg/internal/input/hostlocal"
)

const flannelType = "flannel"

// flannelEnv is what flanneld tells the flannel plugin about this node.
type flannelEnv struct {
	cluster, subnets []netip.Prefix
	// masquerades is flanneld's own --ip-masq.
	masquerades bool
}

// readFlannelEnv returns nothing for another plugin, or before flanneld has run.
func readFlannelEnv(plugin Plugin) (env flannelEnv) {
	if plugin.Type() != flannelType {
		return env
	}
	text, _, _ := readText(cmp.Or(plugin.setting("subnetFile").Str, "/run/flannel/subnet.env"))
	for line := range strings.Lines(text) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
		case "FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK":
			env.cluster = hostlocal.AppendPrefixes(env.cluster, strings.Split(value, ",")...)
		case "FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET":
			env.subnets = hostlocal.AppendPrefixes(env.subnets, value)
		case "FLANNEL_IPMASQ":
			env.masquerades = value == "true"
		}
	}
	return env
}
