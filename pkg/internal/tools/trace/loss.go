package trace

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/explain"
)

// Cause is why a packet did not get through the node.
type Cause string

// The causes.
const (
	Filtered      Cause = "filtered"
	NotForwarding Cause = "forwarding"
	ReversePath   Cause = "rp_filter"
	NoRoute       Cause = "no route"
	// The last two are for a reply that is not dropped, and still misses its client.
	Misrouted Cause = "misrouted"
	Untracked Cause = "untracked"
)

// Loss is how a connection's first packet, or its reply, came to nothing.
type Loss struct {
	tracer.Journey
	Cause   Cause
	OfReply bool
	// InLink and OutLink name Journey's In and Out.
	InLink, OutLink string
}

// LossOn returns nil for a trip that went well, as far as the kernel told.
func LossOn(t tracer.Trip) *Loss {
	if loss := LossOf(t.First); loss != nil || t.Reply == nil {
		return loss
	}
	r := *t.Reply
	loss := &Loss{Journey: r, OfReply: true, InLink: LinkName(r.In), OutLink: LinkName(r.Out)}
	// Cilium has one link for all that goes to its pods.
	isHome := r.Out == t.First.In || loss.OutLink == "cilium_host"
	switch {
	case r.NoTrack && (r.Destination != t.Client || r.Source != t.Server):
		loss.Cause = Untracked
	case r.Reached != tracer.Left && r.Reached != tracer.Delivered:
		loss.Cause = causeOf(r)
	case !isHome:
		loss.Cause = Misrouted
	default:
		return nil
	}
	return loss
}

// LossOf returns nil unless the node dropped the packet.
func LossOf(j tracer.Journey) *Loss {
	switch j.Reached {
	case tracer.Unseen, tracer.Left, tracer.Delivered, tracer.Bridged:
		return nil
	}
	return &Loss{Journey: j, Cause: causeOf(j), InLink: LinkName(j.In), OutLink: LinkName(j.Out)}
}

// causeOf asks routing again for a packet that was lost there, since the kernel traces no such drop.
func causeOf(j tracer.Journey) Cause {
	if j.Reached != tracer.Routing || j.Dropped != nil {
		return Filtered
	}
	in, to := LinkName(j.In), j.Destination.Addr()
	if !links.Forwards(in, to.Is6()) && !links.IsLocal(to) {
		return NotForwarding
	}
	_, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: j.Source.Addr().AsSlice(), Iif: in, Mark: j.Mark})
	if to.Is4() && links.RPFilter(in) != 0 && (errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EINVAL)) {
		return ReversePath
	}
	return NoRoute
}

// IsOurs reports whether one of our own rules dropped the packet.
func (l *Loss) IsOurs() bool { return l.Cause == Filtered && l.Dropped != nil && l.Dropped.Ours }

// IsUnadmitted reports whether a gateway's own policy kept the packet from coming in.
func (l *Loss) IsUnadmitted() bool { return l.IsOurs() && !l.OfReply && l.Reached == tracer.Prerouting }

// OfConnection goes on from the name of a connection.
func (l *Loss) OfConnection() string {
	if l.OfReply {
		return "gets out, but its reply " + l.String()
	}
	return l.String()
}

// Rule returns the one to blame, if the kernel named it.
func (l *Loss) Rule() (rule *Rule) {
	switch l.Cause {
	case Filtered:
		rule = l.Dropped
	case Untracked:
		rule = l.Untracked
	}
	rule.ReadText()
	return rule
}

// String goes on from "the packet" or "its reply".
func (l *Loss) String() string {
	rule := l.Rule()
	switch {
	case l.Cause == NotForwarding:
		return "is dropped, as forwarding is off for what comes in by " + l.InLink
	case l.Cause == ReversePath:
		return "is dropped by rp_filter on " + l.InLink
	case l.Cause == NoRoute:
		return "is dropped, as the node has no route to " + l.Destination.Addr().String()
	case l.Cause == Misrouted && l.Reached == tracer.Delivered:
		return "goes to the node itself"
	case l.Cause == Misrouted:
		return fmt.Sprintf("would leave by %s, where the node routes %s", l.OutLink, l.Destination.Addr())
	case l.Cause == Untracked && rule != nil:
		return "is kept out of conntrack, and so out of NAT, by " + rule.String()
	case l.Cause == Untracked:
		return "is kept out of conntrack, and so out of NAT, by a rule in iptables-legacy"
	case rule == nil:
		return fmt.Sprintf("is dropped in the %s hook, by iptables-legacy", l.Hook())
	case rule.Ours:
		return "is dropped by a rule of " + rule.String()
	}
	return "is dropped by " + rule.String()
}

// Hook returns the one in which a rule dropped the packet.
func (l *Loss) Hook() tracer.Stage {
	if l.Reached == tracer.SourceNAT {
		return tracer.Postrouting
	}
	return l.Reached
}

// LinkName returns "" if there is no such link.
func LinkName(index int) string {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return ""
	}
	return link.Attrs().Name
}

// Anywhere returns a documentation address, to stand for the world at large.
func Anywhere(from netip.Addr) netip.Addr { return explain.StandIn(from) }
