package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/plan"
)

const (
	forwardingCheck = "forwarding"
	ipv4Forwarding  = "net.ipv4.ip_forward"
)

func (e *exam) checkForwarding() {
	for _, f := range plan.Families() {
		off := slices.DeleteFunc(e.linksCrossed(f), func(link string) bool {
			return links.Find(link) == links.Link{} || links.Forwards(link, f == plan.IPv6)
		})
		if len(off) == 0 {
			continue
		}
		where := ""
		if f == plan.IPv4 && !isSetTo(0, ipv4Forwarding) {
			where = " for what comes in by " + words.Summary(off)
		}
		e.add(Warning, forwardingCheck, fmt.Sprintf("IPv%d forwarding is off%s, so containers cannot reach beyond the node", f, where), e.forwardingRemedy(f == plan.IPv6, off))
	}
	e.otherwise(forwardingCheck, "on wherever a container needs it")
}

// linksCrossed returns those by which containers' packets and their replies come in.
func (e *exam) linksCrossed(family plan.Family) (names []string) {
	for _, m := range e.members {
		if plan.FamilyOf(m.addr) == family {
			names = appendNew(names, m.in)
		}
	}
	for _, exit := range e.Paths.Exits {
		if exit.Family == family && (exit.IsServed() || names != nil) {
			names = append(names, exit.Device())
		}
	}
	if names == nil {
		return nil
	}
	for _, name := range e.uplinks[family] {
		names = appendNew(names, name)
	}
	return names
}

// linkSetting spells a name's dots as slashes, as sysctl does.
func linkSetting(family, link, key string) string {
	return "net." + family + ".conf." + strings.ReplaceAll(link, ".", "/") + "." + key
}

func isSetTo(value int, setting string) bool {
	current, err := sysctl(setting)
	return err == nil && current == value
}

func setTo(value int, setting string) string {
	return "sysctl -w " + words.Quote(fmt.Sprintf("%s=%d", setting, value))
}

// forwardingRemedy goes by each link's own switch, of which ip_forward only sets all.
func (e *exam) forwardingRemedy(ipv6 bool, off []string) string {
	if ipv6 {
		return e.forwardIPv6()
	}
	if isSetTo(0, ipv4Forwarding) {
		return setTo(1, ipv4Forwarding)
	}
	var remedy []string
	for _, link := range off {
		remedy = append(remedy, setTo(1, linkSetting("ipv4", link, "forwarding")))
	}
	return strings.Join(remedy, "\n")
}

// forwardIPv6 keeps the node's own routes: a link that forwards drops
// what router advertisements have taught it, unless accept_ra is 2.
func (e *exam) forwardIPv6() string {
	advertised, _ := netlink.RouteListFiltered(unix.AF_INET6, &netlink.Route{Protocol: unix.RTPROT_RA}, netlink.RT_FILTER_PROTOCOL)
	var remedy []string
	for _, link := range slices.Concat(linksOf(advertised), e.uplinks[plan.IPv6], e.uplinks[plan.IPv4]) {
		// On the containers' own link, 2 would let one of them pose as the router.
		ofContainers := slices.ContainsFunc(e.members, func(m member) bool { return m.in == link })
		if setting := linkSetting("ipv6", link, "accept_ra"); isSetTo(1, setting) && (!ofContainers || slices.Contains(e.uplinks[plan.IPv6], link)) {
			remedy = appendNew(remedy, setTo(2, setting))
		}
	}
	return strings.Join(append(remedy, setTo(1, "net.ipv6.conf.all.forwarding")), "\n")
}

// checkBridgeFilter is about a reply that crosses a bridge: only br_netfilter undoes its DNAT.
func (e *exam) checkBridgeFilter() {
	const check = "bridge"
	var said []string
	for _, m := range e.members {
		_, bridged := e.Census.Bridges[m.in]
		setting := links.BridgeFilterSetting(m.addr)
		served := e.Kernel.KubeProxy || slices.Contains(e.Kernel.DNATTargets, m.addr)
		if !bridged || !served || slices.Contains(said, setting) || links.FiltersBridged(m.in, m.addr) {
			continue
		}
		said = append(said, setting)
		remedy := setTo(1, setting)
		if _, err := sysctl(setting); err != nil {
			remedy = "modprobe br_netfilter\n" + remedy
		}
		e.add(Warning, check, fmt.Sprintf("br_netfilter is off for IPv%d, so a container gets no answer from a Service or DNAT that leads to another on %s",
			plan.FamilyOf(m.addr), m.in), remedy)
	}
}
