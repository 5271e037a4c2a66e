package doctor

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

const backendCheck = "backend"

func (e *exam) checkBackends() {
	if e.Kernel.NFTablesFault == "" {
		e.otherwise(backendCheck, "nftables works")
	} else {
		e.add(OK, backendCheck, "nftables is not used: "+e.Kernel.NFTablesFault, "")
	}
	for _, own := range e.Kernel.IPTables {
		e.add(OK, backendCheck, fmt.Sprintf("%s is %s %s%s", own.Path, own.Backend, own.Version, describeLacks(own)), "")
	}
	blind := func(r *records.Record) bool { return r.IPv4Missing.IPsec || r.IPv6Missing.IPsec }
	if slices.ContainsFunc(e.Live, blind) && len(links.ReadIPsec()) > 0 {
		e.add(Fault, backendCheck, "the node has IPsec policies, and without xt_policy our rules cannot tell what they cover, which then leaves unencrypted; "+
			"put those ranges in nonMasqueradeCIDRs, or load the module and restart the containers", "modprobe xt_policy")
	}
	if e.Kernel.NFTablesFault != "" && !slices.ContainsFunc(e.Kernel.IPTables, func(own backend.OwnIPTables) bool { return !own.NoNAT }) {
		e.add(Fault, backendCheck, "neither nftables nor iptables can do NAT here; install iptables if it is missing, and load its modules",
			"modprobe -a iptable_nat xt_MASQUERADE xt_conntrack xt_mark")
		return
	}
	for _, network := range e.Networks {
		if network.Unusable == nil {
			continue
		}
		remedy := e.command("policy "+words.Quote(network.Name)) + " # shows where each setting is written"
		if network.AutoCures {
			remedy = e.writePolicy(network.Name, backendFile, "{backend: auto, comments: auto}")
		}
		e.add(Fault, backendCheck, fmt.Sprintf("network %s cannot add containers: %v", network.Name, network.Unusable), remedy)
	}
}

func describeLacks(own backend.OwnIPTables) string {
	switch {
	case own.NoNAT:
		return ", and cannot do NAT"
	case own.Missing == nil:
		return ", not probed yet"
	}
	var text string
	if own.Missing.Comments {
		text += "; no xt_comment, so rules are untagged"
	}
	if own.Missing.NETMAP {
		text += "; no NETMAP, so exemptions use ACCEPT"
	}
	if own.Missing.IPsec {
		text += "; no xt_policy, so IPsec's ranges need an exemption"
	}
	if own.Missing.Drop {
		text += "; no mangle table, so invalid packets are not dropped"
	}
	if own.Missing.Random {
		text += "; no --random-fully"
	}
	return text
}

func sysctl(name string) (int, error) {
	text, err := os.ReadFile("/proc/sys/" + strings.NewReplacer(".", "/", "/", ".").Replace(name))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

func (e *exam) checkConntrack() {
	const check, limitSetting, nearlyFullPercent = "conntrack", "net.netfilter.nf_conntrack_max", 80
	used, err := sysctl("net.netfilter.nf_conntrack_count")
	limit, limitErr := sysctl(limitSetting)
	switch usage := fmt.Sprintf("%d of %d entries in use", used, limit); {
	case err != nil || limitErr != nil:
		e.add(OK, check, "not loaded yet", "")
		return
	case limit > 0 && 100*used >= nearlyFullPercent*limit:
		e.add(Warning, check, usage+"; when the table is full, new connections are dropped", fmt.Sprintf("sysctl -w %s=%d", limitSetting, 2*max(limit, used)))
	default:
		e.add(OK, check, usage, "")
	}
	if errors.Is(conntrack.Each(func(conntrack.Flow) {}), conntrack.ErrUnsupported) {
		e.add(OK, check, "no nf_conntrack_netlink, so a removed container's flows are left to time out", "")
	}
}
