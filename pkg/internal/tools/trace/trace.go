// Package trace tells what really becomes of a container's packet, and whether
// that is what explain says.
package trace

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/policy"
)

// Outcome is where a packet would have ended.
type Outcome string

// The outcomes.
const (
	Left    Outcome = "left"
	Local   Outcome = "local"
	Dropped Outcome = "dropped"
)

// Rule is one that the kernel named.
type Rule = tracer.Rule

// Story is the way of one packet.
type Story struct {
	names.Attachment
	config.Identity
	Source       netip.Addr `json:"source"`
	SentTo       netip.Addr `json:"originalDestination"`
	SentToPort   uint16     `json:"originalPort,omitempty"`
	Destination  netip.Addr `json:"destination"`
	Port         uint16     `json:"port,omitempty"`
	Mark         uint32     `json:"mark,omitempty"`
	Outcome      Outcome    `json:"outcome"`
	SeenAs       netip.Addr `json:"seenAs,omitzero"`
	OutInterface string     `json:"outInterface,omitempty"`
	// GatewayNode is where the tunnel leads by which it left. SeenAs is then that node's to, if it has one.
	GatewayNode netip.Addr `json:"gatewayNode,omitzero"`
	// GatewayPool is that node's, if it has one. SeenAs is zero if it rotates.
	GatewayPool policy.Pool `json:"gatewayPool,omitzero"`

	// Rule dropped the packet, bound its source, or kept it from NAT.
	Rule     *Rule `json:"rule,omitempty"`
	DNATRule *Rule `json:"dnatRule,omitempty"`

	// Reply is set if it left by another link than it came by.
	Reply *Reply `json:"reply,omitempty"`

	// Expected is explain's answer for the connection as source NAT met it.
	Expected explain.Outcome `json:"explain"`
	// HasDueSource is set if it has the source that explain names, and Agrees if its reply is not lost either.
	HasDueSource bool     `json:"-"`
	Agrees       bool     `json:"agrees"`
	Notes        []string `json:"notes"`
}

// DNATed reports whether the destination changed on the way.
func (s *Story) DNATed() bool { return s.Destination != s.SentTo || s.Port != s.SentToPort }

// Run traces a flow from the container that query names, as it does for explain.
func Run(node *inventory.Snapshot, query string, flow policy.Flow) (*Story, error) {
	before, err := explain.Running(node, query, flow)
	if err != nil {
		return nil, err
	}
	flow.Source = before.Source
	record := node.Live[slices.IndexFunc(node.Live, func(r *records.Record) bool { return r.Attachment == before.Attachment })]
	from, err := tracer.Open(tracer.Container{HostLink: record.HostLink}, flow.Source, flow.Destination)
	if err != nil {
		return nil, err
	}
	defer func() { _ = from.Namespace.Close() }()
	trip, err := tracer.RoundTrip(from, flow, tracer.Patience)
	if err != nil {
		return nil, err
	}

	s := tell(flow, trip.First, from.Bridge)
	s.Attachment, s.Identity = before.Attachment, before.Identity
	flow.Destination, flow.Port, flow.DNATed = s.Destination, s.Port, s.DNATed()
	flow.Mark, flow.OutInterface = s.Mark, s.OutInterface
	after, err := explain.Running(node, flow.Source.String(), flow)
	if err != nil {
		return nil, err
	}
	s.Expected = after.Outcome
	s.Agrees = s.Outcome != Dropped && agrees(after, trip.First.Source)
	if after.Verdict == policy.Gateway {
		s.followTunnel()
	}
	if s.Outcome == Left {
		s.Reply = replyOn(trip)
	}
	s.HasDueSource = s.Agrees
	s.Agrees = s.Agrees && (s.Reply == nil || s.Reply.Outcome != Lost)
	s.noteSilence()
	s.Rule.ReadText()
	s.DNATRule.ReadText()
	if len(after.Drift) > 0 {
		s.note("our rules differ from the container's record; ip-masq sync repairs them")
	}
	return s, nil
}

func tell(flow policy.Flow, j tracer.Journey, bridge string) *Story {
	s := &Story{
		Source: flow.Source, SentTo: flow.Destination, SentToPort: flow.Port,
		Destination: j.Destination.Addr(), Port: j.Destination.Port(), Mark: j.Mark, SeenAs: j.Source.Addr(),
		Rule: cmp.Or(j.Dropped, j.SNAT, j.Untracked), DNATRule: j.DNAT, Notes: []string{},
	}
	s.OutInterface = LinkName(j.Out)
	switch j.Reached {
	case tracer.Left:
		s.Outcome = Left
	case tracer.Bridged:
		s.Outcome, s.OutInterface = Left, bridge
		s.note("br_netfilter is off, so it crossed the bridge without meeting any IP rule")
	case tracer.Delivered:
		s.Outcome = Local
	default:
		s.Outcome, s.SeenAs = Dropped, netip.Addr{}
	}
	switch {
	case s.Rule != nil && s.Outcome != Dropped, j.Dropped != nil:
	case s.Outcome == Dropped:
		s.Rule = nil
		s.note("%s", whereLost(j))
	case s.SeenAs != s.Source:
		s.note("the kernel names no rule, so one in iptables-legacy translated it")
	}
	return s
}

// whereLost is for a drop that the kernel puts down to no rule.
func whereLost(j tracer.Journey) string {
	loss := LossOf(j)
	switch {
	case loss == nil:
		return "the node's netfilter never saw it: its next hop did not answer, or a tc or eBPF program took it first"
	case loss.Cause == NoRoute:
		return "it was lost in routing: the node has no route, or nothing on the bridge has that address"
	}
	return "it " + loss.String()
}

// agrees holds explain to as much as it said.
func agrees(said *explain.Answer, seen netip.AddrPort) bool {
	translated := seen.Addr() != said.Source
	inRange := func(r policy.PortRange) bool { return r.First <= seen.Port() && seen.Port() <= r.Last }
	switch {
	case said.Verdict == policy.Yield:
		return translated || said.Otherwise == nil || said.Otherwise.Verdict == policy.Keep
	case said.Ports != nil && !slices.ContainsFunc(said.Ports, inRange):
		return false
	case said.SeenAs.IsValid():
		return seen.Addr() == said.SeenAs
	case said.Pool.IsPlural():
		return said.Pool.Has(seen.Addr())
	}
	return translated
}

func (s *Story) note(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}
