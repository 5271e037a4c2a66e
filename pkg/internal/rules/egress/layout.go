package egress

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

const (
	// DevicePrefix and a slot make a tunnel's name. Calico and Cilium take a link for the
	// node's own unless its name starts with cni.
	DevicePrefix = "cnimasq"
	// FormerDevicePrefix is release 0.2.0's. Those devices are only ever deleted.
	FormerDevicePrefix = "ipmasq"
)

// Layout is all that one node needs for its ways out. The boot's state keeps it,
// so that the slots stay and the usual ADD has only to compare.
type Layout struct {
	Port uint16 `json:"port"`
	Mask Mask   `json:"mask"`
	// Network is the one whose port and mask those are.
	Network string `json:"network"`
	// Revisions names the stored policies that it was made from.
	Revisions []string `json:"revisions"`
	// IPv6 is set unless the node has turned that off.
	IPv6 bool `json:"ipv6,omitempty"`
	// Labels is set unless release 0.2.0 made the layout, and Inherits while its connections last.
	Labels   bool `json:"labels,omitempty"`
	Inherits bool `json:"inherits,omitempty"`

	Groups  []Group  `json:"groups,omitempty"`
	Tunnels []Tunnel `json:"tunnels,omitempty"`
	Uplinks []Uplink `json:"uplinks,omitempty"`
	// SecondLinks holds the node's fixed addresses that must leave by one of the Uplinks.
	SecondLinks  []SecondLink `json:"secondLinks,omitempty"`
	KillSwitches []KillSwitch `json:"killSwitches,omitempty"`
	// Away holds those of Addresses that the node lacks, and still counts as its own.
	Away []Absence `json:"away,omitempty"`
	// Ends holds every address at which a tunnel may end, on any node.
	Ends []netip.Prefix `json:"ends,omitempty"`
	// Containers holds the ranges of the node's containers, if it serves a tunnel.
	Containers []netip.Prefix `json:"containers,omitempty"`
	// NamesCluster is set if what a tunnel admits goes by the cluster's ranges, and RangesID says which.
	NamesCluster bool   `json:"namesCluster,omitempty"`
	RangesID     string `json:"rangesID,omitempty"`
	// Nodes is set if a gateway's from has kubernetes-nodes, which are then ends too.
	Nodes      *ClusterNodes `json:"nodes,omitempty"`
	Selections []Selection   `json:"selections,omitempty"`
}

// Group is a gateway as the node's own containers use it.
type Group struct {
	Slot Slot   `json:"slot"`
	ID   string `json:"id"`
	Name string `json:"name"`
	// Own holds those of its nodes that this node is.
	Own []Node `json:"own,omitempty"`
	// Tunnels holds the VNIs of those that lead to the others.
	Tunnels []uint32 `json:"tunnels,omitempty"`
	// Ports is the toPorts of the flows that leave from this node.
	Ports []policy.PortRange `json:"ports,omitempty"`
	// Floating is the gateway's, and Candidate the address by which this node may hold that.
	Floating  []netip.Addr `json:"floating,omitempty"`
	Candidate netip.Addr   `json:"candidate,omitzero"`
}

// Tunnel is one VXLAN device: to a gateway's node, or on it.
type Tunnel struct {
	Slot    Slot   `json:"slot"`
	VNI     uint32 `json:"vni"`
	Gateway string `json:"gateway"`
	Node    Node   `json:"node"`
	// Local is this node's end.
	Local netip.Addr `json:"local"`
	MTU   int        `json:"mtu"`
	// Floats is set if Node stands for whichever holds a floating address.
	Floats bool `json:"floats,omitempty"`
	// Ports is the toPorts, at the end that chooses a flow's port.
	Ports []policy.PortRange `json:"ports,omitempty"`

	// The rest is for a tunnel that this node serves.
	From      []netip.Prefix `json:"from,omitempty"`
	FromNodes bool           `json:"fromNodes,omitempty"`
	Check     netip.AddrPort `json:"check,omitzero"`
	// Shared holds the fixed addresses that another node has too, and which a cloud moves.
	Shared []netip.Addr `json:"shared,omitempty"`
	// Candidate is the address by which this node may hold the floating one, and Elected the gateway's Selector if it floats.
	Candidate netip.Addr `json:"candidate,omitzero"`
	Elected   string     `json:"elected,omitempty"`
	// Revisions names the stored policies that say what it admits.
	Revisions []string `json:"revisions,omitempty"`
}

