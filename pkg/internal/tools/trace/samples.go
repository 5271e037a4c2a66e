package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

const (
	// UsualPort is one that a firewall is likely to let out, if it lets any.
	UsualPort = 443
	// Brief is the patience of a trace that no user has asked for.
	Brief = time.Second
)

// Sample is a connection that stands for an snat entry with a gateway or an interface.
type Sample struct {
	policy.Flow
	policy.Decision
}

// Chosen returns a connection for each entry that diverts some from an address.
func Chosen(p *policy.Policy, c policy.Container, from netip.Addr) (samples []Sample) {
	for _, entry := range p.SNAT {
		if !entry.Diverts() {
			continue
		}
		flow := policy.Flow{Source: from, Protocol: cmp.Or(entry.Protocol, policy.TCP), Port: UsualPort}
		if len(entry.Ports) > 0 {
			flow.Port = entry.Ports[0].First
		}
		for _, flow.Destination = range destinationsOf(entry, from) {
			d := p.Decide(c, flow)
			if d.Gateway == entry.Gateway && d.Interface == entry.Interface && !links.IsLocal(flow.Destination) {
				samples = append(samples, Sample{flow, d})
				break
			}
		}
	}
	return samples
}

func destinationsOf(entry policy.SNAT, from netip.Addr) (addrs []netip.Addr) {
	const most = 8
	anywhere := Anywhere(from)
	for _, prefix := range entry.Destinations {
		if addr := hostIn(prefix); addr.Is4() == from.Is4() && addr.IsGlobalUnicast() && len(addrs) < most && !prefix.Contains(anywhere) {
			addrs = append(addrs, addr)
		}
	}
	return append(addrs, anywhere)
}

// hostIn passes over a range's first address, which may name the network.
func hostIn(prefix netip.Prefix) netip.Addr {
	if prefix.IsSingleIP() {
		return prefix.Addr()
	}
	return prefix.Addr().Next()
}

// Sender stands for one range of a gateway's from.
type Sender struct {
	Addr netip.Addr
	From netip.Prefix
}

// Senders returns a node for each of the first ranges that a tunnel serves: one
// that it has heard from if there is any, since a firewall may admit only those.
func Senders(l *egress.Layout, t egress.Tunnel) (senders []Sender) {
	const most = 8
	var heard []netip.Addr
	learnt, _ := netlink.NeighList(int(links.Find(routing.PortOf(t.Device())).Index), unix.AF_BRIDGE) // with none, one is made up
	for _, entry := range learnt {
		if addr, valid := netip.AddrFromSlice(entry.IP); valid {
			heard = append(heard, addr.Unmap())
		}
	}
	for _, from := range t.From[:min(len(t.From), most)] {
		candidates := append(slices.Clip(heard), hostIn(from), hostIn(from).Next())
		i := slices.IndexFunc(candidates, func(addr netip.Addr) bool {
			ofContainer := slices.ContainsFunc(l.Containers, func(p netip.Prefix) bool { return p.Contains(addr) })
			return from.Contains(addr) && !ofContainer && !links.IsLocal(addr)
		})
		if i >= 0 {
			senders = append(senders, Sender{candidates[i], from})
		}
	}
	if t.FromNodes && l.Nodes.Other.IsValid() {
		senders = append(senders, Sender{l.Nodes.Other.Addr(), l.Nodes.Other.Masked()})
	}
	return senders
}

// Served returns a few connections that a sender could bring to a tunnel of which this node is the gateway.
func Served(policies *revisions.Store, l *egress.Layout, t egress.Tunnel, f plan.Family) (flows []policy.Flow) {
	const most = 3
	senders := Senders(l, t)
	if senders == nil {
		return nil
	}
	farEnd := t
	farEnd.Local = senders[0].Addr
	from := farEnd.InnerSource(f)
	subject := policy.Container{Addresses: []netip.Prefix{netip.PrefixFrom(from, from.BitLen())}}
	ranges, _ := policies.TodaysRanges() // sync and doctor say if they are not known
	for _, id := range t.Revisions {
		rev, err := policies.Get(id)
		if err != nil {
			continue // they say that too
		}
		for _, p := range rev.Settings.WithRanges(ranges).Senders(t.Gateway) {
			for _, sample := range Chosen(&p, subject, from) {
				if len(flows) < most && !slices.Contains(flows, sample.Flow) {
					flows = append(flows, sample.Flow)
				}
			}
		}
	}
	return flows
}

// Through traces a connection that comes out of a served tunnel, and its reply.
func Through(t egress.Tunnel, flow policy.Flow) (tracer.Trip, error) {
	from, err := tracer.Arriving(t.Device())
	if err != nil {
		return tracer.Trip{}, err
	}
	return tracer.RoundTrip(from, flow, Brief)
}

// Describe names a connection for a message.
func Describe(f policy.Flow) string {
	protocol := map[policy.Protocol]string{policy.TCP: "TCP", policy.UDP: "UDP", policy.SCTP: "SCTP"}[f.Protocol]
	return protocol + " from " + f.Source.String() + " to " + netip.AddrPortFrom(f.Destination, f.Port).String()
}
