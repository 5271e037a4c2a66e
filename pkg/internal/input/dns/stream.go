package dns

import (
	"encoding/binary"
	"slices"
)

// Stream puts together the messages that a resolver sends over one TCP connection.
// If its opening was not seen, the first segment is taken to start a message.
type Stream struct {
	isPlaced bool
	next     uint32
	partial  []byte
	// early is the first segment past a gap, which has come repeats times.
	early   uint32
	repeats int
}

// Place is where a segment stands in its stream.
type Place uint8

// The places. A client could finish a message with an Early segment, unseen, so that one must be sent again.
const (
	Next Place = iota
	Repeated
	Early
)

// Take returns the answers that a segment finishes.
func (s *Stream) Take(p Packet) (answers []Answer, place Place) {
	if p.Opens {
		p.Sequence++
	}
	// The opening itself may be sent again.
	const longestStream = 1 << 20
	if !s.isPlaced || p.Opens && s.next-p.Sequence > longestStream || s.hasMissedSome(p) {
		*s = Stream{isPlaced: true, next: p.Sequence}
	}
	seen := int(int32(s.next - p.Sequence))
	switch {
	case len(p.Payload) == 0:
		return nil, Next
	case seen < 0:
		return nil, Early
	case seen >= len(p.Payload):
		return nil, Repeated
	}
	s.next, s.repeats = s.next+uint32(len(p.Payload)-seen), 0
	s.partial = append(s.partial, p.Payload[seen:]...)
	rest := s.partial
	for len(rest) >= 2 {
		end := 2 + int(binary.BigEndian.Uint16(rest))
		if end > len(rest) {
			break
		}
		answers, rest = append(answers, ParseAnswer(rest[2:end])), rest[end:]
	}
	if len(rest) < len(s.partial) {
		s.partial = slices.Clone(rest)
	}
	return answers, Next
}

// hasMissedSome tells segments that passed unseen, as while the watcher hung, from lost ones:
// the resolver keeps sending what follows them, and never those.
func (s *Stream) hasMissedSome(p Packet) bool {
	const enough = 3 // the second may only be a probe for a loss
	switch {
	case len(p.Payload) == 0 || int32(p.Sequence-s.next) <= 0:
	case s.repeats == 0 || int32(p.Sequence-s.early) < 0:
		s.early, s.repeats = p.Sequence, 1
	case p.Sequence == s.early:
		s.repeats++
	}
	return s.repeats == enough
}

// Size returns the bytes that the stream holds of an unfinished message.
func (s *Stream) Size() int { return len(s.partial) }
