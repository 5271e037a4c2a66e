package learner

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/input/dns"
	"ip-masq/pkg/internal/linux/conntrack"
)

const (
	containerLimit = 4096
	sharedLimit    = 4 * containerLimit

	// In seconds: how long an address outlasts its last lookup and its last use, and how often the use is looked at.
	leastLife, reviewEvery = 3600, 300
)

var errFull = errors.New("there is no room for more addresses, and each that is known is in use or within its TTL")

// learn takes all of the answers' addresses that the book wants, or none.
func (s *shelf) learn(b *book, answers []dns.Answer, now time.Time) error {
	named, room := map[netip.Addr]bool{}, b.limit-len(b.known)
	for _, a := range answers {
		for _, record := range a.Records {
			if !named[record.Addr] && b.wants(a, record.Addr) {
				named[record.Addr] = true
				if b.known[record.Addr] == nil {
					room--
				}
			}
		}
	}
	var spare []*entry
	for place := b.order.Front(); place != nil && room+len(spare) < 0; place = place.Next() {
		if e := place.Value.(*entry); e.Expires <= now.Unix() && !named[e.Addr] && !b.unsent[e.Addr] && s.isUnused(b, e, now) {
			spare = append(spare, e)
		}
	}
	if room+len(spare) < 0 {
		return errFull
	}
	for _, e := range spare {
		b.forget(e)
	}
	for _, a := range answers {
		for _, record := range a.Records {
			if b.wants(a, record.Addr) {
				b.write(a, record, now.Unix())
			}
		}
	}
	return nil
}

// isUnused takes a new census if a connection may have been opened since the last. That one serves the next entries too.
func (s *shelf) isUnused(b *book, e *entry, now time.Time) bool {
	if s.isBusy(e, now) {
		return false
	}
	if b.uses(e) != e.counted {
		const ahead = 512
		for i, place := 0, e.place; i < ahead && place != nil; i, place = i+1, place.Next() {
			next := place.Value.(*entry)
			next.counted = b.uses(next)
		}
		s.census.stale = time.Time{}
	}
	return !s.isBusy(e, now)
}

// review renews the addresses that are in use, and forgets those whose time is over. It
// does a little at a time, since replies wait meanwhile.
func (s *shelf) review(now time.Time) {
	budget := 1024
	for _, b := range append(slices.Collect(maps.Values(s.books)), s.shared) {
		var due []*entry
		for place := b.order.Front(); place != nil && len(due) < budget; place = place.Next() {
			// Those that follow were seen later still.
			if e := place.Value.(*entry); now.Unix()-e.Seen < reviewEvery {
				break
			} else if now.Unix()-e.reviewed >= reviewEvery {
				due = append(due, e)
			}
		}
		if budget -= len(due); len(due)+len(b.unsent) == 0 || b != s.shared && !s.isCurrent(b) {
			continue
		}
		for _, e := range due {
			s.judge(b, e, now)
		}
		_ = b.publish() // the next review tries again, and a lookup tells of a failure
	}
}

func (s *shelf) judge(b *book, e *entry, now time.Time) {
	e.reviewed = now.Unix()
	uses := b.uses(e)
	// The count starts again after a flush.
	isOpened := uses != e.Uses && uses != 0
	e.Uses = uses
	switch isOver := now.Unix() >= max(e.Expires, e.Seen+leastLife); {
	case isOpened || isOver && s.isBusy(e, now):
		b.touch(e, now.Unix())
	case isOver:
		b.forget(e)
	}
}

// census is the last walk through conntrack, in which each entry that had a connection was given its number.
// One that has just closed counts, since its client is likely to be back.
type census struct {
	flows  func(visit func(conntrack.Flow)) error
	number int
	stale  time.Time
}

// isBusy walks conntrack again only so often that a twentieth of the time goes to it.
func (s *shelf) isBusy(e *entry, now time.Time) bool {
	if now.After(s.census.stale) {
		began := time.Now()
		s.takeCensus()
		s.census.stale = now.Add(max(20*time.Since(began), 200*time.Millisecond))
	}
	return e.busy == s.census.number
}

func (s *shelf) takeCensus() {
	s.census.number++
	byAddress := map[netip.Addr]*book{}
	for _, b := range s.books {
		for _, t := range b.targets {
			byAddress[t.Container] = b
		}
	}
	// Without conntrack's list, only the counters show what is in use.
	_ = s.census.flows(func(f conntrack.Flow) {
		own := byAddress[f.Original.Source.Addr()]
		if own == nil {
			return
		}
		for _, b := range []*book{own, s.shared} {
			if e := b.known[f.Reply.Source.Addr()]; e != nil {
				e.busy = s.census.number
			}
		}
	})
}
