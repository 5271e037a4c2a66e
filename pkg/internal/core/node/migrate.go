package node

import (
	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
)

// migrate gives a container that an earlier release started this release's rules for the policy that it has.
func (n *Node) migrate(a names.Attachment) error {
	if r, _ := n.host.Records.Load(a.Key()); r == nil || r.IsCurrent() {
		return nil
	}
	return n.host.Locked("CHECK "+a.ContainerID, func(s *session.Session) error {
		r, _ := n.host.Records.Load(a.Key()) // CHECK tells of a record that it cannot read
		if r != nil && s.FirstName(r) != nil {
			r = s.FirstName(r)
		}
		if r == nil || r.IsCurrent() || !s.Liveness.IsLive(r) {
			return nil
		}
		defer afterRepair(s)
		return migrateRecord(s, r)
	})
}

// migrateRecord changes the rules first. After a kill between the two, the record is migrated again.
func migrateRecord(s *session.Session, old *records.Record) error {
	rev, err := s.Host.Revisions.Of(old)
	if err != nil {
		return err
	}
	p, err := s.Host.Revisions.PolicyOf(old)
	if err != nil {
		return err
	}
	r := *old
	r.Layout, r.Relay = plan.CurrentLayout, s.Host.Stack.Relay()
	if err := s.Rules.CheckFeatures(&r, rev.Settings, &p); err != nil {
		return err
	}
	if paths.Uses(&p) || s.State.Paths != nil {
		if _, err := s.Rules.SettlePaths(); err != nil {
			return err
		}
	}
	s.Guard.Doubt()
	s.State.NoteOlderFlows(r.Addrs())
	if err := s.Rules.Reconcile(r.RuleSets(), ruleset.Goal{Records: []*records.Record{&r}}); err != nil {
		return err
	}
	return s.Host.Records.Update(&r)
}
