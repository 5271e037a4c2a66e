package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/policy"
)

// checkTracking finds the rules that keep containers' packets out of conntrack, and so out of NAT.
func (e *exam) checkTracking() {
	const check = "tracking"
	for _, base := range e.chainsAt(backend.BeforeConntrack) {
		removals, certain, doubtful := e.findUntracking(base)
		untranslated := slices.DeleteFunc(onePerSubnet(doubtful), func(m member) bool { return !e.leavesUntranslated(m) })
		switch {
		case certain.IsValid():
			e.add(Warning, check, fmt.Sprintf("a NOTRACK rule (%s) keeps packets of %s out of conntrack, so NAT fails for them; turn that off in the program that made the rule, and then",
				base.Where, certain), strings.Join(removals, "\n"))
		case doubtful == nil:
		case len(untranslated) > 0:
			from := untranslated[0].addr
			e.add(Warning, check, fmt.Sprintf("a NOTRACK rule (%s) has a match that doctor cannot read, and a trace from %s is not masqueraded", base.Where, from), e.traceFrom(from))
		default:
			e.add(OK, check, fmt.Sprintf("not judged: a NOTRACK rule (%s) has a match that doctor cannot read; ip-masq trace shows whether it takes a connection", base.Where), "")
		}
	}
	e.otherwise(check, "no NOTRACK rule keeps a container from being masqueraded")
}

// findUntracking returns a container that a chain untracks, and those that it may.
func (e *exam) findUntracking(base backend.BaseChain) (removals []string, certain netip.Addr, doubtful []member) {
	for _, m := range e.members {
		if !m.policy.Masquerade && !m.policy.Served && m.policy.SNAT == nil {
			continue
		}
		for _, s := range e.trackedFor(m) {
			hits, _ := s.walk(base)
			for _, h := range hits {
				if h.rule().Effect == backend.Untracks && h.isUnderstood() {
					removals, certain = appendNew(removals, h.rule().Remove), m.addr
				} else if h.rule().Effect == backend.Untracks {
					doubtful = append(doubtful, m)
				}
			}
		}
	}
	return removals, certain, doubtful
}

// leavesUntranslated reports whether a trace keeps a source that it should lose.
func (e *exam) leavesUntranslated(m member) bool {
	j := e.probe(m, anywhere(m.addr))
	if j == nil || j.Reached != tracer.Left || j.Source.Addr() != m.addr {
		return false
	}
	verdict := m.decide(anywhere(m.addr), j.Mark).Verdict
	return verdict != policy.Keep && (verdict != policy.Yield || j.Untracked != nil && m.policy.Served)
}