// SecondLink is a gateway's fixed address on a link that is not the node's usual way out.
type SecondLink struct {
	To        netip.Addr `json:"to"`
	Interface string     `json:"interface"`
}

// Absence is an address that a sync has found away.
type Absence struct {
	Address netip.Addr `json:"address"`
	// Until is when the node gives up the part that goes with it.
	Until time.Time `json:"until"`
}

// Uplink is an interface that an snat entry names, or a second link.
type Uplink struct {
	Slot      Slot   `json:"slot"`
	Interface string `json:"interface"`
}

// Families lists those that the node has.
func (l *Layout) Families() []plan.Family {
	if l.IPv6 {
		return plan.Families()
	}
	return []plan.Family{plan.IPv4}
}

// Equal compares two layouts as they are stored. Either may be nil.
func (l *Layout) Equal(other *Layout) bool {
	a, _ := json.Marshal(l) // addresses, numbers and names always encode
	b, _ := json.Marshal(other)
	return bytes.Equal(a, b)
}

// Slots lists those in use. l may be nil.
func (l *Layout) Slots() (slots []Slot) {
	for _, slot := range l.slotsByID() {
		slots = append(slots, slot)
	}
	slices.Sort(slots)
	return slots
}

// Addresses lists those of the node that the layout relies on. l may be nil.
func (l *Layout) Addresses() (own []netip.Addr) {
	if l == nil {
		return nil
	}
	for _, t := range l.Tunnels {
		own = append(own, cmp.Or(t.Candidate, t.Local))
	}
	for _, g := range l.Groups {
		for _, n := range g.Own {
			own = append(own, n.Address)
		}
		if g.Candidate.IsValid() {
			own = append(own, g.Candidate)
		}
	}
	return own
}

// Served lists the tunnels of which this node is the gateway, or stands by to be.
func (l *Layout) Served() []Tunnel {
	return slices.DeleteFunc(slices.Clone(l.Tunnels), func(t Tunnel) bool { return !t.IsServed() })
}

// Exits lists the tunnels among which a group's flows of a family are spread.
func (l *Layout) Exits(g Group, f plan.Family) []Tunnel {
	if _, own := g.OwnSource(f); own {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(l.Tunnels), func(t Tunnel) bool {
		return t.IsServed() || !slices.Contains(g.Tunnels, t.VNI) || !l.Carries(t, f)
	})
}

// UplinkFor returns the second link that holds a fixed address, if it is on one.
func (l *Layout) UplinkFor(to netip.Addr) (u Uplink, found bool) {
	for _, second := range l.SecondLinks {
		i := slices.IndexFunc(l.Uplinks, func(u Uplink) bool { return u.Interface == second.Interface })
		if second.To == to && i >= 0 {
			return l.Uplinks[i], true
		}
	}
	return Uplink{}, false
}

// Carries reports whether a family goes through a tunnel.
func (l *Layout) Carries(t Tunnel, f plan.Family) bool {
	_, served := t.Node.Source(f)
	return served && slices.Contains(l.Families(), f)
}

// Reaches reports whether the layout has a way out for an snat entry. l may be nil.
func (l *Layout) Reaches(s *Settings, entry policy.SNAT) bool {
	id := pathID(s, entry)
	refuses := func(g Group) bool {
		return g.ID == id && !g.Candidate.IsValid() && len(g.Own)+len(l.Exits(g, plan.IPv4))+len(l.Exits(g, plan.IPv6)) == 0
	}
	// The cluster may give a gateway its way out at any time.
	return l.slotsByID()[id] != 0 && (s.Gateway(entry.Gateway).GoesByCluster() || !slices.ContainsFunc(l.Groups, refuses))
}

