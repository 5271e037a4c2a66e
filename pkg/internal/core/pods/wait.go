package pods

import (
	"cmp"
	"time"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/revisions"
)

const (
	longestWait = 5 * time.Second
	poll        = 10 * time.Millisecond
)

// Waiter waits for ip-masq-kube, for 5 s over all its calls: an install may adopt hundreds of pods.
type Waiter struct{ spent time.Duration }

// Await returns once c can be described, or with the reason why it cannot. Call it without the node lock.
//
// A new pod does without ranges that were never known, so that it can start
// while the DaemonSet is down. A running one has a source already, and keeps it.
func (w *Waiter) Await(store *revisions.Store, s *config.Settings, c config.Container, running bool) error {
	if err := AskForRanges(store, s); err != nil {
		return err
	}
	began := time.Now()
	defer func() { w.spent += time.Since(began) }()
	for ; ; time.Sleep(poll) {
		_, noLabels := Describe(store, s, c)
		noRanges := RequireRanges(store, s, c)
		coming := noLabels != nil || noRanges != nil && store.Cluster().HasWriter()
		switch {
		case coming && w.spent+time.Since(began) < longestWait:
		case running:
			return cmp.Or(noLabels, noRanges)
		default:
			return noLabels
		}
	}
}

// AskForRanges has ip-masq-kube watch all Nodes if the settings name their ranges.
func AskForRanges(store *revisions.Store, s *config.Settings) error {
	if !s.NamesCluster {
		return nil
	}
	return store.Cluster().WantRanges()
}
