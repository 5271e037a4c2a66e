// Package tracer sends one packet from a container through the node's real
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
	// Out is the index of the link that routing chose, or 0.
	Out int
	// Mark is the packet's as it met source NAT.
	Mark uint32
	// Each of these is nil unless a rule in nf_tables did that.
	Untracked, DNAT, SNAT, Dropped *Rule
}

// patience outlasts the three seconds for which a packet may await a neighbour,
// so that the tables do not go while it is still on its way.
const patience = 3500 * time.Millisecond

// Send traces the first packet of a flow. Protocol 0 stands for a ping.
func Send(from Origin, flow policy.Flow) (Journey, error) {
	return newPacket(flow).trace(from)
}

// SendBriefly is Send for a caller that takes a late packet for no answer.
func SendBriefly(from Origin, flow policy.Flow, patience time.Duration) (Journey, error) {
	p := newPacket(flow)
	p.patience = patience
	return p.trace(from)
}

func (p packet) trace(from Origin) (Journey, error) {
	events, err := p.travel(from)
	if err != nil {
		return Journey{}, err
	}
	j := Journey{Source: p.from, Destination: p.to}
	var rules ruleFinder
	defer rules.conn.Close()
	for _, event := range events {
		if event.Table.Name == p.tableName() {
			j.pass(p, event)
		} else {
			j.meet(rules.find(event), event.Drops)
		}
	}
	return j, nil
}

func (p packet) travel(from Origin) ([]nft.TraceEvent, error) {
	var onNode, inContainer, listener nfnetlink.Conn
	defer listener.Close()
	defer onNode.Close()
	defer inContainer.Close()
	if err := commit(p.nodeTable(), &onNode); err != nil {
		return nil, err
	}
	if from.UnfilteredBridge {
		if err := commit(p.bridgeTable(), &onNode); err != nil {
			return nil, err
		}
	}
	const queueBytes = 4 << 20
	if err := listener.Subscribe(nft.TraceGroup, queueBytes); err != nil {
		return nil, fmt.Errorf("subscribing to trace events: %w", err)
	}
	err := netns.Do(from.Namespace, func() error {
		if err := commit(p.containerTable(from.Link), &inContainer); err != nil {
			return err
		}
		return p.send()
	})
	if err != nil {
		return nil, err
	}
	return p.follow(&listener)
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
	if !p.isIn(event) || strings.HasPrefix(event.Chain, disguisePrefix) {
		return
	}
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
