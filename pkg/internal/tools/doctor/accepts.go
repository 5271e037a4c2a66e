package doctor

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// checkAccepts finds the IPsec pattern: an ACCEPT meant to spare a tunnel's
// traffic from NAT, which ends only its own table.
func (e *exam) checkAccepts() {
	const check = "accept"
	said, tunnels := map[string]bool{}, ipsecDestinations()
	for _, base := range e.chainsAt(backend.SourceNAT) {
		for _, m := range e.members {
			for _, destination := range acceptedFrom(m.sender, base, tunnels) {
				id := m.record.Network + " " + destination.String()
				if said[id] || !m.overrides(base, destination) {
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

// acceptedFrom returns the destinations that a chain's ACCEPT rules name, or leave to IPsec.
func acceptedFrom(s sender, base backend.BaseChain, tunnels []netip.Prefix) (destinations []netip.Prefix) {
	hits, _ := s.walk(base)
	for _, h := range hits {
		if h.rule().Effect != backend.Accepts || h.match == notUnderstood || h.author(base) == bridgeName {
			continue
		}
		var narrowest netip.Prefix
		ipsec := false
		for _, rule := range h.path {
			ipsec = ipsec || rule.IPsec
			for _, t := range rule.Destinations {
				if !t.Negated && t.Prefix.Bits() > narrowest.Bits() {
					narrowest = t.Prefix
				}
			}
		}
		if narrowest.IsValid() {
			destinations = append(destinations, narrowest)
		} else if ipsec {
			destinations = append(destinations, tunnels...)
		}
	}
	return destinations
}

// overrides reports whether the plain masquerade undoes an ACCEPT. What a list
// or an snat entry asks for is meant.
func (m member) overrides(base backend.BaseChain, destination netip.Prefix) bool {
	if destination.Addr().Is4() != m.addr.Is4() {
		return false
	}
	d := m.policy.Decide(m.record.Subject(), policy.Flow{Source: m.addr, Destination: netipx.PrefixLastIP(destination), Protocol: policy.TCP})
	stopped := d.Late && base.RuleSet == backend.RuleSetOf(m.record.Backend, plan.FamilyOf(m.addr))
	return d.Verdict == policy.Masquerade && d.Layer == "" && !stopped
}

func ipsecDestinations() []netip.Prefix {
	policies, _ := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	var destinations []netip.Prefix
	for _, p := range policies {
		if p.Dir == netlink.XFRM_DIR_OUT && p.Dst != nil && len(p.Tmpls) > 0 {
			if prefix, ok := netipx.FromStdIPNet(p.Dst); ok {
				destinations = append(destinations, prefix)
			}
		}
	}
	return destinations
}
