package node

import (
	"slices"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/paths"
)

// tagVeths comes after the rules. A node whose kernel or rights allow no tags still
// serves its containers, so its error is only a warning.
func (c *convergence) tagVeths() error {
	if c.readOnly || c.State.Paths == nil || len(c.State.Paths.KillSwitches) == 0 {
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
