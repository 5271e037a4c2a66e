package node

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// SyncReport says what a sync did.
type SyncReport struct {
	// Moved lists the attachments whose policy changed.
	Moved    []names.Attachment `json:"moved"`
	Repaired []Repair           `json:"repaired"`
	Swept    []Finding          `json:"swept"`
	// FlushedFlows counts the conntrack entries that were deleted.
	FlushedFlows int      `json:"flushedFlows"`
	Warnings     []string `json:"warnings"`
	// Faults lists what could not be done. The rest was done all the same.
	Faults []string `json:"faults"`

	// Settings holds each network's current settings.
	Settings []*config.Settings `json:"-"`
}

// Repair is drift that was put right.
type Repair struct {
	Place string `json:"place"`
	Drift string `json:"drift"`
}

// syncing is a sync under the lock.
type syncing struct {
	*turn
	SyncReport
	// current maps a revision's ID to today's for the same entry; nil if it has none.
	current map[string]*revisions.Revision
	live    []*records.Record
	// before holds the records that were moved, as they were.
	before map[names.Key]*records.Record
}

// Sync moves running containers to the current policy files, repairs drift and
// sweeps. With flushFlows it then ends the flows whose source is no longer right.
func (n *Node) Sync(flushFlows bool) (SyncReport, error) {
	t, err := n.begin("sync")
	if err != nil {
		return SyncReport{}, err
	}
	s := syncing{
		turn: t, current: map[string]*revisions.Revision{}, before: map[names.Key]*records.Record{},
		SyncReport: SyncReport{Moved: []names.Attachment{}, Repaired: []Repair{}, Swept: []Finding{}, Warnings: []string{}, Faults: []string{}},
	}
	err = s.run()
	t.end()
	if err == nil && flushFlows {
		s.FlushedFlows, err = n.flushOutdatedFlows(s.live, s.before)
	}
	return s.SyncReport, err
}

func (s *syncing) fault(err error) {
	if err != nil && !slices.Contains(s.Faults, err.Error()) {
		s.Faults = append(s.Faults, err.Error())
	}
}

func (s *syncing) run() error {
	if err := s.inNodeNamespace(); err != nil {
		return err
	}
	all, unreadable, err := s.store.All()
	if err != nil {
		return err
	}
	for _, u := range unreadable {
		s.Warnings = append(s.Warnings, u.Err.Error())
	}
	s.live = liveAmong(all, s.bootID)
	// Saving a revision marks it as the last good. The newest entry must keep that mark.
	newest, err := s.lastGood()
	if err != nil {
		return err
	}
	for i, r := range s.live {
		moved, err := s.move(r)
		if s.fault(err); moved != nil {
			s.live[i], s.before[r.Key()] = moved, r
		}
	}
	for network, old := range newest {
		if rev := s.upToDate(network, old); rev != nil {
			s.fault(s.revisions.Save(network, rev))
			s.Settings = append(s.Settings, rev.Settings)
		}
	}
	for _, place := range s.placesInUse(s.live) {
		s.fault(s.mend(place))
	}

	findings, err := s.sweepAll(SweepOptions{}, false)
	s.fault(err)
	s.Swept = append(s.Swept, slices.DeleteFunc(findings, func(f Finding) bool { return !f.Removed })...)
	if len(s.Faults) == 0 {
		s.state.LastGoodSync = time.Now().UTC()
	}
	return nil
}

func (n *Node) lastGood() (map[string]*revisions.Revision, error) {
	networks, err := n.revisions.Networks()
	found := map[string]*revisions.Revision{}
	for _, network := range networks {
		// One that is torn is written again by the next ADD, or for a live record.
		if rev, err := n.revisions.LastGood(network); err == nil {
			found[network] = rev
		}
	}
	return found, err
}

// upToDate returns what old's conflist entry gives with today's files.
func (s *syncing) upToDate(network string, old *revisions.Revision) *revisions.Revision {
	id := network + "/" + old.ID
	if rev, resolved := s.current[id]; resolved {
		return rev
	}
	rev, err := s.revisions.Resolve(network, old.Entry, old.Wrapped)
	if err == nil {
		err = s.revisions.Save(network, rev)
	}
	if err != nil {
		s.state.PolicyErrors++
		s.fault(fmt.Errorf("network %s: %w", network, err))
		s.current[id] = nil
		return nil
	}
	if rev.Fault != nil {
		s.state.PolicyErrors++
		s.fault(fmt.Errorf("network %s stays on its last good policy: %w", network, rev.Fault))
	}
	if rev.Fresh {
		for _, warning := range rev.Warnings {
			s.Warnings = append(s.Warnings, warning.String())
		}
	}
	if known := s.loaded[rev.ID]; known != nil {
		// Lists are flattened once for each copy of them, so keep to one.
		rev.Settings = known.Settings
	}
	s.current[id] = rev
	return rev
}

