package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const (
	flowsCheck = "flows"
	// Each of these costs a trace.
	mostContradictions = 8
)

// contradiction is a tracked connection whose source is not the one that an exemption or an snat entry gives.
type contradiction struct {
	policy.Flow
	seen, due netip.Addr
	closed    bool
}

// checkFlows holds conntrack against the policy. An entry does not show whether
// it is older than the policy, or had a yieldMark, so a trace of its like decides.
func (e *exam) checkFlows() {
	found, more, err := e.findContradictions()
	if err != nil {
		e.add(OK, flowsCheck, "not checked: "+err.Error(), "")
		return
	}
	var older []string
	for _, c := range found {
		story, err := trace.Run(e.Snapshot, c.Source.String(), c.Flow)
		switch {
		case c.closed && (err != nil || story.Outcome == trace.Dropped || story.HasDueSource):
			// It has ended, and nothing shows that a new one would be wrong.
		case err != nil:
			e.add(Warning, flowsCheck, fmt.Sprintf("%s. It may be older than the policy; no trace can tell here: %v", c, err), "# "+e.command("sync --flush-conntrack"))
		case story.Expected.Verdict == policy.Yield:
		case story.Outcome == trace.Dropped || story.HasDueSource:
			older = append(older, c.String())
		case story.Rule != nil:
			e.add(Fault, flowsCheck, fmt.Sprintf("%s, and a new one would be wrong too, because of %s", c, story.Rule), e.traceOf(c.Flow))
		default:
			e.add(Fault, flowsCheck, c.String()+", and a new one would be wrong too", e.traceOf(c.Flow))
		}
	}
	if older != nil {
		e.add(OK, flowsCheck, "these began under other rules, and keep their source until they end or sync --flush-conntrack: "+words.Summary(older), "")
	}
	if more {
		e.add(Warning, flowsCheck, fmt.Sprintf("more connections contradict the policy than the %d that were traced", len(found)), e.command("sync --dry-run"))
	}
	e.otherwise(flowsCheck, "no tracked connection contradicts an exemption or an snat entry")
}

func (c contradiction) isLike(other contradiction) bool {
	return other.Destination == c.Destination && other.due == c.due
}

func (c contradiction) String() string {
	if !c.due.IsValid() {
		return fmt.Sprintf("a connection from %s to %s does not use the gateway that the policy gives it", c.Source, c.Destination)
	}
	return fmt.Sprintf("a connection from %s to %s is seen as %s, not %s", c.Source, c.Destination, c.seen, c.due)
}

func (e *exam) traceOf(c policy.Flow) string {
	protocol := map[policy.Protocol]string{policy.TCP: "tcp", policy.UDP: "udp", policy.SCTP: "sctp", 0: "icmp"}[c.Protocol]
	return e.command(fmt.Sprintf("trace --protocol %s %s %s", protocol, c.Source, words.Quote(netip.AddrPortFrom(c.Destination, c.Port).String())))
}

// findContradictions returns one for each destination and due source, open connections first.
// On its way it notes who else is translated.
func (e *exam) findContradictions() (found []contradiction, more bool, err error) {
	members := map[netip.Addr]member{}
	for _, m := range e.members {
		members[m.addr] = m
	}
	if len(members) == 0 {
		return nil, false, nil
	}
	var closed []contradiction
	err = conntrack.Each(func(f conntrack.Flow) {
		m, isOurs := members[f.Original.Source.Addr()]
		if !isOurs {
			e.noteTranslated(f)
		}
		// DNATed connections are the ones that carry a yieldMark.
		if !isOurs || f.DNATed || more {
			return
		}
		c, d := m.judge(f)
		e.countAnswer(m, f, d)
		contradicts := c.due.IsValid() && c.seen != c.due || d.Verdict == policy.Gateway && !paths.LabelOf(e.State.Paths, f).Chosen
		switch {
		case !contradicts || slices.ContainsFunc(found, c.isLike):
		case c.closed && (len(closed) == mostContradictions || slices.ContainsFunc(closed, c.isLike)):
		case links.IsLocal(c.Destination):
		case c.closed:
			closed = append(closed, c)
		case len(found) == mostContradictions:
			more = true
		default:
			found = append(found, c)
		}
	})
	for _, c := range closed {
		if len(found) < mostContradictions && !slices.ContainsFunc(found, c.isLike) {
			found = append(found, c)
		}
	}
	return found, more, err
}

func (e *exam) noteTranslated(f conntrack.Flow) {
	const most = 256
	from := f.Original.Source.Addr()
	if f.DNATed || from == f.Reply.Destination.Addr() || len(e.translated) == most {
		return
	}
	if !slices.ContainsFunc(e.translated, func(s sender) bool { return s.addr == from }) {
		e.translated = append(e.translated, sender{addr: from, in: links.Toward(from), unmarked: policy.Default().YieldMark})
	}
}

// dueOf returns a fixed source that a decision allows: the one that was seen, if it can.
func dueOf(d policy.Decision, seen netip.Addr) netip.Addr {
	switch {
	case d.Pool.Has(seen):
		return seen
	case d.Pool.Rotates:
		return d.Pool.Addresses[0]
	}
	return d.To
}

func (m member) judge(f conntrack.Flow) (c contradiction, d policy.Decision) {
	c.Flow, c.seen = policy.Flow{Source: m.addr, Destination: f.Original.Destination.Addr()}, f.Reply.Destination.Addr()
	c.closed = f.Closed
	if slices.Contains([]policy.Protocol{policy.TCP, policy.UDP, policy.SCTP}, f.Protocol) {
		c.Protocol, c.Port = f.Protocol, f.Original.Destination.Port()
	}
	if len(m.policy.Interfaces) > 0 {
		c.OutInterface = links.Toward(c.Destination)
	}
	d = m.policy.Decide(m.record.Subject(), c.Flow)
	switch d.Verdict {
	case policy.Keep:
		c.due = m.addr
	case policy.FixedSource:
		c.due = dueOf(d, c.seen)
	default:
	}
	return c, d
}
