package doctor

import (
	"fmt"
	"slices"
	"strings"

	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const filterCheck = "filter"

// outing is a trace of a container's connection to the world at large.
type outing struct {
	member
	traced
}

// goOut traces from a few containers of each subnet: the oldest two, and the newest.
func (e *exam) goOut() (bySubnet [][]outing) {
	var all []outing
	for _, first := range onePerSubnet(e.members) {
		peers := slices.DeleteFunc(slices.Clone(e.members), func(m member) bool { return m.subnet != first.subnet || !m.goesDirectly() })
		slices.SortStableFunc(peers, func(a, b member) int { return a.record.Added.Compare(b.record.Added) })
		if len(peers) > 3 {
			peers = slices.Delete(peers, 2, len(peers)-1)
		}
		for _, m := range peers {
			all = append(all, outing{member: m})
		}
	}
	sideBySide(len(all), func(i int) {
		m := all[i].member
		all[i].traced = e.roundTrip(m, m.flowTo(trace.Anywhere(m.addr)))
	})
	for i, o := range all {
		if i == 0 || o.subnet != all[i-1].subnet {
			bySubnet = append(bySubnet, nil)
		}
		bySubnet[len(bySubnet)-1] = append(bySubnet[len(bySubnet)-1], o)
	}
	return bySubnet
}

// goesDirectly is false too on a node with no default route, which may be meant.
func (m member) goesDirectly() bool {
	d := m.decide(trace.Anywhere(m.addr), 0)
	return d.Verdict != policy.Gateway && d.Interface == "" && m.wayOut(trace.Anywhere(m.addr)) != ""
}

// checkFilters finds a rule that lets no connection out.
func (e *exam) checkFilters() {
	for _, outings := range e.outings {
		dropped := slices.DeleteFunc(slices.Clone(outings), func(o outing) bool {
			return o.loss == nil || o.loss.OfReply || o.loss.Cause != trace.Filtered || o.loss.IsOurs()
		})
		if len(dropped) == 0 {
			continue
		}
		o := dropped[0]
		message := fmt.Sprintf("a trace from %s to %s %s", o.addr, trace.Anywhere(o.addr), o.loss)
		switch rule := o.loss.Rule(); {
		case rule != nil && rule.Source.IsSingleIP():
			e.add(Warning, filterCheck, message+", which may be meant", e.traceFrom(o.addr))
		case len(dropped) < len(outings):
			e.add(OK, filterCheck, message+"; other containers there get out", "")
		default:
			e.addToLike(o.loss.String(), filterCheck, message+"; unless that is meant, accept the containers' traffic",
				admit(o.loss, allowance{source: o.subnet}, allowance{destination: o.subnet, replies: true, published: true}))
		}
	}
	e.conclude(filterCheck, "no rule drops a trace to the world at large", func(o outing) error { return o.err })
}

// addToLike adds a warning, or only its remedy to an earlier one of the same cause.
func (e *exam) addToLike(cause, check, message, remedy string) {
	i := slices.IndexFunc(e.findings, func(f Finding) bool { return f.Level == Warning && f.Check == check && f.cause == cause })
	if i < 0 {
		e.findings = append(e.findings, Finding{Level: Warning, Check: check, Message: message, Remedy: remedy, cause: cause})
		return
	}
	e.findings[i].Remedy = joinLines(strings.Split(e.findings[i].Remedy+"\n"+remedy, "\n"))
}

// conclude says that the outings went well, unless none could be judged.
func (e *exam) conclude(check, message string, unjudged func(outing) error) {
	all := slices.Concat(e.outings...)
	switch {
	case len(all) == 0:
		message = "not checked: no container has a direct way out"
	case !slices.ContainsFunc(all, func(o outing) bool { return unjudged(o) == nil }):
		message = "not checked: " + unjudged(all[0]).Error()
	}
	e.otherwise(check, message)
}
