package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

// checkSNAT finds the fixed source addresses whose replies may not come back.
func (e *exam) checkSNAT() {
	const check = "snat"
	held, err := addressesOfNode()
	if err != nil {
		e.add(OK, check, "not checked: "+err.Error(), "")
		return
	}
	said := map[netip.Addr]bool{}
	for _, m := range e.members {
		for _, entry := range m.policy.SNAT {
			if !entry.To.IsValid() || !entry.Concerns(m.addr) || said[entry.To] {
				continue
			}
			trouble := troubleWith(entry, m, held[entry.To])
			if trouble == "" {
				continue
			}
			said[entry.To] = true
			remedy := e.edit(m.record.Network, entry.Origin)
			if entry.Layer == policy.RequestLayer {
				trouble, remedy = trouble+". The container at "+m.addr.String()+" asked for it", e.traceFrom(m.addr)
			}
			e.add(Warning, check, fmt.Sprintf("network %s sends from %s, %s", m.record.Network, entry.To, trouble), remedy)
		}
	}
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
			return fmt.Sprintf("which is on %s, but its connections to %s leave by %s; to alone does not choose the route. Give the entry \"interface\": \"%[1]s\", or name an address of %[3]s", names[0], to, out)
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
