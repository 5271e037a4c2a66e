package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// other is another program's source NAT rule, as doctor judges it.
type other backend.Rival

const portmapName = "portmap"

// author names the program that made the rule, as far as that can be told.
func (o other) author() string {
	trail := strings.ToLower(o.Trail)
	for _, known := range []struct{ sign, name string }{
		{"cni_hostport", portmapName}, {"cni-hostport", portmapName}, {"cni_plugins_masquerade", "bridge's ipMasq"}, {" cni-", "bridge's ipMasq"},
		{"flannel", "flannel"}, {"ip-masq", "ip-masq-agent"}, {"kind", "kindnet"}, {"docker", "Docker"}, {" br-", "Docker"},
		{"firewalld", "firewalld"}, {"kube", "kube-proxy"},
	} {
		if strings.Contains(trail, known.sign) {
			return known.name
		}
	}
	if o.Source.Bits() <= 0 && o.Destination.Bits() <= 0 {
		return "a catch-all"
	}
	return "a rule for " + cmp.Or(o.Source, o.Destination).String()
}

func (o other) covers(addr netip.Addr) bool {
	inFamily := func(p netip.Prefix) bool { return !p.IsValid() || p.Addr().Is4() == addr.Is4() }
	if slices.ContainsFunc(o.NotSource, func(p netip.Prefix) bool { return p.Contains(addr) }) {
		return false
	}
	return (o.Family == 0 || o.Family == plan.FamilyOf(addr)) && inFamily(o.Destination) && (!o.Source.IsValid() || o.Source.Contains(addr))
}
