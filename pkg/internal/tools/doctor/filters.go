package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const (
	filterCheck  = "filter"
	acceptAdvice = "; unless that is meant, accept the containers' traffic"
)

// outing is a trace of a container's connection to the world at large.
type outing struct {
	member
	flow policy.Flow
	traced
}

// goOut traces from a few containers of each subnet: the oldest two, and the newest.
func (e *exam) goOut() (bySubnet [][]outing) {
	var all []outing
	for _, first := range onePerSubnet(e.members) {
		peers := slices.DeleteFunc(slices.Clone(e.members), func(m member) bool { return m.subnet != first.subnet })
		slices.SortStableFunc(peers, func(a, b member) int { return a.record.Added.Compare(b.record.Added) })
		if len(peers) > 3 {
			peers = slices.Delete(peers, 2, len(peers)-1)
		}
		for _, m := range peers {
			if flow, found := m.directFlow(); found {
				all = append(all, outing{member: m, flow: flow})
			}
		}
	}
	sideBySide(len(all), func(i int) {
		all[i].traced = e.roundTrip(all[i].member, all[i].flow)
	})
	for i, o := range all {
		if i == 0 || o.subnet != all[i-1].subnet {
			bySubnet = append(bySubnet, nil)
		}
		bySubnet[len(bySubnet)-1] = append(bySubnet[len(bySubnet)-1], o)
	}
	return bySubnet
}

// directFlow returns one that no gateway or interface takes. A node may have no default route on purpose.
func (m member) directFlow() (flow policy.Flow, found bool) {
	const http = 80
	flow = m.flowTo(trace.Anywhere(m.addr))
	for _, flow.Port = range []uint16{flow.Port, http} {
		if d := m.policy.Decide(m.record.Subject(), flow); d.Verdict != policy.Gateway && d.Interface == "" {
			return flow, m.wayOut(flow.Destination) != ""
		}
	}
	return flow, false
}

// checkFilters finds a rule that lets no connection out.
func (e *exam) checkFilters() {
	for _, outings := range e.outings {
		dropped := slices.DeleteFunc(slices.Clone(outings), func(o outing) bool {
			return o.loss == nil || o.loss.OfReply || o.loss.Cause != trace.Filtered || o.loss.IsOurs()
		})
		if len(dropped) == 0 {
			e.checkUntraced(outings[0])
			e.checkReversePath(outings[0])
			continue
		}
		o := dropped[0]
		message := o.stopped().Error()
		switch rule := o.loss.Rule(); {
		case rule != nil && rule.Source.IsSingleIP():
			e.add(Warning, filterCheck, message+", which may be meant", e.traceOf(o.flow))
		case slices.ContainsFunc(outings, func(o outing) bool { return o.stopped() == nil }):
			e.add(OK, filterCheck, message+"; other containers there get out", "")
		default:
			e.addToLike(o.loss.String(), filterCheck, message+acceptAdvice, admit(o.loss, o.allowances()...))
		}
	}
	e.conclude(filterCheck, "no rule drops a trace to an outside address", outing.stopped)
}

// stopped says why the trace was not seen to pass all the filters on its way out.
func (o outing) stopped() error {
	if o.loss != nil && !o.loss.OfReply {
		return fmt.Errorf("a trace from %s to %s %s", o.addr, o.flow.Destination, o.loss)
	}
	return o.err
}

// checkReversePath is for a node that routes its containers' range elsewhere, as a VPN may.
func (e *exam) checkReversePath(o outing) {
	if o.loss != nil && !o.loss.OfReply && o.loss.Cause == trace.ReversePath {
		e.addToLike(o.loss.String(), filterCheck, o.stopped().Error(), e.remedyFor(o.loss, o.subnet, o.loss.InLink))
	}
}

func (m member) allowances() []allowance {
	return []allowance{{source: m.subnet}, {destination: m.subnet, replies: true, published: true}}
}

// checkUntraced finds the commonest case, such as Docker's, where no trace can be sent.
func (e *exam) checkUntraced(o outing) {
	if o.err == nil {
		return
	}
	s := o.sender
	s.to, s.out = trace.Anywhere(o.addr), o.wayOut(trace.Anywhere(o.addr))
	mayAccept := func(h hit) bool { return h.rule().Effect == backend.Accepts || h.rule().Effect == backend.Delegates }
	for _, base := range e.chainsAt(backend.Closed) {
		if base.Family != plan.FamilyOf(o.addr) || slices.ContainsFunc(s.reach(base), mayAccept) {
			continue
		}
		w := wall{hook: tracer.Forward, family: base.Family, table: base.Table, isPolicy: true}
		w.Chain, w.Command, w.Trail = base.Name, base.Command, slices.Sorted(maps.Keys(base.Rules))
		e.addToLike(base.Where, filterCheck, fmt.Sprintf("the policy of chain FORWARD (%s) is to drop, and no rule lets %s out%s", base.Where, o.addr, acceptAdvice),
			w.admit(o.allowances()...))
	}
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
		message = "not checked: no container has a direct route to outside addresses"
	case !slices.ContainsFunc(all, func(o outing) bool { return unjudged(o) == nil }):
		message = "not checked: " + unjudged(all[0]).Error()
	}
	e.otherwise(check, message)
}
