package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const anyTunnel = egress.DevicePrefix + "+"

// passage is some packets that a gateway or an interface needs to get through the node.
type passage struct {
	send  func() traced
	judge func(traced)
}

// checkPassages asks the kernel where each kind of packet would go. It returns why none could be sent, if so.
func (e *exam) checkPassages(l *egress.Layout) (untried error) {
	all := e.chosenPassages(l)
	for _, t := range l.Tunnels {
		all = append(all, e.outerPassages(l, t)...)
	}
	for _, exit := range e.Paths.Exits {
		if exit.Family == plan.IPv6 {
			all = append(all, e.discoveryPassage(exit))
		}
		if exit.IsServed() {
			all = append(all, e.servedPassages(l, exit)...)
		}
	}
	results := make([]traced, len(all))
	sideBySide(len(all), func(i int) { results[i] = all[i].send() })
	for i, result := range results {
		if result.err != nil {
			untried = result.err
		} else {
			all[i].judge(result)
		}
	}
	return untried
}

// chosenPassages has a connection for each subnet and each way out that its containers have.
func (e *exam) chosenPassages(l *egress.Layout) (passages []passage) {
	const most = 16
	type way struct {
		subnet          netip.Prefix
		gateway, uplink string
	}
	done := map[way]bool{}
	for _, m := range e.members {
		for _, sample := range trace.Chosen(m.policy, m.record.Subject(), m.addr) {
			w := way{m.subnet, sample.Gateway, sample.Interface}
			if done[w] || len(passages) == most || sample.Gateway != "" && !hasExit(l, sample.Gateway, plan.FamilyOf(m.addr)) {
				continue
			}
			done[w] = true
			passages = append(passages, passage{
				send:  func() traced { return e.roundTrip(m, sample.Flow) },
				judge: func(t traced) { e.judgeChosen(l, m, sample, t) },
			})
		}
	}
	return passages
}

// hasExit is false where the policy itself refuses a family.
func hasExit(l *egress.Layout, gateway string, f plan.Family) bool {
	return slices.ContainsFunc(l.Groups, func(g egress.Group) bool {
		return g.Name == gateway && (leavesFromHere(g, f) || len(l.Exits(g, f)) > 0)
	})
}

func (e *exam) judgeChosen(l *egress.Layout, m member, sample trace.Sample, t traced) {
	subject := fmt.Sprintf("%s, which takes the gateway %s,", trace.Describe(sample.Flow), sample.Gateway)
	if sample.Interface != "" {
		subject = fmt.Sprintf("%s, which takes the interface %s,", trace.Describe(sample.Flow), sample.Interface)
	}
	family, loss, link := plan.FamilyOf(m.addr), t.loss, trace.LinkName(t.First.Out)
	switch {
	case link != "" && !leadsTo(l, sample, link):
		e.say(Fault, fmt.Sprintf("%s is routed to %s instead: another program's routing rule or mark may come before ours", subject, link),
			fmt.Sprintf("%s\nip -%d rule show", e.command("sync"), family))
	case loss == nil || loss.Cause == trace.NotForwarding && e.hasWarned(forwardingCheck):
	case loss.IsOurs():
		e.say(Fault, subject+" "+loss.OfConnection(), e.traceOf(sample.Flow))
	case sample.Interface != "" && links.Find(sample.Interface) == links.Link{}: // that has been said
	case loss.Cause == trace.NoRoute && !loss.OfReply && sample.Interface != "":
		e.say(Warning, fmt.Sprintf("%s has no IPv%d default route in any table, or is down, so %s is refused", sample.Interface, family, trace.Describe(sample.Flow)),
			fmt.Sprintf("# ip -%d route add default via ROUTER dev %s metric 2000", family, sample.Interface))
	case loss.Cause == trace.ReversePath && loss.OfReply && sample.Interface != "" && isSetTo(0, linkSetting("ipv4", link, "src_valid_mark")):
		e.say(Warning, subject+" "+loss.OfConnection(), setTo(1, linkSetting("ipv4", link, "src_valid_mark")))
	default:
		if strings.HasPrefix(link, egress.DevicePrefix) {
			link = anyTunnel
		}
		out, back := allowance{source: m.subnet, out: link}, allowance{destination: m.subnet, in: link, replies: true}
		e.prescribe(Warning, subject+" "+loss.OfConnection(), e.remedyFor(loss, m.subnet, trace.LinkName(t.First.In), out, back))
	}
}

