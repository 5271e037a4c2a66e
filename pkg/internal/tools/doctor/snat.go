package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const snatCheck = "snat"

// checkSNAT finds the fixed source addresses whose replies may not come back.
func (e *exam) checkSNAT() {
	held, err := addressesOfNode()
	if err != nil {
		e.add(OK, snatCheck, "not checked: "+err.Error(), "")
		return
	}
	said := map[netip.Addr]bool{}
	for _, m := range e.members {
		for _, entry := range m.policy.SNAT {
			if !entry.Concerns(m.addr) {
				continue
			}
			unsaid := slices.DeleteFunc(slices.Clone(entry.Sources().Addresses), func(addr netip.Addr) bool { return said[addr] })
			for _, alike := range byHolders(unsaid, held) {
				if !e.checkSources(entry, m, alike, held[alike[0]]) {
					continue
				}
				for _, addr := range alike {
					said[addr] = true
				}
			}
		}
	}
}

// byHolders groups the addresses that are on the same links, or on none.
func byHolders(addrs []netip.Addr, held map[netip.Addr][]netlink.Link) (groups [][]netip.Addr) {
	isSame := func(a, b netlink.Link) bool { return a.Attrs().Index == b.Attrs().Index }
	for _, addr := range addrs {
		i := slices.IndexFunc(groups, func(group []netip.Addr) bool { return slices.EqualFunc(held[group[0]], held[addr], isSame) })
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], addr)
	}
	return groups
}

// checkSources takes some of an entry's addresses, which have the same holders.
func (e *exam) checkSources(entry policy.SNAT, m member, addrs []netip.Addr, holders []netlink.Link) (warned bool) {
	if holders == nil {
		// A pool's prefix may be the node's by a local route.
		addrs = slices.DeleteFunc(slices.Clone(addrs), links.IsLocal)
	}
	trouble := troubleWith(entry, m, holders)
	if trouble == "" || len(addrs) == 0 {
		return false
	}
	remedy := e.edit(m.record.Network, entry.Origin)
	if entry.Layer == policy.RequestLayer {
		trouble, remedy = trouble+". The container at "+m.addr.String()+" asked for it", e.traceFrom(m.addr)
	}
	e.add(Warning, snatCheck, fmt.Sprintf("network %s sends from %s, %s", m.record.Network, policy.Pool{Addresses: addrs}, trouble), remedy)
	return true
}

func troubleWith(entry policy.SNAT, m member, holders []netlink.Link) string {
	if holders == nil {
		return "which this node lacks; unless it is routed here, no reply comes. Give the node that address, or name another"
	}
	var names []string
	for _, link := range holders {
		// An address on one of these is there to be routed to, by any link.
		if link.Attrs().Name == "lo" || link.Type() == "dummy" {
			return ""
		}
		names = append(names, link.Attrs().Name)
	}
	samples := []netip.Addr{trace.Anywhere(m.addr)}
	if len(entry.Destinations) > 0 {
		const mostLookups = 32
		samples = nil
		for _, prefix := range entry.Destinations[:min(len(entry.Destinations), mostLookups)] {
			samples = append(samples, prefix.Addr())
		}
	}
	for _, to := range samples {
		if out := cmp.Or(entry.Interface, explain.OutInterface(m.addr, to)); out != "" && !slices.Contains(names, out) {
			return fmt.Sprintf("which is on %s, but its connections to %s leave by %s; \"to\" alone does not choose the route. Give the entry \"interface\": \"%[1]s\", or name an address of %[3]s", names[0], to, out)
		}
	}
	return ""
}

func addressesOfNode() (map[netip.Addr][]netlink.Link, error) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	held := map[netip.Addr][]netlink.Link{}
	for _, a := range all {
		addr, _ := netipx.FromStdIP(a.IP)
		if link, err := netlink.LinkByIndex(a.LinkIndex); err == nil {
			held[addr] = append(held[addr], link)
		}
	}
	return held, err
}
