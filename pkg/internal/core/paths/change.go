package paths

import (
	"slices"

	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
)

// Change takes the node from one layout to the next.
type Change struct {
	// Next is nil if the node needs none.
	Next *egress.Layout
	// Trouble says what Next has to leave out.
	Trouble error
	// Remarks is set if containers' rules may have other marks than before.
	Remarks bool
	// Ends, unless nil, picks the flows whose path goes. A keepalive would hold on to it for ever.
	Ends func(conntrack.Flow) bool

	goal backend.PathGoal
}

// Plan returns the change that gives the node the paths that it needs now, and takes
// away the others. It is nil if there is nothing to do, or nothing can be done.
func (k *Keeper) Plan() (*Change, error) {
	old := k.Node.State.Paths
	next, trouble := k.Wanted()
	if next == nil && trouble != nil {
		return nil, trouble
	}
	if next == nil && old == nil {
		if present, err := k.Kernel.Paths().Present(); !present {
			return nil, err
		}
	}
	if err := k.checkOwner(); err != nil {
		if len(next.Slots()) == 0 {
			return nil, nil
		}
		return nil, err
	}
	goal, err := k.goal(next)
	if err != nil {
		return nil, err
	}
	change := &Change{Next: next, Trouble: trouble, goal: goal}
	change.Remarks = len(next.Slots()) > 0 && (len(old.Slots()) == 0 || old.Mask != next.Mask)
	if ended := old.Ended(next); len(ended) > 0 {
		change.Ends = func(f conntrack.Flow) bool { return slices.Contains(ended, f.Mark&uint32(old.Mask)) }
	}
	return change, nil
}

// Apply makes a change in the kernel. It ends no flow.
func (k *Keeper) Apply(c *Change) error {
	k.faults = nil
	return k.Kernel.Paths().Apply(c.goal)
}
