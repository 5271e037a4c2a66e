package learner

import (
	"maps"
	"net/netip"
	"time"

	"ip-masq/pkg/internal/input/dns"
)

// stream is one TCP connection from a resolver. Only the segment that finishes a message is held.
type stream struct {
	dns.Stream
	seen time.Time
	// held counts its segments that wait, and isBroken is set once one was dropped. Either
	// way a repeat of that segment must not pass.
	held     int
	isBroken bool
}

type ends struct{ resolver, asker netip.AddrPort }

type streams map[ends]*stream

// take returns the answers that a segment finishes, and whether it may pass as far as its stream goes.
func (all streams) take(p dns.Packet, now time.Time) (s *stream, answers []dns.Answer, accept bool) {
	id := ends{p.From, p.To}
	s = all[id]
	if s == nil && len(p.Payload) == 0 && !p.Opens {
		return nil, nil, true
	}
	if s == nil || p.Opens && s.isBroken {
		all.makeRoom()
		s = &stream{}
		all[id] = s
	}
	s.seen = now
	if s.isBroken {
		return s, nil, len(p.Payload) == 0
	}
	answers, place := s.Take(p)
	if p.Final && place == dns.Next && len(answers)+s.held+s.Size() == 0 {
		// A repeat of its last segment then starts a stream of its own.
		delete(all, id)
	}
	return s, answers, place == dns.Next || place == dns.Repeated && s.held == 0
}

// hold and release do nothing for UDP, which has no stream.
func (s *stream) hold() {
	if s != nil {
		s.held++
	}
}

func (s *stream) release(accepted bool) {
	if s != nil {
		s.held, s.isBroken = s.held-1, s.isBroken || !accepted
	}
}

// makeRoom drops a stream that is between messages, which loses nothing, or failing that any.
func (all streams) makeRoom() {
	const most = 4096
	if len(all) < most {
		return
	}
	var last ends
	for id, s := range all {
		if last = id; s.Size()+s.held == 0 && !s.isBroken {
			break
		}
	}
	delete(all, last)
}

func (all streams) forgetIdle(now time.Time) {
	const idle = 2 * time.Minute
	maps.DeleteFunc(all, func(_ ends, s *stream) bool { return now.Sub(s.seen) > idle })
}
