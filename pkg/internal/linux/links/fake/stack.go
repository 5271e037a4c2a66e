// Package fake is a links.Stack in memory: containers behind veths on one bridge.
package fake

import (
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/links"
)

// The node's bridge.
const (
	BridgeName  = "cni0"
	BridgeIndex = 2
)

// Stack is a node's network stack. The zero value has no container.
type Stack struct {
	// NetNS is the caller's namespace.
	NetNS uint64
	// NoCensus makes it a kernel that cannot look into other namespaces.
	NoCensus bool

	veths   []Veth
	plugged int
}

// Veth is one interface of a container.
type Veth struct {
	Link  links.Link
	Far   links.Namespace
	Addrs []netip.Addr
	// Hidden addresses answer, but are on no link, as a VM's.
	Hidden bool
}

// Plug gives a veth a link that none has had before, and returns that.
func (s *Stack) Plug(v Veth) links.Link {
	s.plugged++
	v.Link = links.Link{Name: fmt.Sprint("veth", s.plugged), Index: uint32(BridgeIndex + s.plugged)}
	s.veths = append(s.veths, v)
	return v.Link
}

// Configure gives a veth its addresses.
func (s *Stack) Configure(link links.Link, hidden bool, addrs ...netip.Addr) {
	v := &s.veths[slices.IndexFunc(s.veths, func(v Veth) bool { return v.Link == link })]
	v.Addrs, v.Hidden = addrs, hidden
}

// Unplug removes a veth and its addresses.
func (s *Stack) Unplug(link links.Link) {
	s.veths = slices.DeleteFunc(s.veths, func(v Veth) bool { return v.Link == link })
}

// Namespace implements links.Stack.
func (s *Stack) Namespace() uint64 { return s.NetNS }

// Gone implements links.Stack.
func (s *Stack) Gone(link links.Link) bool {
	return link != links.Link{} && !slices.ContainsFunc(s.veths, func(v Veth) bool { return v.Link.Index == link.Index })
}

// Census implements links.Stack.
func (s *Stack) Census() links.Census {
	c := links.Census{Veths: map[int]links.Veth{}, Holders: map[netip.Addr][]links.Namespace{}, Bridges: map[string]int{BridgeName: BridgeIndex}}
	if s.NoCensus {
		c.Fault = links.ErrNoCensus
	}
	shows := map[links.Namespace]bool{}
	for _, v := range s.veths {
		for _, addr := range v.Addrs {
			if !v.Hidden && !s.NoCensus && !slices.Contains(c.Holders[addr], v.Far) {
				c.Holders[addr], shows[v.Far] = append(c.Holders[addr], v.Far), true
			}
		}
	}
	for _, v := range s.veths {
		index := int(v.Link.Index)
		c.Veths[index] = links.Veth{Index: index, Name: v.Link.Name, Bridge: BridgeIndex, Far: v.Far, Empty: !shows[v.Far] && !s.NoCensus}
	}
	return c
}

// Direct implements links.Stack.
func (s *Stack) Direct(netip.Addr) int { return BridgeIndex }

// Answering implements links.Stack.
func (s *Stack) Answering(addrs []netip.Addr) map[netip.Addr]bool {
	answering := map[netip.Addr]bool{}
	for _, addr := range addrs {
		answering[addr] = slices.ContainsFunc(s.veths, func(v Veth) bool { return slices.Contains(v.Addrs, addr) })
	}
	return answering
}

// ForgetNeighbour implements links.Stack.
func (s *Stack) ForgetNeighbour(netip.Addr) {}

// Relay implements links.Stack.
func (*Stack) Relay() string { return "" }
