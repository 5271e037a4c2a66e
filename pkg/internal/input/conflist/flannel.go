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
	// unread is the file, if it could not be read.
	unread string
}

// readFlannelEnv returns nothing for another plugin.
func readFlannelEnv(plugin Plugin) (env flannelEnv) {
	if plugin.Type() != flannelType {
		return env
	}
	path := cmp.Or(plugin.setting("subnetFile").Str, "/run/flannel/subnet.env")
	text, _, err := readText(path)
	if err != nil {
		return flannelEnv{unread: path}
	}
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
