package node

import (
	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/rules/plan"
)

// Repair makes the kernel follow the records again if it differs from a live
// attachment's, and brings back what the wrapper's plugins have lost.
func (n *Node) Repair(a names.Attachment) error {
	return n.changing("CHECK "+a.ContainerID, func(h *hold) error {
		r, err := h.Records.Load(a.Key())
		if err != nil || r == nil || !h.Liveness.IsLive(r) {
			return err
		}
		s := scope{replay: true, checked: a.Key()}
		faults, unchecked := h.Faults(r)
		if len(faults) > 0 {
			live, err := h.Live()
			if err != nil {
				return err
			}
			s.all = &review{before: live, after: live}
		}
		done := h.converge(s)
		done.trouble(unchecked)
		if len(faults) > 0 && done.allErrors() == nil {
			h.Logs.About(a, r.Log()).Info("repaired", "drift", words.Summary(faults))
		}
		return done.allErrors()
	})
}

// migrate gives a container that an earlier release started this release's rules for the
// policy that it has. After a kill between the rules and the record, it is migrated again.
func (n *Node) migrate(a names.Attachment) error {
	if r, _ := n.host.Records.Load(a.Key()); r == nil || r.IsCurrent() {
		return nil
	}
	return n.changing("CHECK "+a.ContainerID, func(h *hold) error {
		old, _ := h.Records.Load(a.Key()) // CHECK tells of a record that it cannot read
		if old != nil && h.FirstName(old) != nil {
			old = h.FirstName(old)
		}
		if old == nil || old.IsCurrent() || !h.Liveness.IsLive(old) {
			return nil
		}
		m := h.Members(old)[0]
		if m.Lost != nil {
			return m.Lost
		}
		r := *old
		r.Layout, r.Relay = plan.CurrentLayout, h.Stack.Relay()
		if err := h.checkFeatures(&r, m.Revision, &m.Policy); err != nil {
			return err
		}
		if err := h.spareFlows(r.Addrs()); err != nil {
			return err
		}
		return h.converge(scope{migrating: &r}).ownError(h.Logs.About(a, r.Log()))
	})
}
