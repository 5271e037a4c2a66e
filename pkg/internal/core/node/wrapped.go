package node

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/store/records"
)

// DelBridgeRules removes what bridge's ipMasq made for a container that is
// older than the wrapper, unless another of its interfaces is still live.
func (n *Node) DelBridgeRules(a names.Attachment) error {
	t, err := n.begin("DEL " + a.ContainerID)
	if err != nil {
		return err
	}
	defer t.end()
	s, err := t.gather(true)
	if err != nil {
		return err
	}
	sameContainer := func(r *records.Record) bool { return r.Network == a.Network && r.ContainerID == a.ContainerID }
	if slices.ContainsFunc(liveAmong(s.records, t.bootID), sameContainer) {
		return nil
	}
	claimed := foreign.Network{Name: a.Network, IDs: []string{a.ContainerID}}.Claim(s.others)
	return errors.Join(s.unread, t.removeOthers(slices.DeleteFunc(claimed, func(r foreign.Rules) bool {
		return r.Plugin != foreign.Bridge || r.ContainerID != a.ContainerID
	})))
}

// NoteChain records whose a chain is, or with the zero Attachment that it is gone.
func (n *Node) NoteChain(chain string, owner names.Attachment) error {
	t, err := n.begin("mapping " + chain)
	if err != nil {
		return err
	}
	defer t.end()
	return t.editMapping(func(m records.Mapping) {
		if m[chain] = owner; owner == (names.Attachment{}) {
			delete(m, chain)
		}
	})
}

// Repair makes the kernel follow an attachment's live record again.
func (n *Node) Repair(a names.Attachment) error {
	t, err := n.begin("CHECK " + a.ContainerID)
	if err != nil {
		return err
	}
	defer t.end()
	r, err := n.store.Load(a.Key())
	if err != nil || r == nil || r.Death(t.bootID) != "" {
		return err
	}
	faults, err := t.drift(r)
	if err != nil || len(faults) == 0 {
		return err
	}
	for _, place := range r.RuleSets() {
		change, err := t.withEveryLive(place, backend.Change{Thorough: true})
		if err == nil && len(change.Put) > 0 {
			err = t.change(place, change)
		}
		if err != nil {
			return err
		}
	}
	t.logFor(a, r).Info("repaired", "drift", Summary(faults))
	return nil
}
