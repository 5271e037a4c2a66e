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

const forwardingCheck = "forwarding"

func (e *exam) checkForwarding() {
	e.checkIPv4Forwarding()
	e.checkIPv6Forwarding()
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

// checkIPv4Forwarding goes by each link's own switch, of which ip_forward only sets all.
func (e *exam) checkIPv4Forwarding() {
	var off, remedy []string
	for _, link := range e.linksCrossed(plan.IPv4) {
		if setting := linkSetting("ipv4", link, "forwarding"); isSetTo(0, setting) {
			off, remedy = append(off, link), append(remedy, setTo(1, setting))
		}
	}
	const everywhere = "net.ipv4.ip_forward"
	switch {
	case off == nil:
	case isSetTo(0, everywhere):
		e.add(Warning, forwardingCheck, "IPv4 forwarding is off, so containers cannot reach beyond the node", setTo(1, everywhere))
	default:
		e.add(Warning, forwardingCheck, "IPv4 forwarding is off for what comes in by "+words.Summary(off)+", so containers cannot reach beyond the node", strings.Join(remedy, "\n"))
	}
}

// checkIPv6Forwarding keeps the node's own routes: a link that forwards drops
// what router advertisements have taught it, unless accept_ra is 2.
func (e *exam) checkIPv6Forwarding() {
	const everywhere = "net.ipv6.conf.all.forwarding"
	isOff := func(link string) bool { return !isSetTo(1, linkSetting("ipv6", link, "force_forwarding")) }
	if !isSetTo(0, everywhere) || !slices.ContainsFunc(e.linksCrossed(plan.IPv6), isOff) {
		return
	}
	advertised, _ := netlink.RouteListFiltered(unix.AF_INET6, &netlink.Route{Protocol: unix.RTPROT_RA}, netlink.RT_FILTER_PROTOCOL)
	var remedy []string
	for _, link := range slices.Concat(linksOf(advertised), e.uplinks[plan.IPv6], e.uplinks[plan.IPv4]) {
		// On the containers' own link, 2 would let one of them pose as the router.
		ofContainers := slices.ContainsFunc(e.members, func(m member) bool { return m.in == link })
		if setting := linkSetting("ipv6", link, "accept_ra"); isSetTo(1, setting) && (!ofContainers || slices.Contains(e.uplinks[plan.IPv6], link)) {
			remedy = appendNew(remedy, setTo(2, setting))
		}
	}
	e.add(Warning, forwardingCheck, "IPv6 forwarding is off, so containers cannot reach beyond the node", strings.Join(append(remedy, setTo(1, everywhere)), "\n"))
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
