package node

import (
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/linux/conntrack"
)

// vacate comes after the rules, or a stream of packets would bind again as it was. It works in the background.
func (c *convergence) vacate() {
	if len(c.scope.vacated) > 0 {
		c.Kernel.ForgetAddresses(c.scope.vacated)
	}
}

// endWrongFlows ends those that began while rules were gone, and finds out anew which addresses have older ones.
func (c *convergence) endWrongFlows() {
	hadGap, all := c.mended || c.scope.tookOver, c.scope.all
	isSync := all != nil && all.asked
	if c.readOnly || !hadGap && (!isSync || len(c.State.OlderFlows) == 0) {
		return
	}
	if !isSync {
		live, _ := c.Live()
		all = &review{before: live, after: live, older: c.State.OlderFlows}
	}
	gap, older := outdated.NewGap(c.Revisions, all.before, all.after, all.older), map[netip.Addr]bool{}
	c.Kernel.ForgetFlows(func(f conntrack.Flow) bool {
		isOutdated, fromGap := gap.Judge(f)
		ends := hadGap && fromGap
		if isOutdated && !ends {
			older[f.Original.Source.Addr()] = true
		}
		return ends
	})
	c.Kernel.AwaitFlows()
	// Rules that could not be moved go on making older flows.
	if len(c.troubles) == 0 {
		c.State.OlderFlows = nil
	}
	c.State.NoteOlderFlows(slices.SortedFunc(maps.Keys(older), netip.Addr.Compare))
}
