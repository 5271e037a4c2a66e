// Package ruleset chooses a back end, compares our rules with the desired ones and
// changes them, whichever back end holds them.
package ruleset

import (
	"slices"

	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
)

// Rules is our rules, for one hold of the node lock. It returns each new stamp for the caller to keep.
type Rules struct {
	Kernel backend.Kernel
	Node   *inventory.Inventory

	sets plan.Sets
}

// Desired returns what some records need, with the paths that the node has now.
func (rs *Rules) Desired(some ...*records.Record) desired.State {
	return desired.State{Members: rs.Node.Members(some...), Paths: rs.Node.State.Paths, Sets: &rs.sets, Learnt: rs.Node.Revisions.Learnt}
}

// InUse lists the rule sets that live records need, or that hold something by their stamp.
func (rs *Rules) InUse(live []*records.Record) []backend.RuleSet {
	needed := rs.Desired(live...).RuleSets()
	return slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool {
		return rs.Node.State.Stamp(set).Epoch == "" && !slices.Contains(needed, set)
	})
}

// Differ reports whether two versions of a record have different rules.
func (rs *Rules) Differ(a, b *records.Record) bool {
	both := rs.Desired(a, b)
	return both.Differ(both.Members[0], both.Members[1])
}

// Sightings is what LookFlushed remembers between its calls.
type Sightings map[backend.RuleSet]backend.Sighting

// LookFlushed reports whether a rule set has lost our rules. It is cheap enough to poll.
func (rs *Rules) LookFlushed(sightings Sightings) bool {
	return slices.ContainsFunc(rs.Node.State.Stamps, func(s backend.Stamp) bool {
		seen := sightings[s.RuleSet]
		flushed := rs.Kernel.Table(s.RuleSet).LooksFlushed(s, &seen)
		sightings[s.RuleSet] = seen
		return flushed
	})
}
