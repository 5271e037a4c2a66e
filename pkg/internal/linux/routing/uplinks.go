package routing

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// Copy fills one of our tables with the routes that the node has by an interface.
type Copy struct {
	Table     uint32
	Interface string
	IPv6      bool
}

// copies takes the main table's routes, and a default route from any other that has one.
func (s socket) copies(c Copy) (copied []route, err error) {
	l, err := s.link(c.Interface)
	if err != nil || l == nil || l.Attrs().Flags&net.FlagUp == 0 {
		return nil, err
	}
	index := l.Attrs().Index
	found, err := s.routes(c.IPv6, 0, putNumber(nil, unix.RTA_OIF, uint32(index)))
	found = slices.DeleteFunc(found, func(r route) bool {
		return r.link != index || isOurTable(r.table) || r.table != unix.RT_TABLE_MAIN && r.to.Bits() > 0 || r.to.Addr().IsLinkLocalUnicast()
	})
	// Of a full Internet table, the link's own subnets and the default must do.
	const most = 1000
	if len(found) > most {
		found = slices.DeleteFunc(found, func(r route) bool { return r.via.IsValid() && r.to.Bits() > 0 })
	}
	elsewhere := func(r route) uint32 { return min(r.table^unix.RT_TABLE_MAIN, 1) }
	slices.SortStableFunc(found, func(a, b route) int {
		return cmp.Or(cmp.Compare(elsewhere(a), elsewhere(b)), cmp.Compare(a.metric, b.metric))
	})
	if l.Attrs().Flags&net.FlagPointToPoint != 0 {
		found = append(found, route{kind: unix.RTN_UNICAST, to: Everywhere(c.IPv6), link: index})
	}
	taken := map[netip.Prefix]bool{}
	for _, r := range found {
		if !taken[r.to] {
			r.table, r.metric = c.Table, wayMetric
			copied, taken[r.to] = append(copied, r), true
		}
	}
	return copied, err
}

// HasDefault reports whether a Copy would give an interface a way to everywhere.
func HasDefault(name string, ipv6 bool) (bool, error) {
	s, err := open()
	if err != nil {
		return false, err
	}
	defer s.Close()
	copied, err := s.copies(Copy{Interface: name, IPv6: ipv6})
	return slices.ContainsFunc(copied, func(r route) bool { return r.to.Bits() == 0 }), err
}

// isUsualWayOut reports whether the main table's best default routes all go by a link.
func isUsualWayOut(link int, ipv6 bool) (bool, error) {
	s, err := open()
	if err != nil {
		return false, err
	}
	defer s.Close()
	found, err := s.routes(ipv6, 0, putNumber(nil, unix.RTA_TABLE, unix.RT_TABLE_MAIN))
	defaults := slices.DeleteFunc(found, func(r route) bool { return r.to.Bits() > 0 })
	if len(defaults) == 0 {
		return false, err
	}
	best := slices.MinFunc(defaults, func(a, b route) int { return cmp.Compare(a.metric, b.metric) })
	return !slices.ContainsFunc(defaults, func(r route) bool { return r.metric == best.metric && r.link != link }), nil
}
