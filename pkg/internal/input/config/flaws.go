package config

import "fmt"

// Flaws returns what validate refuses and doctor reports, though a node takes it: an
// earlier release did, and containers must go on starting after an upgrade.
func (s *Settings) Flaws() (flaws []*Error) {
	for _, g := range s.Egress.Gateways {
		for _, n := range g.Nodes {
			if to, other, found := g.SharesTo(n); found && !g.Check.IsValid() {
				flaws = append(flaws, invalid(g.Origin,
					fmt.Sprintf("the nodes %s and %s of the gateway %s both have the to %s, so the connections by the one that lacks it are lost", n.Address, other.Address, quote(g.Name), to),
					fmt.Sprintf("for an address that moves between nodes use floating: %s, or where a cloud moves its route add a check", to)))
				break
			}
		}
	}
	return flaws
}
