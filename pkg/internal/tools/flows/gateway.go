package flows

import (
	"cmp"
	"net/netip"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/policy"
)

// Passage is a flow's way through a gateway.
type Passage struct {
	Gateway string `json:"gateway"`
	// Node is the gateway's node, once a TCP connection is tied to one.
	Node netip.Addr `json:"gatewayNode,omitzero"`
	// Sender is set on the gateway: it is the node whose container opened the flow.
	Sender netip.Addr `json:"sender,omitzero"`
	// Ask is the command that names the container there.
	Ask string `json:"ask,omitempty"`

	// exitPorts is the gateway's toPorts, where that is this node. In a tunnel any port will do.
	exitPorts []policy.PortRange
}

// passageOf reads a flow's label. It is nil for one that takes no gateway. l may be nil.
func passageOf(l *egress.Layout, entry conntrack.Flow) *Passage {
	label := paths.LabelOf(l, entry)
	if l == nil || !label.Chosen {
		return nil
	}
	has := func(slot egress.Slot) bool { return slot == cmp.Or(label.Pin, label.Path) }
	for _, g := range l.Groups {
		if has(g.Slot) {
			p := &Passage{Gateway: g.Name}
			if label.Own {
				p.exitPorts = g.Ports
			}
			return p
		}
	}
	for _, t := range l.Tunnels {
		if !has(t.Slot) {
			continue
		}
		p := &Passage{Gateway: t.Gateway, Node: t.Node.Address, exitPorts: t.Ports}
		if inner := entry.Original.Source; t.IsServed() {
			p.Sender, p.Ask = egress.SenderOf(inner.Addr()), "ip-masq flows "+words.Quote(inner.String())
			if inner.Port() == 0 {
				p.Ask = "ip-masq flows " + inner.Addr().String()
			}
		}
		return p
	}
	return nil
}

// flowOf returns an entry as the flow of its owner, who may be nil, or of another
// node that sent it to this gateway. It is nil if it is neither.
func flowOf(o *owner, l *egress.Layout, known sources, entry conntrack.Flow) *Flow {
	passage := passageOf(l, entry)
	if passage != nil && passage.Sender.IsValid() {
		o = &owner{names: names.Attachment{Network: l.Network}}
	}
	if o == nil {
		return nil
	}
	flow := o.flow(entry)
	if passage != nil {
		flow.Verdict, flow.Passage, flow.toPorts = policy.Gateway, passage, passage.exitPorts
	} else {
		flow.Verdict = o.verdict(entry, known)
	}
	return &flow
}
