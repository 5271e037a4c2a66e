package doctor

import (
	"fmt"
	"net/netip"

	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// checkAccepts finds an ACCEPT that is meant to spare a range from NAT, and ends only its own table.
func (e *exam) checkAccepts() {
	const check = "accept"
	said, ipsec := map[string]bool{}, links.ReadIPsec()
	for _, base := range e.chainsAt(backend.SourceNAT) {
		for _, m := range e.members {
			for _, destination := range acceptedFrom(m.sender, base) {
				id := m.record.Network + " " + destination.String()
				if said[id] || !m.overrides(base, destination, ipsec) {
					continue
				}
				said[id] = true
				file := "exempt-" + names.Hash([]byte(destination.String()), 6) + ".yaml"
				e.add(Warning, check, fmt.Sprintf("an ACCEPT (%s) spares %s from NAT, but network %s masquerades it all the same; exempt it here too",
					base.Where, destination, m.record.Network), e.writePolicy(m.record.Network, file, fmt.Sprintf("nonMasqueradeCIDRs: [%q]", destination)))
			}
		}
	}
}

// acceptedFrom returns the destinations that a chain's ACCEPT rules name.
func acceptedFrom(s sender, base backend.BaseChain) (destinations []netip.Prefix) {
	for _, h := range s.reach(base) {
		if h.rule().Effect != backend.Accepts || !h.isUnderstood() || h.author(base) == bridgeName {
			continue
		}
		var narrowest netip.Prefix
		for _, rule := range h {
			if rule.Destination.Bits() > narrowest.Bits() {
				narrowest = rule.Destination
			}
		}
		if narrowest.IsValid() {
			destinations = append(destinations, narrowest)
		}
	}
	return destinations
}

// overrides reports whether the plain masquerade undoes an ACCEPT. What a list
// or an snat entry asks for is meant.
func (m member) overrides(base backend.BaseChain, destination netip.Prefix, ipsec links.IPsec) bool {
	if destination.Addr().Is4() != m.addr.Is4() {
		return false
	}
	flow := policy.Flow{Source: m.addr, Destination: netipx.PrefixLastIP(destination), Protocol: policy.TCP}
	flow.IPsec = ipsec.Covers(flow)
	d := m.policy.Decide(m.record.Subject(), flow)
	stopped := d.Late && base.RuleSet == backend.RuleSetOf(m.record.Backend, plan.FamilyOf(m.addr))
	return d.Verdict == policy.Masquerade && d.Layer == "" && !stopped
}
