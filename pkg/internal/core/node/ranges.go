package node

import (
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
)

func hasRangesInForce(r *records.Record) bool { return r.Container.RangesID == config.RangesInForce }

// dropUnusedRanges gives the first container of a boot today's ranges, and not those of the last sync.
func (h *hold) dropUnusedRanges() error {
	if len(h.State.Stamps) > 0 {
		return nil
	}
	live, err := h.Live()
	if err != nil || slices.ContainsFunc(live, hasRangesInForce) {
		return err
	}
	return h.Revisions.ForgetRangesInForce()
}

// followRanges puts the cluster's ranges of today in force. No record changes: converge
// edits the elements of the sets, and judges flows by before and after, which keep their own versions.
func (y *syncing) followRanges(h *hold) {
	first := slices.IndexFunc(y.after, hasRangesInForce)
	if first < 0 {
		if !h.readOnly {
			y.report.fault(h.Revisions.ForgetRangesInForce())
		}
		return
	}
	today := h.Revisions.NewerRanges()
	if today == nil {
		return
	}
	old := h.Revisions.WithRanges(y.after[first].Container).Ranges.Pin()
	stale, after := pinned(y.after, old), pinned(y.after, today.Pin())
	var moved []*records.Record
	var addrs []netip.Addr
	for i, r := range after {
		if hasRangesInForce(r) && h.Rules.Differ(stale[i], r) {
			moved, addrs = append(moved, r), append(addrs, r.Addrs()...)
		}
	}
	if err := h.putTodaysRanges(addrs); err != nil {
		y.report.fault(fmt.Errorf("containers stay on the cluster's earlier ranges: %w", err))
		return
	}
	y.before, y.after = pinned(y.before, old), after
	for _, r := range moved {
		y.noteNewRanges(h, r)
	}
}

// putTodaysRanges spares the flows of the addresses that this concerns.
func (h *hold) putTodaysRanges(concerned []netip.Addr) error {
	if h.readOnly {
		return nil
	}
	if err := h.spareFlows(concerned); err != nil {
		return err
	}
	return h.Revisions.PutTodaysRanges()
}

func (y *syncing) noteNewRanges(h *hold, r *records.Record) {
	if !slices.Contains(y.report.Moved, r.Attachment) {
		y.report.Moved = append(y.report.Moved, r.Attachment)
	}
	rev, err := h.Revisions.Of(r)
	if err != nil {
		return // the move has told of it
	}
	if _, err := rev.Settings.NamedPolicy(r.Container); err != nil {
		y.report.warn(fmt.Sprintf("the request of %s is withdrawn: %v", r.Attachment, err))
	}
}

// pinned returns some records, with a copy that keeps one version for each that has the ranges in force.
func pinned(some []*records.Record, ranges *config.ClusterRanges) []*records.Record {
	copies := slices.Clone(some)
	for i, r := range some {
		if hasRangesInForce(r) {
			copies[i] = new(*r)
			copies[i].Container.Ranges = ranges
		}
	}
	return copies
}
