package routing

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Route is a route in one of our tables.
type Route struct {
	Table uint32
	To    netip.Prefix
	Kind  RouteKind
	// Device and Via are for Forward. Via need not be in one of the device's subnets.
	Device string
	Via    netip.Addr
}

// RouteKind says what a route does.
type RouteKind uint8

const (
	// Forward sends by a device.
	Forward RouteKind = unix.RTN_UNICAST
	// Refuse answers with an error what the table's other routes do not take.
	Refuse RouteKind = unix.RTN_PROHIBIT
	// Drop does not answer, so the sender tries again.
	Drop RouteKind = unix.RTN_BLACKHOLE
	// Pass goes on to the next routing rule.
	Pass RouteKind = unix.RTN_THROW
)

// route is one as the kernel has it.
type route struct {
	table, metric uint32
	kind          uint8
	to            netip.Prefix
	link          int
	via           netip.Addr
	onLink        bool
}

const wayMetric, refusalMetric = 1, 2

// Everywhere returns the destination of a default route.
func Everywhere(ipv6 bool) netip.Prefix {
	if ipv6 {
		return netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	}
	return netip.PrefixFrom(netip.IPv4Unspecified(), 0)
}

func (p *pass) resolve(r Route) route {
	if r.Kind != Forward {
		return route{table: r.Table, metric: refusalMetric, kind: uint8(r.Kind), to: r.To}
	}
	return route{table: r.Table, metric: wayMetric, kind: unix.RTN_UNICAST, to: r.To, link: p.links[r.Device], via: r.Via, onLink: r.Via.Is4()}
}

// place returns what tells the route from the others of all tables.
func (r route) place() route { return route{table: r.table, metric: r.metric, to: r.to} }

func (r route) String() string {
	if r.kind == unix.RTN_PROHIBIT {
		return fmt.Sprintf("the route that refuses %s in table %d", r.to, r.table)
	}
	return fmt.Sprintf("the route to %s in table %d", r.to, r.table)
}

func (r route) encode(header unix.RtMsg) ([]byte, attrs) {
	header.Family, header.Dst_len, header.Type = familyOf(r.to.Addr()), uint8(r.to.Bits()), r.kind
	rest := putNumber(putNumber(nil, unix.RTA_TABLE, r.table), unix.RTA_PRIORITY, r.metric).Put(unix.RTA_DST, r.to.Addr().AsSlice())
	if r.link != 0 {
		rest = putNumber(rest, unix.RTA_OIF, uint32(r.link))
	}
	switch {
	case r.via.IsValid() && r.via.Is4() != r.to.Addr().Is4():
		rest = rest.Put(unix.RTA_VIA, append(binary.NativeEndian.AppendUint16(nil, uint16(familyOf(r.via))), r.via.AsSlice()...))
	case r.via.IsValid():
		rest = rest.Put(unix.RTA_GATEWAY, r.via.AsSlice())
	case r.link != 0:
		header.Scope = unix.RT_SCOPE_LINK
	}
	if r.onLink {
		header.Flags = unix.RTNH_F_ONLINK
	}
	return (&nl.RtMsg{RtMsg: header}).Serialize(), rest
}

// decodeRoute returns a route for each way that the listed one has.
func decodeRoute(m []byte) []route {
	header, rest := nl.DeserializeRtMsg(m), attrs(m[unix.SizeofRtMsg:])
	r := route{
		table: number(rest.Get(unix.RTA_TABLE)), metric: number(rest.Get(unix.RTA_PRIORITY)),
		kind: header.Type, to: Everywhere(header.Family == unix.AF_INET6),
	}
	if header.Dst_len > 0 {
		r.to = netip.PrefixFrom(address(rest.Get(unix.RTA_DST)), int(header.Dst_len))
	}
	by := func(link uint32, flags uint8, way attrs) route {
		if r.kind != unix.RTN_UNICAST {
			return r
		}
		one := r
		one.link, one.via, one.onLink = int(link), address(way.Get(unix.RTA_GATEWAY)), flags&unix.RTNH_F_ONLINK != 0
		// A next hop of the other family comes after that family's number.
		if via := way.Get(unix.RTA_VIA); len(via) > 2 {
			one.via = address(via[2:])
		}
		return one
	}
	ways := rest.Get(unix.RTA_MULTIPATH)
	if ways == nil {
		return []route{by(number(rest.Get(unix.RTA_OIF)), uint8(header.Flags), rest)}
	}
	var routes []route
	for len(ways) >= unix.SizeofRtNexthop {
		size := min(max(int(binary.NativeEndian.Uint16(ways)), unix.SizeofRtNexthop), len(ways))
		routes, ways = append(routes, by(number(ways[4:]), ways[2], ways[unix.SizeofRtNexthop:size])), ways[size:]
	}
	return routes
}

// routes lists those of one protocol, or with 0 of any, that pass the kernel's filter.
func (s socket) routes(ipv6 bool, protocol uint8, filter attrs) (routes []route, err error) {
	header := nl.RtMsg{RtMsg: unix.RtMsg{Family: familyOf(Everywhere(ipv6).Addr()), Protocol: protocol}}
	replies, err := s.ask(unix.RTM_GETROUTE, unix.NLM_F_DUMP, header.Serialize(), filter)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	for _, m := range replies {
		// A kernel with no IPv6 answers for all other families.
		if m[0] == header.Family && nl.DeserializeRtMsg(m).Flags&unix.RTM_F_CLONED == 0 {
			routes = append(routes, decodeRoute(m)...)
		}
	}
	return routes, nil
}

func isOurTable(table uint32) bool { return table >= FirstTable && table <= LastTable }

// ourRoutes lists the tables that are wanted, or if the pass is thorough all of ours.
func (p *pass) ourRoutes(wanted []route) (ours []route, err error) {
	type listing struct {
		ipv6  bool
		table uint32
	}
	var listings []listing
	if p.thorough {
		listings = []listing{{ipv6: false}, {ipv6: true}}
	}
	for _, r := range wanted {
		if l := (listing{r.to.Addr().Is6(), r.table}); !p.thorough && !slices.Contains(listings, l) {
			listings = append(listings, l)
		}
	}
	for _, l := range listings {
		found, err := p.socket.routes(l.ipv6, protocol, putNumber(nil, unix.RTA_TABLE, l.table))
		if err != nil {
			return nil, err
		}
		for _, r := range found {
			if isOurTable(r.table) {
				ours = append(ours, r)
			}
		}
	}
	return ours, nil
}

func (p *pass) routes() error {
	var wanted []route
	for _, r := range p.goal.Routes {
		wanted = append(wanted, p.resolve(r))
	}
	for _, c := range p.goal.Copies {
		copied, err := p.socket.copies(c)
		if err != nil {
			return err
		}
		wanted = append(wanted, copied...)
	}
	ours, err := p.ourRoutes(wanted)
	if err != nil {
		return err
	}
	has, places := map[route]bool{}, map[route]bool{}
	for _, got := range ours {
		has[got] = true
	}
	for _, want := range wanted {
		places[want.place()] = true
		if !has[want] {
			header, rest := want.encode(unix.RtMsg{Protocol: protocol})
			p.mend(want.String()+" is missing or changed", func() error { return p.socket.replace(unix.RTM_NEWROUTE, header, rest) })
		}
	}
	for _, got := range ours {
		if !places[got.place()] {
			header, rest := got.place().encode(unix.RtMsg{Scope: unix.RT_SCOPE_NOWHERE})
			p.mend(got.String()+" is left over", func() error { return p.socket.change(unix.RTM_DELROUTE, header, rest) })
		}
	}
	return nil
}
