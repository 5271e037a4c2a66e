package node

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// SyncReport says what a sync did.
type SyncReport struct {
	// Moved lists the attachments whose policy changed.
	Moved    []names.Attachment `json:"moved"`
	Repaired []Repair           `json:"repaired"`
	Swept    []sweep.Finding    `json:"swept"`
	// Affected lists the open connections whose like now get another source.
	Affected []flows.Group `json:"affected"`
	// Ending lists, in a dry run, those that lose their gateway or uplink.
	Ending []Ending `json:"ending,omitempty"`
	// Serves names the gateways of which this node is a part.
	Serves []string `json:"serves,omitempty"`
	// FlushedFlows counts the conntrack entries that were deleted.
	FlushedFlows int      `json:"flushedFlows"`
	Warnings     []string `json:"warnings"`
	// Faults lists what could not be done. The rest was done all the same.
	Faults []string `json:"faults"`

	// Settings holds each network's current settings.
	Settings []*config.Settings `json:"-"`
	// AwaitsContainer is set if a network under masquerade: auto had none to send a test packet from.
	AwaitsContainer bool `json:"-"`
}

func (r *SyncReport) fault(err error) {
	if err != nil && !slices.Contains(r.Faults, err.Error()) {
		r.Faults = append(r.Faults, err.Error())
	}
}

func (r *SyncReport) warn(text string) {
	if !slices.Contains(r.Warnings, text) {
		r.Warnings = append(r.Warnings, text)
	}
}

// syncing is one sync.
type syncing struct {
	report SyncReport
	today  revisions.Today
	// before and after hold the live records as they were and as they are.
	before, after []*records.Record
	known         map[string]facts.Network
	doubts        served.Doubts
	// policies holds each network's current one, any of which may make the node a gateway.
	policies []desired.Role
	// tookOver is set if a network is no longer served.
	tookOver bool
}

func (n *Node) newSync() *syncing {
	return &syncing{known: map[string]facts.Network{}, doubts: n.Doubts, today: revisions.Today{Store: n.host.Revisions}, report: SyncReport{
		Moved: []names.Attachment{}, Repaired: []Repair{}, Swept: []sweep.Finding{}, Affected: []flows.Group{}, Warnings: []string{}, Faults: []string{},
	}}
}

// Sync moves running containers to the current policy files, repairs drift and
// sweeps. With flushFlows it then ends the flows whose source is no longer right.
func (n *Node) Sync(flushFlows bool) (SyncReport, error) {
	y := n.newSync()
	err := n.changing("sync", y.run)
	switch {
	case err != nil:
	case flushFlows:
		err = y.flushAffected()
	case len(y.report.Moved) > 0:
		y.listAffected()
	}
	return y.report, err
}

// PreviewSync reports what Sync would do, and changes nothing.
func (n *Node) PreviewSync() (SyncReport, error) {
	y := n.newSync()
	err := n.reading(y.run)
	if err == nil {
		y.listAffected()
	}
	return y.report, err
}

func (y *syncing) listAffected() {
	var err error
	y.report.Affected, err = flows.Between(y.today.Store, y.before, y.after).List()
	if err != nil {
		y.report.warn("cannot tell which open connections are affected: " + err.Error())
	}
}

// flushAffected needs no lock, and so lets ADDs go on while it walks the table.
func (y *syncing) flushAffected() (err error) {
	var conn nfnetlink.Conn
	defer conn.Close()
	tally := flows.Between(y.today.Store, y.before, y.after).Tally()
	y.report.FlushedFlows, err = conntrack.Delete(&conn, tally.Take)
	y.report.Affected = tally.Groups()
	return err
}

func (y *syncing) run(h *hold) error {
	h.Paths.Reviews = true
	all, unreadable, err := h.All()
	if err != nil {
		return err
	}
	for _, u := range unreadable {
		y.report.warn(u.Err.Error())
	}
	networks, err := h.Networks()
	if err != nil {
		return err
	}
	y.before, h.State.Relay = h.Liveness.Live(all), h.Stack.Relay()
	older := slices.Clone(h.State.OlderFlows)
	y.moveAll(h)
	y.followRanges(h)
	for _, r := range y.before {
		if !slices.Contains(networks, r.Network) {
			networks = append(networks, r.Network)
		}
	}
	for _, network := range networks {
		y.markGood(h, network)
	}
	y.findRole(h, networks)
	if h.readOnly {
		y.report.Ending, err = h.wouldEnd(y.after, y.policies)
		if err != nil {
			y.report.warn("cannot tell which open connections would end: " + err.Error())
		}
	}

	y.report.take(h.converge(scope{
		all:   &review{before: y.before, after: y.after, moved: len(y.report.Moved) > 0, older: older, asked: true},
		sweep: &sweep.Request{}, replay: true, tookOver: y.tookOver,
	}))
	if !h.readOnly {
		y.report.fault(pods.FollowRanges(h.Revisions, y.report.Settings, y.after))
	}
	if len(y.report.Faults) == 0 {
		h.State.LastGoodSync = time.Now().UTC()
	}
	return nil
}

func (r *SyncReport) take(done result) {
	r.Repaired = append(r.Repaired, done.repairs...)
	r.Swept = append(r.Swept, slices.DeleteFunc(done.swept.Findings, func(f sweep.Finding) bool { return !f.Removed })...)
	for _, err := range append(done.troubles, done.err, done.sweepErr) {
		r.fault(err)
	}
	for _, warning := range done.swept.Warnings {
		r.warn(warning.Error())
	}
	if done.untagged != nil {
		r.warn(done.untagged.Error())
	}
}

