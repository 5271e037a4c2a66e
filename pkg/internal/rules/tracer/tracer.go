// Package tracer sends one packet, and perhaps its reply, through the node's real
// rules, and drops it at the last hook. Its tables belong to its sockets, so the
// kernel removes them however the process ends.
package tracer

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/netns"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/policy"
)

// Journey is what the kernel reported of a packet.
type Journey struct {
	// Reached is the last stage that saw it. Source and Destination are as they were there.
	Reached             Stage
	Source, Destination netip.AddrPort
	// In is the index of the link by which it came, and Out of the one that routing chose, or 0.
	In, Out int
	// Mark is the packet's as it met source NAT, or where it was lost before that.
	Mark uint32
	// Each of these is nil unless a rule in nf_tables did that.
	Untracked, DNAT, SNAT, Dropped *Rule
	// NoTrack is set on a round trip if any rule kept it out of conntrack.
	NoTrack bool

	tracking
}

// Patience outlasts the three seconds for which a packet may await a neighbour,
// so that the tables do not go while it is still on its way.
const Patience = 3500 * time.Millisecond

// Send traces the first packet of a flow. Protocol 0 stands for a ping. With less
// than Patience, a late packet is taken for one that never came.
func Send(from Origin, flow policy.Flow, patience time.Duration) (Journey, error) {
	return newPacket(flow, patience).trace(from)
}

// SendOuter traces one of a VXLAN tunnel's own packets.
func SendOuter(from Origin, source netip.Addr, to netip.AddrPort, vni uint32, patience time.Duration) (Journey, error) {
	p := newPacket(policy.Flow{Source: source, Destination: to.Addr(), Protocol: policy.UDP, Port: to.Port()}, patience)
	p.vni = vni
	return p.trace(from)
}

// SendSolicitation traces a packet of IPv6's neighbour discovery.
func SendSolicitation(from Origin, source, to netip.Addr, patience time.Duration) (Journey, error) {
	p := newPacket(policy.Flow{Source: source, Destination: to}, patience)
	p.solicits = true
	return p.trace(from)
}

func (p packet) trace(from Origin) (Journey, error) {
	var s session
	defer s.close()
	if err := s.open(p, from); err != nil {
		return Journey{}, err
	}
	return s.travel(p, from)
}

// session holds the sockets whose tables follow one packet and its reply.
type session struct {
	onNode, inContainer, listener nfnetlink.Conn
}

func (s *session) close() {
	s.inContainer.Close()
	s.onNode.Close()
	s.listener.Close()
}

func (s *session) open(p packet, from Origin) error {
	if err := commit(p.nodeTable(), &s.onNode); err != nil {
		return err
	}
	if from.UnfilteredBridge {
		if err := commit(p.bridgeTable(), &s.onNode); err != nil {
			return err
		}
	}
	const queueBytes = 4 << 20
	if err := s.listener.Subscribe(nft.TraceGroup, queueBytes); err != nil {
		return fmt.Errorf("subscribing to trace events: %w", err)
	}
	return nil
}

func (s *session) launch(p packet, from Origin) error {
	switch {
	case from.Namespace != nil:
		return netns.Do(from.Namespace, func() error {
			if err := commit(p.containerTable(from.Link), &s.inContainer); err != nil {
				return err
			}
			return p.send()
		})
	case from.Home != 0:
		return links.Receive(from.Home, p.withIPHeader())
	}
	// The sender is told of a drop on the way out, and the trace makes one.
	if err := p.send(); !errors.Is(err, unix.EPERM) || !errors.Is(err, errKeptBack) {
		return err
	}
	return nil
}

func (s *session) travel(p packet, from Origin) (Journey, error) {
	if err := s.launch(p, from); err != nil {
		return Journey{}, err
	}
	events, err := p.follow(&s.listener)
	if err != nil {
		return Journey{}, err
	}
	j := Journey{Source: p.from, Destination: p.to, In: from.Home}
	rules := ruleFinder{conn: &s.onNode}
	for _, event := range events {
		switch {
		case event.Table.Name == p.tableName():
			j.pass(p, event)
		case !strings.HasPrefix(event.Table.Name, tablePrefix):
			j.meet(rules.find(event), event.Drops)
		}
	}
	return j, nil
}

// follow collects the packet's events up to its drop. The kernel reports none
// for a drop in iptables-legacy or in routing, so then it waits in vain.
func (p packet) follow(listener *nfnetlink.Conn) ([]nft.TraceEvent, error) {
	const pollMS = 100
	var events []nft.TraceEvent
	ids := map[uint32]bool{}
	dropped := false
	for start, quiet := time.Now(), false; !dropped; {
		// A process that was held up reads what is queued before it gives up.
		if waited := time.Since(start); waited > p.patience && quiet || waited > 2*p.patience {
			break
		}
		quiet = true
		err := listener.Events(pollMS, func(m nfnetlink.Message) {
			event := nft.DecodeTrace(m)
			quiet = false
			if p.isIn(event) {
				ids[event.ID] = true
			}
			if ids[event.ID] && !dropped {
				events, dropped = append(events, event), event.Drops
			}
		})
		if errors.Is(err, unix.ENOBUFS) {
			return nil, errors.New("the kernel lost trace events, because another rule traces many packets; remove its nftrace or TRACE")
		}
		if err != nil {
			return nil, fmt.Errorf("reading trace events: %w", err)
		}
	}
	return events, nil
}

// pass notes an event in the trace's own table.
func (j *Journey) pass(p packet, event nft.TraceEvent) {
	if j.noteTracking(event) || !p.isIn(event) || strings.HasPrefix(event.Chain, disguisePrefix) {
		return
	}
	j.byInput = j.byInput || Stage(event.Chain) == Input
	j.Reached, j.Out = Stage(event.Chain), event.Out
	j.Source, j.Destination = p.endsIn(event)
	if j.Reached != Left {
		j.Mark = event.Mark
	}
}

// meet notes an event in another table.
func (j *Journey) meet(rule *Rule, drops bool) {
	switch {
	case rule == nil:
	case drops:
		j.Dropped = rule
	case rule.Action == nft.Untracks:
		j.Untracked = rule
	case j.Reached == Prerouting:
		j.DNAT = rule
	default:
		j.SNAT = rule
	}
}
