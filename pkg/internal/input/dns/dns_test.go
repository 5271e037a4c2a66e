package dns

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	"golang.org/x/net/dns/dnsmessage"
)

func sampleReply() []byte {
	of := func(name string, ttl uint32) dnsmessage.ResourceHeader {
		return dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName(name), Class: dnsmessage.ClassINET, TTL: ttl}
	}
	alias := func(name string) dnsmessage.ResourceBody {
		return &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName(name)}
	}
	reply, err := (&dnsmessage.Message{
		Header:    dnsmessage.Header{Response: true},
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName("WWW.example."), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
		Answers: []dnsmessage.Resource{
			{Header: of("edge.CDN.", 1<<31), Body: &dnsmessage.AResource{A: [4]byte{192, 0, 2, 1}}},
			{Header: of("www.example.", 5), Body: alias("Edge.cdn.")},
			{Header: of("edge.cdn.", 5), Body: alias("www.example.")},
			{Header: of("stray.example.", 5), Body: &dnsmessage.AResource{A: [4]byte{192, 0, 2, 2}}},
			{Header: of("edge.cdn.", 5), Body: &dnsmessage.AResource{}},
			{Header: of("edge.cdn.", 1<<30), Body: &dnsmessage.AAAAResource{AAAA: netip.MustParseAddr("2001:db8::1").As16()}},
		},
	}).Pack()
	if err != nil {
		panic(err)
	}
	return reply
}

func TestOnlyTheAddressesThatTheQuestionLeadsToCount(t *testing.T) {
	g, reply := NewWithT(t), sampleReply()
	records := []Record{{netip.MustParseAddr("192.0.2.1"), 0}, {netip.MustParseAddr("2001:db8::1"), 7 * 24 * time.Hour}}
	g.Expect(ParseAnswer(reply)).To(Equal(Answer{[]string{"www.example", "edge.cdn"}, records}))
	g.Expect(ParseAnswer(reply[:len(reply)-1]).Records).To(Equal(records[:1]))
}

func TestAStreamGivesEachAnswerOnceHoweverItIsCutOrRepeated(t *testing.T) {
	g, random := NewWithT(t), rand.New(rand.NewPCG(1, 2))
	reply := sampleReply()
	text := bytes.Repeat(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...), 3)
	for range 200 {
		var s Stream
		var answers []Answer
		sent := map[int]bool{}
		first := -random.Uint32N(400) // so that the numbers wrap
		s.Take(Packet{Sequence: first - 1, Opens: true})
		for taken := 0; taken < len(text); {
			from := random.IntN(len(text))
			if from > taken && sent[from] {
				continue // a resolver would fill the gap first
			}
			sent[from] = true
			to := min(from+1+random.IntN(300), len(text))
			more, place := s.Take(Packet{Sequence: first + uint32(from), Payload: text[from:to]})
			answers = append(answers, more...)
			switch {
			case from > taken:
				g.Expect(place).To(Equal(Early))
			case to <= taken:
				g.Expect(place).To(Equal(Repeated))
			default:
				taken = to
				g.Expect(answers).To(HaveLen(taken / (len(reply) + 2)))
			}
		}
		g.Expect(answers).To(HaveEach(ParseAnswer(reply)))
	}
}

func TestAStreamGoesOnAfterSegmentsThatPassedUnseen(t *testing.T) {
	g, reply := NewWithT(t), sampleReply()
	var s Stream
	s.Take(Packet{Opens: true})
	later := Packet{Sequence: 500, Payload: append([]byte{0, byte(len(reply))}, reply...)}
	for _, want := range []Place{Early, Early, Next, Repeated} {
		answers, place := s.Take(later)
		g.Expect(place).To(Equal(want))
		g.Expect(answers).To(HaveLen(map[Place]int{Next: 1}[want]))
	}
}

func FuzzReply(f *testing.F) {
	reply := sampleReply()
	tcp := slices.Concat([]byte{0, 53, 4, 0, 0, 0, 0, 1, 0, 0, 0, 1, 5 << 4, 16, 0, 0, 0, 0, 0, 0, 0, byte(len(reply))}, reply)
	udp := append([]byte{0, 53, 4, 0, 0, 0, 0, 0}, reply...)
	f.Add(slices.Concat([]byte{0x45, 0, 1, 255, 0, 0, 0, 0, 64, 17}, make([]byte, 10), udp), []byte{})
	f.Add(slices.Concat([]byte{0x45, 0, 1, 255, 0, 0, 0, 0, 64, 6}, make([]byte, 10), tcp[:40]), tcp[40:])
	f.Add(slices.Concat([]byte{0x60, 0, 0, 0, 1, 255, 44, 64}, make([]byte, 32), []byte{17, 0, 0, 1, 0, 0, 0, 0}, udp), []byte{})
	f.Fuzz(func(t *testing.T, data, next []byte) {
		before := bytes.Clone(data)
		p, ok := ParsePacket(data)
		if !ok {
			return
		}
		var s Stream
		first, _ := s.Take(p)
		second, _ := s.Take(Packet{Sequence: p.Sequence + uint32(len(p.Payload)), Payload: next})
		for _, a := range slices.Concat(first, second, []Answer{ParseAnswer(p.Payload)}) {
			for _, r := range a.Records {
				if len(a.Names) == 0 || !r.Addr.IsGlobalUnicast() || r.TTL < 0 || r.TTL > longestTTL {
					t.Errorf("the answer %+v", a)
				}
			}
		}
		if s.Size() > 1<<16+1 || !bytes.Equal(data, before) {
			t.Errorf("the stream holds %d bytes, or the packet was changed", s.Size())
		}
	})
}