// PathOf returns an snat entry's path. Where the layout, which may be nil, lacks
// that, the slot is the one that it would most likely get.
func (l *Layout) PathOf(s *Settings, entry policy.SNAT) plan.Path {
	id := pathID(s, entry)
	if slot := l.slotsByID()[id]; slot != 0 {
		return plan.Path{ID: id, Slot: uint8(slot), Mark: l.Mask.Mark(slot)}
	}
	slot := s.Mask.preferred(id)
	return plan.Path{ID: id, Slot: uint8(slot), Mark: s.Mask.Mark(slot)}
}

// OwnSource is Node.Source for the node itself, if it is one of the group's.
func (g Group) OwnSource(f plan.Family) (to netip.Addr, served bool) {
	for _, n := range g.Own {
		if to, served = n.Source(f); served {
			break
		}
	}
	return to, served
}

// IsServed reports whether this node is the tunnel's gateway.
func (t Tunnel) IsServed() bool { return t.Local == t.Node.Address }

// Device returns the device's name.
func (t Tunnel) Device() string { return DevicePrefix + strconv.Itoa(int(t.Slot)) }

// NextHop returns the neighbour that stands for the far end, and has a fixed MAC. A sender
// cannot use GatewayEnd, which it never lets the kernel resolve.
func (t Tunnel) NextHop(f plan.Family) netip.Addr {
	switch {
	case t.IsServed():
		return t.AnySender(f)
	case f == plan.IPv6:
		return netip.MustParseAddr("fe80::3")
	}
	return netip.MustParseAddr("253.0.0.1")
}

// What follows is the same at both ends of a tunnel, and so in every release.

// MACOf returns the tunnel MAC of the node that has an address. A gateway finds
// its way back by that.
func MACOf(node netip.Addr) [6]byte { return [6]byte(append([]byte{0x02, 0x69}, node.AsSlice()...)) }

// GatewayEnd returns the address that senders probe.
func (t Tunnel) GatewayEnd(f plan.Family) netip.Addr {
	if f == plan.IPv6 {
		return netip.MustParseAddr("fe80::1")
	}
	// 254.0.0.0/8 is routed nowhere, and has a pair of addresses for each VNI.
	const reserved, hostBits = 254 << 24, 1<<24 - 1
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, reserved|t.VNI<<1&hostBits)))
}

// AnySender returns the next hop that stands for all senders on a gateway.
func (t Tunnel) AnySender(f plan.Family) netip.Addr { return t.GatewayEnd(f).Next() }

// LinkAddress returns this node's address on the device.
func (t Tunnel) LinkAddress(f plan.Family) netip.Prefix {
	addr, bits := t.AnySender(f), 31
	if f == plan.IPv6 {
		addr, bits = endingIn(addr, t.Local), 64
	}
	if t.IsServed() {
		addr = t.GatewayEnd(f)
	}
	return netip.PrefixFrom(addr, bits)
}

// AllSenders6 holds the Senders6 of every tunnel. A flow keeps its source when it moves to another.
func AllSenders6() netip.Prefix { return netip.MustParsePrefix("fd69:706d:6173::/64") }

// Senders6 returns the range from which senders take their IPv6 source in the tunnel.
func (t Tunnel) Senders6() netip.Prefix {
	addr := AllSenders6().Addr().As16()
	binary.BigEndian.PutUint32(addr[8:], t.VNI)
	return netip.PrefixFrom(netip.AddrFrom16(addr), 96)
}

// InnerSource returns the source that a sender gives its containers' packets.
func (t Tunnel) InnerSource(f plan.Family) netip.Addr {
	if f == plan.IPv6 {
		return endingIn(t.Senders6().Addr(), t.Local)
	}
	return t.Local
}

// SenderOf undoes InnerSource.
func SenderOf(inner netip.Addr) netip.Addr {
	whole := inner.As16()
	return netip.AddrFrom4([4]byte(whole[12:]))
}

func endingIn(start, node netip.Addr) netip.Addr {
	return netip.AddrFrom16([16]byte(append(start.AsSlice()[:12], node.AsSlice()...)))
}
