package doctor

import (
	"fmt"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/trace"
)

// checkTracking finds the rules that keep containers' packets out of conntrack, and so out of NAT.
func (e *exam) checkTracking() {
	const check = "tracking"
	for _, outings := range e.outings {
		i := slices.IndexFunc(outings, func(o outing) bool { return o.needsTracking() && len(o.untracked()) > 0 })
		if i < 0 {
			continue
		}
		var remedy []string
		for _, j := range outings[i].untracked() {
			remedy = appendNew(remedy, e.stopUntracking(j))
		}
		e.addToLike("NOTRACK", check, fmt.Sprintf("a NOTRACK rule keeps packets of %s out of conntrack, so NAT fails for them; turn that off in the program that made the rule, and then",
			outings[i].addr), strings.Join(remedy, "\n"))
	}
	all := slices.Concat(e.outings...)
	if i := slices.IndexFunc(all, func(o outing) bool { return len(o.untracked()) > 0 }); i >= 0 {
		e.otherwise(check, fmt.Sprintf("a NOTRACK rule keeps packets of %s out of conntrack, but its policy translates none", all[i].addr))
	}
	e.conclude(check, "no NOTRACK rule takes a trace to an outside address", func(o outing) error { return o.err })
}

func (m member) needsTracking() bool {
	return m.policy.Masquerade || m.policy.Served || m.policy.SNAT != nil
}

func (t traced) untracked() (journeys []tracer.Journey) {
	for _, j := range []*tracer.Journey{&t.First, t.Reply} {
		if j != nil && j.NoTrack {
			journeys = append(journeys, *j)
		}
	}
	return journeys
}

// stopUntracking deletes a rule only if all its matches are understood, since it may be meant for a part of the traffic.
func (e *exam) stopUntracking(j tracer.Journey) string {
	var removals []string
	s := sender{addr: j.Source.Addr(), in: trace.LinkName(j.In), to: j.Destination.Addr()}
	for _, base := range e.chainsAt(backend.BeforeConntrack) {
		for _, h := range s.reach(base) {
			if h.rule().Effect == backend.Untracks && h.isNamedBy(j.Untracked, base) && h.isUnderstood() {
				removals = append(removals, h.rule().Remove)
			}
		}
	}
	if removals != nil {
		return strings.Join(removals, "\n")
	}
	w := wall{family: plan.FamilyOf(s.addr)}
	if j.Untracked != nil {
		j.Untracked.ReadText()
		w.Rule, w.table = *j.Untracked, j.Untracked.TableName()
	}
	return w.listing()
}
