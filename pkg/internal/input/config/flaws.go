package config

import "fmt"

// Flaws returns what validate refuses and doctor reports, though a node takes it: an
// earlier release did, and containers must go on starting after an upgrade.
func (s *Settings) Flaws() (flaws []*Error) {
	for _, flaw := range s.flaws {
		flaws = append(flaws, &flaw)
	}
	for _, g := range s.Egress.Gateways {
		for _, n := range g.Nodes {
			if shared := g.Shared(n); len(shared) > 0 && !g.Check.IsValid() {
				flaws = append(flaws, invalid(g.Origin,
					fmt.Sprintf("the node %s of the gateway %s shares its \"to\" address %s with another node, so the connections by one of them are lost", n.Address, quote(g.Name), shared[0]),
					fmt.Sprintf("for an address that moves between nodes use floating: %s, or where a cloud moves its route add a check", shared[0])))
				break
			}
		}
	}
	return flaws
}
