package doctor

import (
	"errors"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/rules/backend"
)

// Survey is the state of a node at one moment.
type Survey struct {
	*inventory.Snapshot
	Networks []NetworkSurvey
	// Drifts holds what differs from the records.
	Drifts map[backend.RuleSet][]string
	// Sweep is what a sweep would find.
	Sweep  sweep.Report
	Kernel backend.Survey
	// Unread says what of ours could not be looked at.
	Unread error
}

// NetworkSurvey is a network's configuration, and what comes of it here.
type NetworkSurvey struct {
	inventory.Network
	// Unusable is set if a new container would be refused for want of a back end.
	Unusable error
	// Outdated counts the containers whose rules a sync would change.
	Outdated int
}

// takeSurvey looks at everything and changes nothing.
func takeSurvey(host session.Host) (*Survey, error) {
	s, err := host.BeginReading()
	if err != nil {
		return nil, err
	}
	defer s.End()
	survey := &Survey{Drifts: map[backend.RuleSet][]string{}}
	if survey.Snapshot, err = inventory.Of(s); err != nil {
		return nil, err
	}
	if err := s.Liveness.AtHome(survey.Records); err != nil {
		return nil, err
	}
	var sweepErr, kernelErr error
	survey.Sweep, sweepErr = sweep.Run(s, sweep.Request{Everywhere: true, Leases: true})
	survey.Kernel, kernelErr = s.Kernel.Survey()
	errs := []error{sweepErr, kernelErr, survey.addNetworks(s)}
	for _, set := range s.Rules.InUse(survey.Live) {
		drift, err := s.Rules.Drift(set, survey.Live)
		survey.Drifts[set], errs = drift.All(), append(errs, err)
	}
	survey.Unread = errors.Join(errs...)
	return survey, nil
}

func (survey *Survey) addNetworks(s *session.Session) error {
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
		survey.Networks = append(survey.Networks, n)
	}
	return err
}
