package node

import (
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/rules/backend"
)

func (c *convergence) hasKillSwitches() bool {
	return !c.readOnly && c.State.Paths != nil && len(c.State.Paths.KillSwitches) > 0
}

// untagVeths keeps a kill switch that stays for others from cutting off a container that runs on with no rules.
func (c *convergence) untagVeths() error {
	if !c.hasKillSwitches() {
		return nil
	}
	s := c.scope
	if s.leaving == nil && len(s.remove) > 0 || slices.ContainsFunc(c.swept.Findings, func(f sweep.Finding) bool { return f.Removed && f.Plugin == backend.Ours }) {
		// Their veths may be unknown, and a change of the paths looks at all.
		return c.changePaths()
	}
	if s.leaving == nil || slices.ContainsFunc(s.put, s.leaving.IsAliasOf) {
		return nil
	}
	return c.Paths.Untag(s.leaving)
}

// tagVeths comes after the rules. A node whose kernel or rights allow no tags still
// serves its containers, so its error is only a warning.
func (c *convergence) tagVeths() error {
	if !c.hasKillSwitches() {
		return nil
	}
	s := c.scope
	goal, _ := s.goal()
	switch {
	case s.all != nil || c.lost || c.mended:
		// The change of the paths has untagged the others.
		live, _ := c.Live()
		return c.Paths.Tag(slices.DeleteFunc(c.Members(live...), func(m inventory.Member) bool { return !paths.Uses(&m.Policy) })...)
	case s.isNew && paths.Uses(&s.adding.Policy):
		return c.Paths.Tag(*s.adding)
	case s.isNew:
		return nil
	}
	return c.Paths.Tag(c.Members(goal.Records...)...)
}