// move saves a record with the current revision, and returns nil if it has that.
func (s *syncing) move(r *records.Record) (*records.Record, error) {
	old, err := s.Revision(r)
	if err != nil {
		return nil, err
	}
	rev := s.upToDate(r.Network, old)
	if rev == nil || rev.ID == r.Revision && r.Layout == plan.CurrentLayout {
		return nil, nil
	}
	moved := *r
	s.use(&moved, rev)
	p, err := s.Policy(&moved)
	if err == nil {
		err = s.fit(&moved, rev.Settings, &p)
	}
	if err == nil && moved.Untagged() != r.Untagged() {
		err = s.editMapping(func(m records.Mapping) {
			delete(m, iptables.ContainerChain(r.Key()))
			noteUntagged(m, []*records.Record{&moved})
		})
	}
	if err == nil {
		err = s.store.Save(&moved)
	}
	if err != nil {
		return nil, fmt.Errorf("network %s: containers stay on their policy: %w", r.Network, err)
	}
	if _, err := rev.Settings.Policy(r.Container); err != nil {
		s.Warnings = append(s.Warnings, fmt.Sprintf("the request of %s is withdrawn: %v", r.Attachment, err))
	}
	if !bytes.Equal(s.fingerprint(r), s.fingerprint(&moved)) {
		s.Moved = append(s.Moved, r.Attachment)
		s.logFor(r.Attachment, &moved).Info("moved to the current policy", "revision", rev.ID)
	}
	return &moved, nil
}

// fingerprint changes when a record's rules do, and not for an edited comment.
func (t *turn) fingerprint(r *records.Record) []byte {
	var hashes []byte
	for _, place := range r.RuleSets() {
		e, _ := t.entry(r, place)
		if e == nil {
			continue
		}
		hashes = fmt.Append(hashes, e.Missing)
		for _, a := range e.Addresses {
			for _, chain := range a.Program {
				if chain != nil {
					hashes = append(hashes, chain.Hash...)
				}
			}
		}
	}
	return hashes
}

// mend brings one place into line with the records, in one transaction.
func (s *syncing) mend(place backend.RuleSet) error {
	drift, err := s.placeDrift(place, s.live, s.before)
	if err != nil {
		return err
	}
	if len(drift) == 0 && len(s.Moved) == 0 && s.views[place].Intact(s.state.Stamp(place)) {
		return nil
	}
	repairs := s.state.DriftRepairs
	err = s.change(place, s.with(s.live, place, backend.Change{Thorough: true}))
	if err == nil && len(drift) > 0 {
		s.state.DriftRepairs = repairs + 1
		s.Repaired = append(s.Repaired, Repair{place.String(), Summary(drift)})
	}
	return err
}

// placeDrift compares a place with the records, or with what they were before a move.
func (t *turn) placeDrift(place backend.RuleSet, live []*records.Record, before map[names.Key]*records.Record) ([]string, error) {
	view, err := t.view(place)
	if err != nil {
		return nil, err
	}
	held := map[names.Key]bool{}
	for _, h := range view.Installed() {
		held[h.Key] = true
	}
	var drift []string
	for _, r := range live {
		if old := before[r.Key()]; old != nil {
			r = old
		}
		e, err := t.entry(r, place)
		if err != nil {
			continue // the loss of a policy is reported by itself
		}
		if e == nil {
			if r.Backend == place.Backend && held[r.Key()] {
				drift = append(drift, fmt.Sprintf("%s has rules that its policy does not ask for", r.Attachment))
			}
			continue
		}
		faults, err := view.Diff(*e)
		if err != nil {
			return nil, err
		}
		drift = append(drift, faults...)
	}
	if len(drift) == 0 && !view.InPlace() {
		drift = []string{"our jumps are out of place"}
	}
	slices.Sort(drift)
	return slices.Compact(drift), nil
}

// LooksFlushed reports, by netlink alone, whether nftables has lost our rules.
// It takes no lock, so during a change it may raise a false alarm.
func (n *Node) LooksFlushed() bool {
	t, err := n.peek()
	if err != nil {
		return false
	}
	defer t.end()
	return slices.ContainsFunc(t.state.Stamps, func(stamp backend.Stamp) bool {
		switch stamp.RuleSet.Backend {
		case backend.NFTables:
			table, _ := t.table(stamp.RuleSet)
			_, err := table.Add(nil, stamp)
			return err != nil
		case backend.IPTablesNFT:
			return !iptables.HoldsInNFTables(&t.conn, stamp, stamp.Chains)
		default:
			return false
		}
	})
}
