// Package egress describes the ways out of a node that snat's gateway and
// interface ask for. It is pure: the kernel's side is behind backend.Paths.
package egress

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// The defaults of gatewayPort and gatewayMark.
const (
	DefaultPort      = 8479
	DefaultMask Mask = 0x103f
)

// Settings is what a network's configuration says of gateways.
type Settings struct {
	Gateways []Gateway
	Port     uint16
	Mask     Mask
	// Room is the most Nodes that each gateway with a Selector and no floating address can have.
	Room int
}

// Gateway is one entry of gateways: a group of nodes that stand in for each other.
type Gateway struct {
	Name  string
	From  []netip.Prefix
	Nodes []Node
	// Floating is the address that moves between the nodes: IPv4, and perhaps IPv6.
	Floating []netip.Addr
	// Selector is the nodeSelector by which the cluster gives Nodes, or "".
	Selector string
	Check    netip.AddrPort
	Origin   policy.Origin
	// FromNodes is set if from has kubernetes-nodes.
	FromNodes bool

	// The rest is set only in Filled settings. OwnAsNode holds this node's addresses among kubernetes-nodes.
	ID        string
	OwnAsNode []netip.Addr
}

// Node is one node of a Gateway.
type Node struct {
	Address netip.Addr `json:"address"`
	// To is in order, so IPv4 comes first. Several addresses of one family are a pool.
	To []netip.Addr `json:"to,omitempty"`
	// Rotates is set by sticky: false.
	Rotates bool `json:"rotates,omitempty"`
	// Cordoned is set for a selected Node that is to take new connections only if no other answers.
	Cordoned bool `json:"cordoned,omitempty"`
}

// Gateway returns the gateway of that name, or nil.
func (s *Settings) Gateway(name string) *Gateway {
	if i := slices.IndexFunc(s.Gateways, func(g Gateway) bool { return g.Name == name }); i >= 0 {
		return &s.Gateways[i]
	}
	return nil
}

// Admits reports whether a node with this address may use the gateway.
func (g *Gateway) Admits(addr netip.Addr) bool {
	isSender := slices.Contains(g.OwnAsNode, addr) || slices.ContainsFunc(g.senders(), func(p netip.Prefix) bool { return p.Contains(addr) })
	return isSender && !slices.Contains(g.Floating, addr)
}

// VNI names the tunnel to one of the gateway's nodes. Both ends work it out for
// themselves, so the recipe must stay the same across releases. A pool's addresses are
// no part of it, so that connections outlast an edit of them.
func (g *Gateway) VNI(n Node) uint32 {
	var to []string
	for _, f := range plan.Families() {
		if pool := n.Pool(f); pool.IsPlural() {
			to = append(to, fmt.Sprint("pool", f))
		} else if len(pool.Addresses) == 1 {
			to = append(to, pool.Addresses[0].String())
		}
	}
	sum := sha256.Sum256(fmt.Append(nil, g.Name, " ", n.Address, to))
	vni := binary.BigEndian.Uint32(sum[:])%topVNIBit | topVNIBit // other programs take low numbers
	if g.Floats() {
		vni &^= twinVNIBit
	}
	return vni
}

// Pool returns the node's fixed addresses of a family, be they several, one or none.
func (n Node) Pool(f plan.Family) policy.Pool {
	addrs := slices.DeleteFunc(slices.Clone(n.To), func(addr netip.Addr) bool { return plan.FamilyOf(addr) != f })
	return policy.Pool{Addresses: addrs, Rotates: n.Rotates && len(addrs) > 1}
}

// String is part of a path's ID, and so must stay as it is for a node that does not rotate.
func (n Node) String() string {
	if n.Rotates {
		return fmt.Sprintf("{%v %v rotates}", n.Address, n.To)
	}
	return fmt.Sprintf("{%v %v}", n.Address, n.To)
}

// Source returns the node's first fixed address of a family, which is zero if it
// masquerades, and whether it serves that family at all.
func (n Node) Source(f plan.Family) (to netip.Addr, served bool) {
	if i := slices.IndexFunc(n.To, func(addr netip.Addr) bool { return plan.FamilyOf(addr) == f }); i >= 0 {
		return n.To[i], true
	}
	return netip.Addr{}, len(n.To) == 0
}
