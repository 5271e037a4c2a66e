package trace

import (
	"fmt"
	"net/netip"

	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/policy"
)

// Answers counts what became of connections that left with a container's own address.
// No trace can show that the far end has no route back.
type Answers struct {
	Answered, Unanswered int
	// Example is a destination that has not answered.
	Example netip.Addr
}

// Count takes silence only from TCP, since much of UDP expects no answer.
func (a *Answers) Count(f conntrack.Flow) {
	switch {
	case f.Reply.Destination.Addr() != f.Original.Source.Addr():
	case f.Answered:
		a.Answered++
	case f.Protocol == policy.TCP:
		a.Unanswered++
		a.Example = f.Reply.Source.Addr()
	}
}

// AreMissing reports whether none came, to more connections than a few that may be on their way.
func (a *Answers) AreMissing() bool {
	const least = 3
	return a.Answered == 0 && a.Unanswered >= least
}

// Describe is for answers that are missing.
func (a *Answers) Describe(exempt netip.Prefix) string {
	return fmt.Sprintf("none of %d recent connections to %s was answered, such as one to %s. That range is exempt, so it needs a route back to the containers",
		a.Unanswered, exempt, a.Example)
}

// noteSilence looks at the container's connections to the range that exempts this one.
func (s *Story) noteSilence() {
	exempt := s.Expected.Range
	if s.Expected.Verdict != policy.Keep || !exempt.IsValid() || s.Outcome != Left {
		return
	}
	var answers Answers
	_ = conntrack.Each(func(f conntrack.Flow) { // without entries there is nothing to say
		if f.Original.Source.Addr() == s.Source && exempt.Contains(f.Reply.Source.Addr()) {
			answers.Count(f)
		}
	})
	if answers.AreMissing() {
		s.note("%s", answers.Describe(exempt))
	}
}
