// Package plan compiles a policy into chains of simple rules. Both back ends
// render these, so the policy is written once.
//
// A chain's name is a hash of its content. Equal policies therefore share
// kernel objects, and a changed policy never edits a chain that is in use. Only
// the elements of a changing set are edited in place.
package plan

import (
	"encoding/binary"
	"net/netip"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/policy"
)

// Family is an IP version: 4 or 6.
type Family uint8

// The two families.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// Families lists both families.
func Families() []Family { return []Family{IPv4, IPv6} }

// FamilyOf returns an address's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Chain is a list of rules. The first that ends the packet's way wins.
type Chain struct {
	// Role says what the chain is for; Hash says which one it is.
	Role, Hash string
	Family     Family
	Rules      []Rule
}

// Action is what a matching rule does.
type Action uint8

// The actions. Return, Jump and Goto mean what they do in netfilter.
const (
	Return Action = iota
	Jump
	Goto
	Keep
	Masquerade
	SNAT
	Drop
	// Accept ends our part and binds nothing, so a later table may yet translate.
	Accept
	// Divert gives the connection to a Path, and accepts. It passes over a packet that has none.
	Divert
	// Undivert takes it back, and accepts.
	Undivert
	// VouchFor tells the kill switch that the packet's container has its rules.
	VouchFor
)

// Mark is some bits of a packet's mark. The zero value is none of them.
type Mark struct{ Value, Mask uint32 }

// Path is a way out other than the node's routes: by a gateway, or by an uplink.
type Path struct {
	// ID changes with what the path is, where its number on the node may stay.
	ID   string
	Slot uint8
	// Mark is the connection's, for other programs' rules to go by.
	Mark Mark
}

// Rule is a set of matches, all of which must hold, and an action. The zero
// value of a match holds for every packet.
type Rule struct {
	AnyMark uint32
	// Diverted matches a connection that has a Path, and Takes one that has the Path with this Slot.
	Diverted bool
	Takes    uint8
	// ToNode matches the node's own addresses.
	ToNode bool
	To     netip.Prefix
	// ToSet is never combined with another match.
	ToSet  *Set
	DNATed bool
	// IPsec matches what an IPsec policy covers with the source that it has so far.
	IPsec    bool
	Out      string
	Protocol policy.Protocol
	Ports    policy.PortRange
	// The rule matches Chance times in OutOf.
	Chance, OutOf uint32
	// Every makes it match each nth packet that comes to it. It is never combined with another match.
	Every uint32

	Action      Action
	Chain       *Chain
	Source      netip.Addr
	SourcePorts policy.PortRange
	Random      bool
	Path        Path
	// Pool stands in place of Source.
	Pool *Pool
}

const contentHashLen = 12

// appendTo writes all that tells r from another rule.
func (r *Rule) appendTo(b []byte) []byte {
	flag := func(on bool) uint32 {
		if on {
			return 1
		}
		return 0
	}
	for _, n := range []uint32{
		r.AnyMark, flag(r.DNATed), uint32(r.Protocol), uint32(r.Ports.First), uint32(r.Ports.Last), r.Chance, r.OutOf,
		uint32(r.Action), uint32(r.SourcePorts.First), uint32(r.SourcePorts.Last), flag(r.Random),
		flag(r.Diverted), uint32(r.Takes), uint32(r.Path.Slot), r.Path.Mark.Value, r.Path.Mark.Mask, flag(r.ToNode), flag(r.IPsec),
	} {
		b = binary.BigEndian.AppendUint32(b, n)
	}
	b = append(append(b, r.Path.ID...), 0)
	b = append(r.To.AppendTo(b), 0)
	b = append(r.Source.AppendTo(b), 0)
	b = append(append(b, r.Out...), 0)
	if r.ToSet != nil {
		b = append(b, r.ToSet.Hash...)
	}
	b = append(b, 0)
	if r.Chain != nil {
		b = append(b, r.Chain.Hash...)
	}
	if r.Pool != nil {
		b = append(append(b, " pool "...), r.Pool.Hash...)
	}
	if r.Every != 0 {
		b = binary.BigEndian.AppendUint32(append(b, " every "...), r.Every)
	}
	return append(b, 0)
}

func contentHash(network string, content []byte) string {
	return names.NetworkHash(network) + names.Hash(content, contentHashLen)
}
