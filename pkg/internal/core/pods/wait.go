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
	if err := askForRanges(store, s, c); err != nil {
		return err
	}
	began := time.Now()
	defer func() { w.spent += time.Since(began) }()
	for ; ; time.Sleep(poll) {
		described, noLabels := Describe(store, s, c)
		noRanges := RequireRanges(store, s, c)
		// Any pod can take a name like a static one's, so that one waits too.
		inDoubt := described.ByName && s.Choose(described).Doubt != nil
		coming := noLabels != nil || (noRanges != nil || inDoubt || !gatewaysKnown(store, s)) && store.Cluster().NewsMayCome()
		switch {
		case coming && w.spent+time.Since(began) < longestWait:
		case running:
			return cmp.Or(noLabels, noRanges)
		default:
			return noLabels
		}
	}
}

// AskForRanges has ip-masq-kube watch all Nodes if their ranges can matter under the settings, and those that gateways select.
func AskForRanges(store *revisions.Store, s *config.Settings) error {
	return askForRanges(store, s, config.Container{})
}

func askForRanges(store *revisions.Store, s *config.Settings, c config.Container) error {
	if err := askForGateways(store, s); err != nil || !NeedsRanges(store, s, c) {
		return err
	}
	return store.Cluster().WantRanges()
}
