// Package dns reads resolvers' replies as they pass the node, and resolv.conf.
package dns

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// Answer is what one reply says of its question.
type Answer struct {
	// Names holds the question's, and then each that a CNAME leads to, in lower case with no final dot.
	Names   []string
	Records []Record
}

// Record is an address of one of those names.
type Record struct {
	Addr netip.Addr
	TTL  time.Duration
}

const (
	longestChain = 32
	longestTTL   = 7 * 24 * time.Hour
)

// ParseAnswer returns as much as can be read of a message, which may be nothing.
func ParseAnswer(message []byte) (a Answer) {
	var p dnsmessage.Parser
	if header, err := p.Start(message); err != nil || !header.Response {
		return a
	}
	question, err := p.Question()
	if err != nil || p.SkipAllQuestions() != nil {
		return a
	}
	section := answerSection{aliases: map[string]string{}}
	for more := true; more; {
		more = section.read(&p) == nil
	}
	for name, more := plain(question.Name), true; more && len(a.Names) < longestChain && !slices.Contains(a.Names, name); name, more = section.aliases[name] {
		a.Names = append(a.Names, name)
	}
	for i, record := range section.records {
		if slices.Contains(a.Names, section.owners[i]) {
			a.Records = append(a.Records, record)
		}
	}
	return a
}

type answerSection struct {
	aliases map[string]string
	records []Record
	owners  []string
}

// read takes one record.
func (s *answerSection) read(p *dnsmessage.Parser) error {
	header, err := p.AnswerHeader()
	switch {
	case err != nil:
		return err
	case header.Class != dnsmessage.ClassINET:
	case header.Type == dnsmessage.TypeCNAME:
		alias, err := p.CNAMEResource()
		if err == nil {
			s.aliases[plain(header.Name)] = plain(alias.CNAME)
		}
		return err
	case header.Type == dnsmessage.TypeA && header.Length == 4:
		record, err := p.AResource()
		s.add(header, netip.AddrFrom4(record.A))
		return err
	case header.Type == dnsmessage.TypeAAAA && header.Length == 16:
		record, err := p.AAAAResource()
		s.add(header, netip.AddrFrom16(record.AAAA))
		return err
	}
	return p.SkipAnswer()
}

// add leaves out what no connection is forwarded to, such as a blocklist's 0.0.0.0.
func (s *answerSection) add(header dnsmessage.ResourceHeader, addr netip.Addr) {
	if addr.IsGlobalUnicast() && !addr.Is4In6() {
		// RFC 2181 takes a TTL with its top bit set for zero.
		ttl := time.Duration(max(int32(header.TTL), 0)) * time.Second
		s.records, s.owners = append(s.records, Record{addr, min(ttl, longestTTL)}), append(s.owners, plain(header.Name))
	}
}

// plain folds only ASCII, as DNS does.
func plain(name dnsmessage.Name) string {
	text := name.Data[:max(int(name.Length)-1, 0)]
	for i, c := range text {
		if 'A' <= c && c <= 'Z' {
			text[i] += 'a' - 'A'
		}
	}
	return string(text)
}
