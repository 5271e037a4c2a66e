package doctor

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

// probePort is one that a firewall is likely to let out, if it lets any.
const probePort = 443

// probe traces a connection, to settle what reading the rules cannot. It returns
// nil where this node or this process cannot trace.
func (e *exam) probe(from, to netip.Addr) *trace.Story {
	flow := policy.Flow{Source: from, Destination: to, Protocol: policy.TCP, Port: probePort}
	story, known := e.probes[flow]
	if !known && to.IsValid() {
		story, _ = trace.Run(e.Snapshot, from.String(), flow)
		e.probes[flow] = story
	}
	return story
}

// onePerSubnet picks the members that are worth a probe.
func onePerSubnet(members []member) (picked []member) {
	for _, m := range members {
		if !slices.ContainsFunc(picked, func(other member) bool { return other.subnet == m.subnet }) {
			picked = append(picked, m)
		}
	}
	// Where each container has a subnet of its own, a few stand for all.
	const most = 4
	return picked[:min(len(picked), most)]
}

// traceTo returns the command that repeats a probe.
func (e *exam) traceTo(from, to netip.Addr) string {
	if !to.IsValid() {
		to = anywhere(from)
	}
	return e.command("trace " + from.String() + " " + words.Quote(netip.AddrPortFrom(to, probePort).String()))
}

// traceFrom returns a trace that shows what the rules do to a container's packets.
func (e *exam) traceFrom(addr netip.Addr) string { return e.traceTo(addr, anywhere(addr)) }

// anywhere returns a documentation address, to stand for the world at large.
func anywhere(from netip.Addr) netip.Addr {
	if from.Is6() {
		return netip.MustParseAddr("2001:db8:ff::1")
	}
	return netip.MustParseAddr("203.0.113.1")
}
