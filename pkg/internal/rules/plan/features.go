package plan

import (
	"slices"

	"ip-masq/pkg/policy"
)

// Feature is a kind of rule that only some policies need, and for which a kernel
// may lack the module.
type Feature int

const (
	// Chance is a rule that matches at random.
	Chance Feature = iota
	// SCTPPorts is a match on SCTP's ports.
	SCTPPorts
	// FixedSource is the action SNAT.
	FixedSource
	// IPsec is the match of that name. No setting asks for it, and rules do without where it is missing.
	IPsec
	// StickyPool is a Pool, and Rotation a rule that has Every.
	StickyPool
	Rotation
)

// Setting says what asks for the feature, in the user's terms.
func (f Feature) Setting() string {
	return [...]string{
		Chance: "toPorts with several ranges", SCTPPorts: "snat with SCTP ports", FixedSource: "snat",
		StickyPool: "snat with a pool", Rotation: "snat with sticky: false",
	}[f]
}

// translates reports whether a policy may give any flow another source.
func translates(p *policy.Policy) bool {
	applies := func(entry policy.SNAT) bool { return p.Served || !entry.Everywhere() }
	return p.Masquerade || len(p.Request.Masquerade)+len(p.Workload.Masquerade)+len(p.Network.Masquerade) > 0 || slices.ContainsFunc(p.SNAT, applies)
}

// Features lists those that a policy's programs use.
func Features(p *policy.Policy) []Feature {
	var used []Feature
	if !translates(p) {
		return nil
	}
	if len(p.ToPorts) > 1 {
		used = append(used, Chance)
	}
	if slices.ContainsFunc(p.SNAT, func(s policy.SNAT) bool { return s.Protocol == policy.SCTP && len(s.Ports) > 0 }) {
		used = append(used, SCTPPorts)
	}
	if len(p.SNAT) > 0 {
		used = append(used, FixedSource)
	}
	return append(used, poolFeatures(p.SNAT)...)
}
