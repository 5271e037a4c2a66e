package doctor

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// member is one address of a running container that has our rules.
type member struct {
	sender
	subnet netip.Prefix
	record *records.Record
	policy *policy.Policy
}

// findMembers passes over a record whose policy is unreadable, and notes that its rules cannot be compared.
func (e *exam) findMembers() (members []member) {
	for _, r := range e.Live {
		p, err := e.PolicyOf(r)
		e.unchecked[driftCheck] = cmp.Or(e.unchecked[driftCheck], err)
		for _, own := range r.Addresses {
			if addr := own.Addr(); err == nil && !slices.Contains(r.Lost, addr) {
				members = append(members, member{sender{addr: addr, in: links.Toward(addr), unmarked: p.YieldMark}, own.Masked(), r, &p})
			}
		}
	}
	return members
}

// findOutsiders returns the addresses of the namespaces that have no rules of
// ours, but for those through which the node itself goes out.
func (e *exam) findOutsiders() (outsiders []sender) {
	passedOver := map[links.Namespace]bool{}
	for _, veth := range e.Census.Veths {
		if slices.Contains(e.uplinks[plan.IPv4], veth.Name) || slices.Contains(e.uplinks[plan.IPv6], veth.Name) {
			passedOver[veth.Far] = true
		}
	}
	served := e.served()
	for _, addr := range slices.SortedFunc(maps.Keys(e.Census.Holders), netip.Addr.Compare) {
		if !served[addr] && !passedOver[e.Census.Holders[addr][0]] {
			outsiders = append(outsiders, sender{addr: addr, in: links.Toward(addr), unmarked: policy.Default().YieldMark})
		}
	}
	return outsiders
}

// findUplinks returns, for each family, the links of the main table's default routes.
func findUplinks() map[plan.Family][]string {
	uplinks := map[plan.Family][]string{}
	for family, number := range map[plan.Family]int{plan.IPv4: unix.AF_INET, plan.IPv6: unix.AF_INET6} {
		defaults, _ := netlink.RouteListFiltered(number, &netlink.Route{}, netlink.RT_FILTER_DST) // with none, less is checked
		uplinks[family] = linksOf(defaults)
	}
	return uplinks
}

func linksOf(routes []netlink.Route) (names []string) {
	for _, route := range routes {
		for _, hop := range append(route.MultiPath, &netlink.NexthopInfo{LinkIndex: route.LinkIndex}) {
			if link, err := net.InterfaceByIndex(hop.LinkIndex); err == nil && link.Flags&net.FlagLoopback == 0 {
				names = appendNew(names, link.Name)
			}
		}
	}
	return names
}

func appendNew[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}
