package pods

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/revisions"
)

// askForGateways has ip-masq-kube watch the Nodes that the gateways have, and those that they admit.
func askForGateways(store *revisions.Store, s *config.Settings) error {
	err := store.Cluster().WantSelections(s.Egress.Selectors())
	if s.Egress.AdmitsNodes() {
		err = errors.Join(err, store.Cluster().WantRanges())
	}
	return err
}

// gatewaysKnown reports whether it has answered. Until then their connections are dropped.
func gatewaysKnown(store *revisions.Store, s *config.Settings) bool {
	isUnknown := func(c facts.Choice) bool { return c.Selection == nil }
	return !slices.ContainsFunc(store.Cluster().Choices(&s.Egress), isUnknown) && (!s.Egress.AdmitsNodes() || store.Cluster().HasRanges())
}

// followSelectors is FollowRanges for the gateways' nodeSelectors.
func followSelectors(store *revisions.Store, networks []*config.Settings) error {
	var selectors []string
	for _, s := range networks {
		selectors = append(selectors, s.Egress.Selectors()...)
	}
	return errors.Join(store.Cluster().WantSelections(selectors), store.Cluster().ReleaseSelections(selectors, 2*longestWait))
}
