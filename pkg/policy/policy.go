// Package policy decides which source address a container's new connection
// shows. It is pure: no files, no kernel. The back ends are tested against it.
package policy

import (
	"cmp"
	"net/netip"
	"slices"
)

// Policy is everything that decides the flows of one container.
type Policy struct {
	Request, Workload, Network Lists

	// Masquerade is the verdict for flows that match no list; false yields.
	Masquerade bool
	// MasqueradeOrigin is where Masquerade was set; zero for the default.
	MasqueradeOrigin Origin
	// Auto is set by masquerade: auto. Masquerade is then the opposite of Served.
	Auto bool
	// Served leaves all that no list or snat entry names to another program, which masquerades the network.
	Served bool
	// Pods holds the cluster's pod ranges, where they are part of the built-in layer.
	Pods              []Range
	MasqLinkLocal     bool
	MasqLinkLocalIPv6 bool
	EnableIPv6        bool
	RandomFully       Random
	ToPorts           []PortRange
	// SNAT is searched in order: the request's, the workload's, the network's.
	SNAT []SNAT
	// NamesOf, unless nil, returns the host names by which the container knows an address.
	NamesOf func(netip.Addr) []string `json:"-"`
	// Fleet holds the gateways' addresses, and the cluster's nodes' where those are known.
	// Only an entry that names them among its destinations sends them by a gateway or an uplink.
	Fleet []Range
	// Interfaces holds masqueradeInterfaces: names, or prefixes ending in "*".
	Interfaces  []string
	DropInvalid bool
	YieldMark   uint32
}

// Default returns the policy of a network with no settings.
func Default() Policy {
	const kubeProxyMark, portmapMark = 0x4000, 0x2000
	return Policy{Masquerade: true, EnableIPv6: true, DropInvalid: true, YieldMark: kubeProxyMark | portmapMark}
}

// Lists is one layer's nonMasqueradeCIDRs and masqueradeCIDRs.
type Lists struct {
	Keep, Masquerade []Range
}

// Range is a masked prefix and the place where it was written.
type Range struct {
	Prefix netip.Prefix
	Origin Origin
}

// Origin is a place in the configuration. Line is 0 where it is not known.
type Origin struct {
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitempty"`
}

// Layer names a source of lists. A higher layer overrules a lower one.
type Layer string

// The layers, highest first.
const (
	RequestLayer  Layer = "request"
	WorkloadLayer Layer = "workload"
	NetworkLayer  Layer = "network"
	BuiltInLayer  Layer = "built-in"
)

// Covers reports whether l is other, or a higher layer. No layer counts as the network's.
func (l Layer) Covers(other Layer) bool {
	order := []Layer{BuiltInLayer, NetworkLayer, WorkloadLayer, RequestLayer}
	return slices.Index(order, cmp.Or(l, NetworkLayer)) >= slices.Index(order, other)
}

// Random is the randomFully setting.
type Random uint8

const (
	// RandomIfSupported is the default.
	RandomIfSupported Random = iota
	// RandomOn is an explicit true.
	RandomOn
	// RandomOff is an explicit false.
	RandomOff
	// RandomOffByDefault is the wrapper's default, which nobody asked for.
	RandomOffByDefault
)

// Explicit reports whether the user set randomFully.
func (r Random) Explicit() bool { return r == RandomOn || r == RandomOff }

// Protocol is an IP protocol number. In an SNAT entry, 0 matches any.
type Protocol uint8

// The protocols that have ports.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// PortRange holds the ports from First to Last, both included.
type PortRange struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last"`
}

// SNAT gives matching flows a fixed source address: To, or that of a Gateway or an Interface.
// Empty fields match all.
type SNAT struct {
	To           netip.Addr     `json:"to"`
	Destinations []netip.Prefix `json:"destinations,omitempty"`
	Protocol     Protocol       `json:"protocol,omitempty"`
	Ports        []PortRange    `json:"ports,omitempty"`
	Layer        Layer          `json:"layer,omitempty"`
	Origin       Origin         `json:"origin,omitzero"`
	// Gateway names the group of nodes by which the flows leave, in both families.
	Gateway string `json:"gateway,omitempty"`
	// Interface names the uplink by which the flows leave. Without To they
	// take its current address, in both families.
	Interface string `json:"interface,omitempty"`
	// Hosts adds to Destinations each address that the container has learnt for one of them.
	Hosts Hosts `json:"hosts,omitempty"`
	// Pool is set if the flows share several addresses. To is then the first of them.
	Pool Pool `json:"pool,omitzero"`
}

// Sources returns the entry's addresses, be they several, one or none.
func (s SNAT) Sources() Pool {
	if s.To.IsValid() && !s.Pool.IsPlural() {
		return Pool{Addresses: []netip.Addr{s.To}}
	}
	return s.Pool
}

// Diverts reports whether the entry chooses its flows' way out.
func (s SNAT) Diverts() bool { return s.Gateway != "" || s.Interface != "" }

// Concerns reports whether the entry applies in the family of an address.
func (s SNAT) Concerns(addr netip.Addr) bool { return !s.To.IsValid() || s.To.Is4() == addr.Is4() }
