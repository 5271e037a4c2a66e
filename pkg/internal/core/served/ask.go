package served

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
)

// A served network stops being so only after two looks this far apart, so that
// the other program's reload changes nothing.
const (
	pause = time.Second
	// WatcherPause is longer, and the watcher does not sleep through it.
	WatcherPause = 5 * time.Second
)

// Doubts holds when a served network first showed no masquerader.
type Doubts map[string]time.Time

// Question is about one network.
type Question struct {
	Network string
	// Main is its main plugin, if the caller has read the conflist.
	Main    string
	Senders []Sender
	// Doubts, if not nil, leaves the second look to a later question.
	Doubts Doubts
}

// Ask sends a test packet, and stores what is then known unless the session only reads.
// With no answer the last one holds. The error is ErrNoContainer, or the disk's.
func Ask(s *session.Session, q Question) (facts.Network, error) {
	known := s.Host.Facts.Network(q.Network)
	known.Main = cmp.Or(q.Main, mainPlugin(s.Host.Conflists(), q.Network), known.Main)
	answer, trouble := look(s.Host.Records, q.Senders)
	if answer == facts.Untouched && known.Answer == facts.Masqueraded {
		answer = q.confirm(s.Host.Records)
	} else {
		delete(q.Doubts, q.Network)
	}
	noContainer := errors.Is(trouble, ErrNoContainer)
	switch {
	case answer != "":
		known.Answer, known.Trouble = answer, ""
		s.State.Network(q.Network).Asked = true
	case known.Answer == "" && known.Trouble == "" && !noContainer:
		known.Trouble = trouble.Error()
	}
	var err error
	if !s.ReadOnly {
		err = s.Host.Facts.Put(known)
	}
	if err == nil && noContainer {
		err = ErrNoContainer
	}
	return known, err
}

// confirm returns the second look's answer, or "" if there is none yet.
func (q Question) confirm(store records.Store) facts.Answer {
	if q.Doubts == nil {
		time.Sleep(pause)
		answer, _ := look(store, q.Senders)
		return answer
	}
	first, doubted := q.Doubts[q.Network]
	switch {
	case !doubted:
		q.Doubts[q.Network] = time.Now()
	case time.Since(first) >= WatcherPause:
		delete(q.Doubts, q.Network)
		return facts.Untouched
	}
	return ""
}

func mainPlugin(networks []conflist.Network, name string) string {
	if i := slices.IndexFunc(networks, func(n conflist.Network) bool { return n.Name == name }); i >= 0 {
		return networks[i].Main
	}
	return ""
}

// Senders returns a network's part of some live records.
func Senders(live []*records.Record, network string) (senders []Sender) {
	for _, r := range live {
		if r.Network == network {
			senders = append(senders, Sender{Record: r})
		}
	}
	return senders
}

// Follow gives a network's running containers what has become known of it. They keep their revision.
func Follow(s *session.Session, known facts.Network, live []*records.Record) error {
	var moved []*records.Record
	for _, r := range live {
		rev, err := s.Host.Revisions.Of(r)
		if r.Network != known.Name || err != nil || Judge(known, rev.Settings).Served == r.Container.Served {
			continue
		}
		next := *r
		next.Container.Served = !r.Container.Served
		s.Host.Revisions.NoteChange(r, &next)
		if err := s.Host.Records.Update(&next); err != nil {
			return err
		}
		s.State.NoteOlderFlows(r.Addrs())
		moved = append(moved, &next)
		NoteTakeOver(s, r, &next)
	}
	return s.Rules.Reconcile(s.Rules.Needed(moved...), ruleset.Goal{Records: moved})
}

// NoteTakeOver counts it as a repair when we take a container over from a masquerader
// that has gone, so that the flows that it left untranslated are ended.
func NoteTakeOver(s *session.Session, before, after *records.Record) {
	if before.Container.Served && !after.Container.Served && before.Revision == after.Revision {
		s.Rules.Repaired = true
	}
}

// Review asks about each network that has a container under auto. It comes after
// a repair, since whatever took our rules may have taken the other program's.
func Review(s *session.Session) error {
	all, _, err := s.Host.Records.All()
	live, errs := s.Liveness.Live(all), []error{err}
	asked := map[string]bool{}
	for _, r := range live {
		if rev, err := s.Host.Revisions.Of(r); asked[r.Network] || err != nil || !rev.Settings.Auto() {
			continue
		}
		asked[r.Network] = true
		known, err := Ask(s, Question{Network: r.Network, Senders: Senders(live, r.Network)})
		errs = append(errs, err, Follow(s, known, live))
	}
	return errors.Join(errs...)
}
