package explain

import (
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Workload is an entry of workloads, and why it matches.
type Workload struct {
	Index int `json:"index"`
	policy.Origin
	Reasons []string `json:"reasons"`
}

func (a *Answer) addWorkload(s *config.Settings, c config.Container) {
	choice := s.Choose(c)
	for i := range s.Workloads {
		if w := &s.Workloads[i]; w == choice.Workload {
			a.Workload = &Workload{i, w.Origin, w.Reasons(c)}
		}
	}
	if d := choice.Doubt; d != nil {
		a.note("the %s's labels are not known yet, so the %s at %s is passed over", d.Of, d.Of.Key(), config.Place(d.Origin))
	}
	if s.NamesCluster && c.Ranges == nil {
		a.note("%s", pods.NoRanges)
	}
}

// compareWithCluster adds what a sync would change, or could not, by today's labels and Nodes.
func (a *Answer) compareWithCluster(store *revisions.Store, r *records.Record, given, today *revisions.Revision) {
	moved, err := pods.Moved(store, r, today)
	switch {
	case err != nil:
		a.note("%v", err)
	case !today.SameInput(given):
	case given.Settings.Workload(moved.Container) != given.Settings.Workload(r.Container):
		a.note("by today's labels this container has another workload; ip-masq sync moves it")
	case moved.Container.RangesID != r.Container.RangesID || store.RangesOutdated(r.Container):
		a.note("the cluster's Nodes have changed since this container got its rules; ip-masq sync applies them")
	}
}
