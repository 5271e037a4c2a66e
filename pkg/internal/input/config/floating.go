package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/egress"
)

const keyFloating = "floating"

func (r *reader) readFloating(f field, g *egress.Gateway) error {
	err := r.eachWord(f, func(_ field, word string) error {
		addr, err := parseSourceAddress(word)
		switch {
		case err != nil || !addr.IsGlobalUnicast():
			return errors.New("use one unicast address, such as 10.2.1.100")
		case slices.ContainsFunc(g.Floating, func(other netip.Addr) bool { return other.Is4() == addr.Is4() }):
			return errors.New("give one IPv4 address, and at most one IPv6 address")
		}
		g.Floating = append(g.Floating, addr)
		return nil
	})
	slices.SortFunc(g.Floating, netip.Addr.Compare)
	if err == nil && (!g.Floats() || g.Floating[0].Is6()) {
		return invalid(r.At(f.keyNode), f.key+" has no IPv4 address", "give the one that moves between the nodes, as in floating: 10.2.1.100; senders tunnel to it")
	}
	return err
}

// checkFloating finds a floating address that stands for something else too.
func checkFloating(gateways []egress.Gateway) error {
	uses := map[netip.Addr]string{}
	for _, g := range gateways {
		for _, n := range g.Nodes {
			if g.Floats() && len(n.To) > 0 {
				return invalid(g.Origin, fmt.Sprintf("the node %s of the gateway %s has a \"to\", but the gateway has a floating address", n.Address, quote(g.Name)),
					"leave \"to\" out: the far end sees the floating address")
			}
			for _, addr := range append([]netip.Addr{n.Address}, n.To...) {
				uses[addr] = fmt.Sprintf("an address of the node %s of the gateway %s", n.Address, quote(g.Name))
			}
		}
	}
	for _, g := range gateways {
		for _, addr := range g.Floating {
			if use, taken := uses[addr]; taken {
				return invalid(g.Origin, fmt.Sprintf("floating %s of the gateway %s is also %s", addr, quote(g.Name), use),
					"use a spare address, which no node has of its own")
			}
			uses[addr] = "that of the gateway " + quote(g.Name)
		}
	}
	return nil
}
