package tracer

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/policy"
)

// Trip is the way of a connection's first packet, and of its reply.
type Trip struct {
	// Client and Server are the ends as the client sees them.
	Client, Server netip.AddrPort
	First          Journey
	// Reply is nil if the first packet did not leave by another link, or for the reason in Unfollowed.
	Reply      *Journey
	Unfollowed error
}

// Leaves reports whether the first packet would have left the node.
func (t Trip) Leaves() bool { return t.First.Reached == Left }

// tracking is what the trackingChains told.
type tracking struct {
	metConntrack, isReply, isTracked bool
	connMark                         uint32
	labels                           []byte
	// byInput is set for a packet that passed the input hook, from where IPVS sends it on.
	byInput bool
}

// noteTracking reports whether an event was one of the trackingChains'.
func (j *Journey) noteTracking(event nft.TraceEvent) bool {
	holds := event.Handle != 0
	switch event.Chain {
	case ifUntracked:
		j.NoTrack = j.NoTrack || holds
	case ifReply:
		j.metConntrack, j.isReply = true, j.isReply || holds
	case ifTracked:
		if holds {
			j.isTracked, j.connMark = true, event.Mark
		}
	case ifLabelled:
		if holds {
			j.labels = binary.NativeEndian.AppendUint32(j.labels, event.Mark)
		}
	default:
		return false
	}
	return true
}

// RoundTrip is Send, and then has the reply arrive on the link by which the packet would have left.
func RoundTrip(from Origin, flow policy.Flow, patience time.Duration) (t Trip, err error) {
	var s session
	defer s.close()
	p := newPacket(flow, patience)
	if err := s.open(p, from); err != nil {
		return t, err
	}
	noTracking := p.trackingChains().Commit(&s.onNode)
	_ = p.labelChain().Commit(&s.onNode) // without labels there are none to copy
	t.Client, t.Server = p.from, p.to
	t.First, err = s.travel(p, from)
	if err != nil || !t.Leaves() || t.First.Out == from.Home {
		return t, err
	}
	flow.Destination, flow.Port, flow.Mark = t.First.Destination.Addr(), t.First.Destination.Port(), t.First.Mark
	seen := flow
	seen.Source = t.First.Source.Addr()
	switch ipsec := links.ReadIPsec(); {
	case flow.Protocol != policy.TCP && flow.Protocol != policy.UDP:
		t.Unfollowed = errors.New("only a TCP or UDP reply can be traced")
	case noTracking != nil:
		t.Unfollowed = errors.New("tracing a reply needs the module nft_ct, and conntrack marks")
	case t.First.byInput:
		t.Unfollowed = errors.New("IPVS has the connection")
	case ipsec.Covers(flow) || ipsec.Covers(seen):
		t.Unfollowed = errors.New("it would come by IPsec")
	default:
		t.Reply, t.Unfollowed = s.answer(p, t.First)
	}
	return t, nil
}

func (s *session) answer(p packet, first Journey) (*Journey, error) {
	reply := p
	reply.from, reply.to, reply.isReply = first.Destination, first.Source, true
	if first.isTracked {
		var labels conntrack.Labels
		copy(labels[:], first.labels)
		forget, err := conntrack.Pretend(&s.onNode, conntrack.Flow{
			Protocol: policy.Protocol(p.protocol), Mark: first.connMark, Labels: labels,
			Original: conntrack.Tuple{Source: p.from, Destination: p.to},
			Reply:    conntrack.Tuple{Source: reply.from, Destination: reply.to},
		})
		if err != nil {
			return nil, err
		}
		defer forget()
	}
	j, err := s.travel(reply, Origin{Home: first.Out})
	switch {
	case err != nil:
		return nil, err
	case j.Reached == Unseen:
		return nil, errors.New("a tc or eBPF program took it before netfilter")
	case first.isTracked && j.metConntrack && !j.isReply && !j.NoTrack:
		return nil, errors.New("conntrack did not know it, as happens with conntrack zones")
	}
	return &j, nil
}
