package install

import (
	"cmp"
	"net/netip"
	"os"
	"strings"

	"github.com/tidwall/gjson"
)

// flannelEnv is what flanneld tells the flannel plugin about this node.
type flannelEnv struct {
	cluster, subnets []netip.Prefix
	// masquerades is flanneld's own --ip-masq.
	masquerades bool
}

// readFlannelEnv returns nothing for another plugin, or before flanneld has run.
func readFlannelEnv(plugin gjson.Result) (env flannelEnv) {
	if typeOf(plugin) != "flannel" {
		return env
	}
	text, _ := os.ReadFile(cmp.Or(setting(plugin, "subnetFile").Str, "/run/flannel/subnet.env"))
	for line := range strings.Lines(string(text)) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
		case "FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK":
			env.cluster = appendPrefixes(env.cluster, strings.Split(value, ",")...)
		case "FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET":
			env.subnets = appendPrefixes(env.subnets, value)
		case "FLANNEL_IPMASQ":
			env.masquerades = value == "true"
		}
	}
	return env
}

// appendPrefixes skips what is no range: judging it is another plugin's job.
func appendPrefixes(prefixes []netip.Prefix, texts ...string) []netip.Prefix {
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			prefixes = append(prefixes, prefix.Masked())
		}
	}
	return prefixes
}

// masqueradesWithoutUs reports whether a container that was started with this
// conflist has another way out.
func (c conflist) masqueradesWithoutUs() bool {
	plugin := c.mainPlugin()
	if typeOf(plugin) != "flannel" {
		return setting(plugin, "ipMasq").Bool()
	}
	// Unless told not to, flannel has bridge masquerade whenever flanneld does not.
	return setting(plugin, "delegate", "ipMasq").Type != gjson.False || readFlannelEnv(plugin).masquerades
}
