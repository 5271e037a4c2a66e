package paths

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"time"

	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
)

// tagging returns what a member's veth should have, which is the zero tag if it needs none.
func (k *Keeper) tagging(m inventory.Member) backend.Tagging {
	t := backend.Tagging{Link: m.Record.HostLink}
	if steering := desired.SteeringOf(m, &k.sets); steering != nil {
		t.Tag = k.Node.State.Paths.TagOf(steering)
	}
	families := desired.Families(m.Record, &m.Policy)
	for _, addr := range m.Record.Owned() {
		if slices.Contains(families, plan.FamilyOf(addr)) {
			t.Sources = append(t.Sources, addr)
		}
	}
	return t
}

func hasOwnVeth(m inventory.Member) bool {
	return m.Record.HostLink != links.Link{} && !m.Record.Follows
}

// Tag gives some members' veths the filters of their kill switches. It comes after
// their rules, without which their packets would keep the tag.
func (k *Keeper) Tag(members ...inventory.Member) error {
	var errs []error
	for _, m := range members {
		if !hasOwnVeth(m) || m.Lost != nil {
			continue
		}
		err := k.Kernel.Paths().Tag(k.tagging(m), func() bool { return k.isPastItsPlugins(m) })
		if err != nil && !k.Node.Stack.Gone(m.Record.HostLink) {
			errs = append(errs, fmt.Errorf("%s has no kill switch, since its packets cannot be tagged: %w", m.Record.Attachment, err))
		}
	}
	return errors.Join(errs...)
}

// Untag is for a container that has lost its rules, and may run on. Nothing would take the tag off its packets.
func (k *Keeper) Untag(r *records.Record) error {
	if !hasOwnVeth(inventory.Member{Record: r}) || k.Node.Stack.Gone(r.HostLink) {
		return nil
	}
	if err := k.Kernel.Paths().Tag(backend.Tagging{Link: r.HostLink}, nil); err != nil && !k.Node.Stack.Gone(r.HostLink) {
		return fmt.Errorf("removing the kill switch of %s: %w", r.Attachment, err)
	}
	return nil
}

// isPastItsPlugins reports whether no plugin is yet to come that would fail to make its own qdisc beside ours.
func (k *Keeper) isPastItsPlugins(m inventory.Member) bool {
	const longestStart = time.Minute
	r := m.Record
	if r.Wrapped || time.Since(r.Added) > longestStart || bytes.Equal(m.Revision.Entry, config.EngineEntry()) {
		return true
	}
	found := false
	for _, n := range k.Node.Conflists() {
		if n.Name != r.Network {
			continue
		}
		if !n.EndsWithEntry {
			return false
		}
		found = true
	}
	return found
}
