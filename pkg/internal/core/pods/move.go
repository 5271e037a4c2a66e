package pods

import (
	"cmp"
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Moved returns the record as a sync to rev would leave it: r itself if that is no
// change, or with an error if to move the container would be a guess.
func Moved(store *revisions.Store, r *records.Record, rev *revisions.Revision) (moved *records.Record, err error) {
	next := *r
	rev.Assign(&next)
	// An earlier release's record lacks NETWORK_NAME.
	_, network := names.SplitNetwork(r.Network)
	next.Container.Given.Network = cmp.Or(r.Container.Given.Network, network)
	next.Container, err = Describe(store, rev.Settings, next.Container)
	if err != nil {
		return r, fmt.Errorf("a running pod stays on its policy: %w", err)
	}
	// One that started without the ranges loses nothing by going on so.
	if old, err := store.Of(r); err == nil && !NeedsRanges(store, old.Settings, r.Container) {
		if err := RequireRanges(store, rev.Settings, next.Container); err != nil {
			return r, fmt.Errorf("running pods stay on their policy: %w", err)
		}
	}
	if next.Revision == r.Revision && next.Layout == r.Layout && next.Container.ByName == r.Container.ByName &&
		next.Container.RangesID == r.Container.RangesID && next.Container.Labels.Equal(r.Container.Labels) {
		return r, nil
	}
	return &next, nil
}

// Save stores a moved record, after the ranges that it names.
func Save(host inventory.Host, moved *records.Record) error {
	if err := host.Revisions.PutRanges(moved.Container); err != nil {
		return err
	}
	return host.Records.Update(moved)
}

// AnyBehind reports whether a sync would give one of some live containers another
// workload, other ranges or a policy that it has been waiting for.
func AnyBehind(store *revisions.Store, live []*records.Record) bool {
	today := revisions.Today{Store: store}
	return slices.ContainsFunc(live, func(r *records.Record) bool { return needsSync(&today, r) })
}

func needsSync(today *revisions.Today, r *records.Record) bool {
	rev, err := today.Store.Of(r)
	if err == nil {
		rev, _, err = today.For(r.Network, rev)
	}
	if err != nil {
		return false // a sync could not mend it, and the next one tells of it
	}
	moved, _ := Moved(today.Store, r, rev)
	return moved.Revision != r.Revision || IsBehind(rev.Settings, r, moved)
}

// IsBehind reports whether a move under the same settings brings another workload or other ranges.
func IsBehind(s *config.Settings, r, moved *records.Record) bool {
	return moved.Container.RangesID != r.Container.RangesID || s.Workload(moved.Container) != s.Workload(r.Container)
}

// FollowRanges has ip-masq-kube watch all Nodes just while their ranges can matter on one of the networks.
// Under masquerade: auto they always can, since a served network may stop being so. It does
// the same for the Nodes that gateways select.
func FollowRanges(store *revisions.Store, networks []*config.Settings, live []*records.Record) error {
	// Older containers may have other settings than their network's.
	inUse := slices.Clone(networks)
	for _, r := range live {
		if rev, err := store.Of(r); err == nil && !slices.Contains(inUse, rev.Settings) {
			inUse = append(inUse, rev.Settings)
		}
	}
	if err := followSelectors(store, inUse); err != nil {
		return err
	}
	if slices.ContainsFunc(networks, func(s *config.Settings) bool { return NeedsRanges(store, s, config.Container{}) }) ||
		slices.ContainsFunc(inUse, func(s *config.Settings) bool { return s.Egress.AdmitsNodes() }) ||
		slices.ContainsFunc(live, func(r *records.Record) bool { return r.Container.RangesID != "" }) {
		return store.Cluster().WantRanges()
	}
	return store.Cluster().ReleaseRanges(2 * longestWait)
}
