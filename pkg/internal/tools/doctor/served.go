package doctor

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/policy"
)

// checkAuto says which case of masquerade: auto holds in each network that has it.
func (e *exam) checkAuto() {
	const check = "served"
	for _, n := range e.Networks {
		if n.Current == nil || !n.Current.Settings.Auto() {
			continue
		}
		known := e.Facts(n.Name)
		status := served.Judge(known, n.Current.Settings)
		if known.Trouble != "" && !status.Served {
			e.add(Warning, check, status.Describe(n.Name)+". If another program does masquerade it, set masquerade to false; if none does, to true",
				e.command("sync")+" # tests again")
		} else {
			e.add(OK, check, status.Describe(n.Name), "")
		}
		for _, m := range e.members {
			if entry, takes := m.takesPodTraffic(); takes && m.record.Network == n.Name {
				e.add(Warning, check, fmt.Sprintf("network %s: an snat entry has no destinations and the pods' range is unknown, so it also takes traffic to other nodes' pods; "+
					"give it destinations, or put that range in nonMasqueradeCIDRs", n.Name), e.edit(n.Name, entry.Origin))
				break
			}
		}
	}
}

// takesPodTraffic returns an entry for all destinations, if nothing tells a served
// container's neighbours on other nodes from the rest.
func (m member) takesPodTraffic() (policy.SNAT, bool) {
	p := m.policy
	holdsOwn := func(r policy.Range) bool { return r.Prefix.Contains(m.addr) }
	if !p.Served || slices.ContainsFunc(slices.Concat(p.Pods, p.BuiltInRanges(m.record.Subject()), p.Network.Keep, p.Workload.Keep), holdsOwn) {
		return policy.SNAT{}, false
	}
	for _, entry := range p.SNAT {
		if entry.Everywhere() && entry.Concerns(m.addr) {
			return entry, true
		}
	}
	return policy.SNAT{}, false
}
