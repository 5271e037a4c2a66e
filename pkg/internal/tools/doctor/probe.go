package doctor

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/policy"
)

// probePort is one that a firewall is likely to let out, if it lets any.
const probePort = 443

func (m member) flowTo(to netip.Addr) policy.Flow {
	return policy.Flow{Source: m.addr, Destination: to, Protocol: policy.TCP, Port: probePort}
}

// probe traces a connection. It returns nil where this node or this process cannot, and for a packet that never came.
func (e *exam) probe(m member, to netip.Addr) *tracer.Journey {
	const most, patience = 32, time.Second
	flow := m.flowTo(to)
	if j, known := e.probes[flow]; known || len(e.probes) == most {
		return j
	}
	e.probes[flow] = nil
	origin, err := tracer.Open(tracer.Container{HostLink: m.record.HostLink, Census: &e.Census}, m.addr, to)
	if err != nil {
		return nil
	}
	defer func() { _ = origin.Namespace.Close() }()
	if j, err := tracer.SendBriefly(origin, flow, patience); err == nil && j.Reached != tracer.Unseen {
		e.probes[flow] = &j
	}
	return e.probes[flow]
}

// isOf reports whether the rule that a trace names is in a chain's table. The kernel names none in iptables-legacy.
func isOf(rule *tracer.Rule, base backend.BaseChain) bool {
	if rule == nil {
		return base.RuleSet.Backend == backend.IPTablesLegacy
	}
	return !rule.Ours && (rule.Table == base.Table || base.RuleSet.Backend == backend.IPTablesNFT && strings.HasSuffix(rule.Table, " "+base.Table))
}

// decide returns what the policy makes of a probe.
func (m member) decide(to netip.Addr, mark uint32) policy.Decision {
	flow := m.flowTo(to)
	flow.Mark, flow.OutInterface = mark, m.wayOut(to)
	return m.policy.Decide(m.record.Subject(), flow)
}

// wayOut returns the link by which the node forwards a container's packet, or "".
func (m member) wayOut(to netip.Addr) string {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: m.addr.AsSlice(), Iif: m.in})
	if err != nil || len(routes) == 0 {
		return links.Toward(to)
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil || routes[0].Type != unix.RTN_UNICAST {
		return ""
	}
	return link.Attrs().Name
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