// findRole comes after the networks' own policies are marked good.
func (y *syncing) findRole(h *hold, networks []string) {
	found, err := h.Paths.FindRole(networks, h.Conflists(), !h.readOnly)
	y.report.fault(err)
	for _, rev := range found {
		y.policies = append(y.policies, desired.Role{Network: revisions.NodeNetwork, Revision: rev})
		y.report.Settings = append(y.report.Settings, rev.Settings)
	}
	for _, settings := range y.report.Settings {
		y.report.Serves = append(y.report.Serves, h.Paths.Serves(&settings.Egress)...)
	}
	slices.Sort(y.report.Serves)
	y.report.Serves = slices.Compact(y.report.Serves)
}

// markGood goes by the entry of the network's latest ADD, whatever older containers have.
func (y *syncing) markGood(h *hold, network string) {
	latest, err := h.Revisions.LastGood(network)
	for _, r := range slices.Backward(y.after) {
		if err != nil && r.Network == network {
			latest, err = h.Revisions.Of(r)
		}
	}
	if err != nil {
		return // the next ADD writes a torn one again
	}
	rev := y.current(h, network, latest)
	if rev == nil {
		return
	}
	y.ask(h, network, rev.Settings)
	y.policies = append(y.policies, desired.Role{Network: network, Revision: rev})
	if y.report.Settings = append(y.report.Settings, rev.Settings); !h.readOnly {
		y.report.fault(h.Revisions.MarkGood(network, rev))
	}
}

// current stores what old's conflist entry gives with today's files. It is nil if that cannot be had.
func (y *syncing) current(h *hold, network string, old *revisions.Revision) *revisions.Revision {
	rev, first, err := y.today.For(network, old)
	if err == nil && !h.readOnly {
		err = h.Revisions.Put(rev)
	}
	switch {
	case !first:
	case err != nil:
		h.State.PolicyErrors++
		y.report.fault(fmt.Errorf("network %s: %w", network, err))
	case rev.Fault != nil:
		h.State.PolicyErrors++
		y.report.fault(fmt.Errorf("network %s stays on its last good policy: %w", network, rev.Fault))
	case rev.Fresh:
		for _, warning := range rev.Warnings {
			y.report.warn(warning.String())
		}
	}
	if err != nil {
		return nil
	}
	return rev
}

// moveAll gives each live record the current revision, if it can have that.
func (y *syncing) moveAll(h *hold) {
	var changing []netip.Addr
	differs := make([]bool, len(y.before))
	for i, r := range y.before {
		moved, err := y.move(h, r)
		y.report.fault(err)
		y.after = append(y.after, moved)
		differs[i] = moved != r && h.Rules.Differ(r, moved)
		if differs[i] {
			changing = append(changing, r.Addrs()...)
		}
	}
	var unspared error
	if !h.readOnly {
		unspared = h.spareFlows(changing)
	}
	for i, r := range y.before {
		moved, err := y.after[i], unspared
		if moved == r {
			continue
		}
		if err == nil && !h.readOnly {
			err = pods.Save(h.Host, moved)
		}
		if err != nil {
			y.after[i] = r
			y.report.fault(cannotMove(r, err))
		} else if differs[i] {
			y.noteMove(h, r, moved)
		}
	}
}

func cannotMove(r *records.Record, cause error) error {
	return fmt.Errorf("network %s: containers stay on their policy: %w", r.Network, cause)
}

func (y *syncing) noteMove(h *hold, r, moved *records.Record) {
	if r.Container.Served && !moved.Container.Served && r.Revision == moved.Revision {
		y.tookOver = true
	}
	y.report.Moved = append(y.report.Moved, r.Attachment)
	if !h.readOnly {
		h.Logs.About(r.Attachment, moved.Log()).Info("moved to the current policy", "revision", moved.Revision)
	}
}

// move returns the record as it should be, which is r itself if that is no change. It does not store it.
func (y *syncing) move(h *hold, r *records.Record) (*records.Record, error) {
	old, err := h.Revisions.Of(r)
	if err != nil {
		return r, err
	}
	rev := y.current(h, r.Network, old)
	if rev == nil {
		return r, nil
	}
	told := *pods.Named(r)
	if told.Unnamed != nil && rev.Settings.GoesByNames() {
		y.report.warn(fmt.Sprintf("%s is known only by its lease from host-local, so no workload or request applies to it; restart it", r.Attachment))
	}
	told.Container.Served, told.Relay = y.ask(h, r.Network, rev.Settings).Served, h.State.Relay
	moved, err := pods.Moved(h.Revisions, &told, rev)
	hasNews := told.Container.Served != r.Container.Served || told.Relay != r.Relay || told.Unnamed != r.Unnamed
	if err != nil || moved == &told && !hasNews {
		return r, err
	}
	p, err := h.Revisions.NamedPolicyOf(moved)
	if err == nil {
		err = h.checkFeatures(moved, rev, &p)
	}
	if err != nil {
		return r, cannotMove(r, err)
	}
	if _, err := rev.Settings.NamedPolicy(moved.Container); err != nil {
		y.report.warn(fmt.Sprintf("the request of %s is withdrawn: %v", r.Attachment, err))
	}
	return moved, nil
}
