package doctor

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/leases"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/tools/install"
)

// Survey is the state of a node at one moment.
type Survey struct {
	*inventory.Snapshot
	Networks []NetworkSurvey
	// Drifts holds what differs from the records.
	Drifts map[backend.RuleSet][]string
	// Sweep is what a sweep would find.
	Sweep  sweep.Report
	Leases leases.Report
	Kernel backend.Survey
	Census links.Census
	Paths  PathSurvey
	Guard  GuardSurvey
	Hosts  HostsSurvey
	// Taken is when the records were read.
	Taken time.Time

	Conflists []ConflistSurvey
	Copies    []install.Copy
	Netavark  bool
	// Unread says what of ours could not be looked at.
	Unread error
	// unchecked holds, by check, why it lacks what it judges by.
	unchecked map[string]error
}

// note takes the result of reading what some checks judge by.
func (survey *Survey) note(err error, checks ...string) {
	survey.Unread = errors.Join(survey.Unread, err)
	for _, check := range checks {
		survey.unchecked[check] = cmp.Or(survey.unchecked[check], err)
	}
}

// NetworkSurvey is a network's configuration, and what comes of it here.
type NetworkSurvey struct {
	inventory.Network
	// Unusable is set if a new container would be refused for want of a back end.
	Unusable error
	// AutoCures is set if it would not be with backend and comments on auto.
	AutoCures bool
	// Outdated counts the containers whose rules a sync would change.
	Outdated int
}

func (n NetworkSurvey) isWrapped() bool { return n.Current != nil && n.Current.Wrapped }

// network returns one that has come through us, or nil.
func (survey *Survey) network(name string) *NetworkSurvey {
	if i := slices.IndexFunc(survey.Networks, func(n NetworkSurvey) bool { return n.Name == name }); i >= 0 {
		return &survey.Networks[i]
	}
	return nil
}

// takeSurvey looks at everything and changes nothing.
func takeSurvey(n *node.Node) (survey *Survey, err error) {
	err = n.Read(func(v *node.View) error {
		survey, err = surveyOf(v)
		return err
	})
	return survey, err
}

func surveyOf(s *node.View) (*Survey, error) {
	snapshot, err := s.Snapshot()
	if err != nil {
		return nil, err
	}
	survey := &Survey{Snapshot: snapshot, Taken: time.Now(), Drifts: map[backend.RuleSet][]string{}, unchecked: map[string]error{}}
	if err := s.Liveness.AtHome(survey.Records); err != nil {
		return nil, err
	}
	survey.Sweep, err = s.DrySweep(sweep.Request{Everywhere: true})
	survey.note(err, staleCheck, leasesCheck)
	survey.Leases, err = leases.Release(s.Inventory, survey.Sweep, true)
	survey.note(err, leasesCheck)
	survey.Kernel, err = s.Kernel.Survey()
	survey.note(err, backendCheck, rivalsCheck)
	survey.Census = s.Liveness.TakeCensus()
	survey.note(survey.addNetworks(s), policyCheck)
	survey.note(survey.addPaths(s), gatewaysCheck)
	survey.note(survey.addGuard(s))
	survey.note(survey.addHosts(s), hostsCheck)
	survey.note(survey.addInstallation(), installCheck)
	for _, set := range s.Rules.InUse(survey.Live) {
		drift, err := s.Rules.Drift(set, survey.Live)
		survey.Drifts[set] = drift.All()
		survey.note(err, driftCheck)
	}
	return survey, nil
}

func (survey *Survey) addNetworks(s *node.View) error {
	outdated := map[string]int{}
	for _, r := range survey.Live {
		moved := *r
		if rev, err := survey.Today(r); err == nil {
			rev.Assign(&moved)
		}
		if (moved.Revision != r.Revision || moved.Layout != r.Layout) && s.Rules.Differ(r, &moved) {
			outdated[r.Network]++
		}
	}
	networks, err := survey.Snapshot.Networks()
	for _, network := range networks {
		n := NetworkSurvey{Network: network, Outdated: outdated[network.Name]}
		if n.Current != nil {
			n.Unusable = s.Rules.CanAdd(n.Current.Settings)
		}
		if n.Unusable != nil {
			onAuto := *n.Current.Settings
			onAuto.Backend, onAuto.Comments = "auto", "auto"
			n.AutoCures = s.Rules.CanAdd(&onAuto) == nil
		}
		survey.Networks = append(survey.Networks, n)
	}
	return err
}
