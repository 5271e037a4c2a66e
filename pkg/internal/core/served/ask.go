package served

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"ip-masq/pkg/internal/core/inventory"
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
	// DryRun stores nothing.
	DryRun bool
}

// Ask sends a test packet, and stores what is then known.
// If it is not answered, the last answer holds. The error is ErrNoContainer, or the disk's.
func Ask(host inventory.Host, q Question) (known facts.Network, answered bool, err error) {
	known = host.Facts.Network(q.Network)
	known.Main = cmp.Or(q.Main, mainPlugin(host.Conflists(), q.Network), known.Main)
	answer, trouble := look(host.Records, q.Senders)
	if answer == facts.Untouched && known.Answer == facts.Masqueraded {
		answer = q.confirm(host.Records)
	} else {
		delete(q.Doubts, q.Network)
	}
	noContainer := errors.Is(trouble, ErrNoContainer)
	switch {
	case answer != "":
		known.Answer, known.Trouble = answer, ""
	case known.Answer == "" && known.Trouble == "" && !noContainer:
		known.Trouble = trouble.Error()
	}
	if !q.DryRun {
		err = host.Facts.Put(known)
	}
	if err == nil && noContainer {
		err = ErrNoContainer
	}
	return known, answer != "", err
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