// leadsTo reports whether a link is the right one for a chosen connection.
func leadsTo(l *egress.Layout, sample trace.Sample, link string) bool {
	if sample.Interface != "" {
		return link == sample.Interface
	}
	return slices.ContainsFunc(l.Groups, func(g egress.Group) bool {
		family := plan.FamilyOf(sample.Source)
		isTunnel := slices.ContainsFunc(l.Exits(g, family), func(t egress.Tunnel) bool { return t.Device() == link })
		return g.Name == sample.Gateway && (leavesFromHere(g, family) || isTunnel)
	})
}

// servedPassages matter most, since a gateway answers probes while its traffic is lost.
func (e *exam) servedPassages(l *egress.Layout, exit inventory.Exit) (passages []passage) {
	for _, flow := range trace.Served(e.Policies(), l, exit.Tunnel, exit.Family) {
		passages = append(passages, passage{
			send:  func() traced { return tracedOf(trace.Through(exit.Tunnel, flow)) },
			judge: func(t traced) { e.judgeServed(exit, flow, t.loss) },
		})
	}
	return passages
}

func (e *exam) judgeServed(exit inventory.Exit, flow policy.Flow, loss *trace.Loss) {
	if loss == nil || loss.IsUnadmitted() {
		return
	}
	e.isBlocked[exit.VNI] = true
	level, result := Warning, ""
	if exit.State == inventory.Withheld {
		level, result = Fault, ", so senders avoid it"
	}
	message := fmt.Sprintf("this node cannot forward for the gateway %s%s: %s %s", exit.Gateway, result, trace.Describe(flow), loss.OfConnection())
	if loss.Cause == trace.NoRoute && !loss.OfReply && len(exit.Node.To) == 0 {
		e.say(level, message, `# add a route, or give this gateway node a "to" address in the other family only`)
		return
	}
	e.prescribe(level, message, e.remedyFor(loss, netip.Prefix{}, "", allowance{in: anyTunnel}, allowance{out: anyTunnel, replies: true}))
}

// outerPassages are a tunnel's own packets, each way. They are untracked, so a rule for new or known connections does not admit them.
func (e *exam) outerPassages(l *egress.Layout, t egress.Tunnel) (passages []passage) {
	if t.Floats && t.IsServed() != links.IsLocal(t.Node.Address) {
		return nil // no packet takes it until the address moves
	}
	peers := []trace.Sender{{Addr: t.Node.Address, From: netip.PrefixFrom(t.Node.Address, 32)}}
	if t.IsServed() {
		peers = trace.Senders(l, t)
	}
	for _, peer := range peers {
		link := links.Toward(peer.Addr)
		arriving, err := tracer.Arriving(link)
		if err != nil || strings.HasPrefix(link, egress.DevicePrefix) {
			continue
		}
		add := func(origin tracer.Origin, from, to netip.Addr, a allowance) {
			subject := fmt.Sprintf("the tunnel of the gateway %s is blocked: UDP from %s to %s", t.Gateway, from, netip.AddrPortFrom(to, l.Port))
			passages = append(passages, passage{
				send: func() traced {
					return oneWay(tracer.SendOuter(origin, from, netip.AddrPortFrom(to, l.Port), t.VNI, trace.Brief))
				},
				judge: func(t traced) { e.judgeOwn(subject, t.loss, a) },
			})
		}
		add(arriving, peer.Addr, t.Local, allowance{source: peer.From, udpPort: l.Port})
		add(tracer.Origin{}, t.Local, peer.Addr, allowance{destination: peer.From, udpPort: l.Port})
	}
	return passages
}

// discoveryPassage is for IPv6's probes, which unlike ARP pass the input hook.
func (e *exam) discoveryPassage(exit inventory.Exit) passage {
	peer := exit.GatewayEnd(plan.IPv6)
	if exit.IsServed() {
		peer = exit.AnySender(plan.IPv6)
	}
	return passage{
		send: func() traced {
			arriving, err := tracer.Arriving(exit.Device())
			if err != nil {
				return traced{err: err}
			}
			return oneWay(tracer.SendSolicitation(arriving, peer, exit.LinkAddress(plan.IPv6).Addr(), trace.Brief))
		},
		judge: func(t traced) {
			e.judgeOwn("the gateway "+exit.Gateway+" cannot be probed over IPv6: neighbour discovery in its tunnel", t.loss, allowance{in: anyTunnel, icmpv6: true})
		},
	}
}

// judgeOwn is for a packet to or from the node itself.
func (e *exam) judgeOwn(subject string, loss *trace.Loss, a allowance) {
	if loss != nil && !loss.IsOurs() {
		e.prescribe(Warning, subject+" "+loss.String(), e.remedyFor(loss, netip.Prefix{}, "", a))
	}
}
