package doctor

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

func (m member) flowTo(to netip.Addr) policy.Flow {
	return policy.Flow{Source: m.addr, Destination: to, Protocol: policy.TCP, Port: trace.UsualPort}
}

// traced is what came of a trace. err is set where this node or this process can send none.
type traced struct {
	tracer.Trip
	loss *trace.Loss
	err  error
}

func tracedOf(t tracer.Trip, err error) traced {
	if err == nil && t.First.Reached == tracer.Unseen {
		err = errors.New("the node's netfilter never saw a trace")
	}
	if err != nil {
		return traced{err: err}
	}
	return traced{Trip: t, loss: trace.LossOn(t)}
}

func oneWay(j tracer.Journey, err error) traced { return tracedOf(tracer.Trip{First: j}, err) }

// unreturned says why the reply was not seen to come back.
func (t traced) unreturned() error {
	if t.Reply != nil && t.loss == nil {
		return nil
	}
	return cmp.Or(t.err, t.Unfollowed, errors.New("no trace got that far"))
}

// roundTrip traces one of a member's connections, and its reply.
func (e *exam) roundTrip(m member, flow policy.Flow) traced {
	origin, err := tracer.Open(tracer.Container{HostLink: m.record.HostLink, Census: &e.Census}, m.addr, flow.Destination)
	if err != nil {
		return traced{err: err}
	}
	defer func() { _ = origin.Namespace.Close() }()
	return tracedOf(tracer.RoundTrip(origin, flow, trace.Brief))
}

// sideBySide is for traces, which mostly wait. Each has a table that reports all the others' packets, so it runs few at a time.
func sideBySide(n int, do func(i int)) {
	const most = 6
	var running sync.WaitGroup
	places := make(chan struct{}, most)
	for i := range n {
		places <- struct{}{}
		running.Go(func() {
			do(i)
			<-places
		})
	}
	running.Wait()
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
	return e.command("trace " + from.String() + " " + words.Quote(netip.AddrPortFrom(to, trace.UsualPort).String()))
}

// traceFrom returns a trace that shows what the rules do to a container's packets.
func (e *exam) traceFrom(addr netip.Addr) string { return e.traceTo(addr, trace.Anywhere(addr)) }
