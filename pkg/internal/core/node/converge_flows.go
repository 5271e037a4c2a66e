package node

import (
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/records"
)

// vacate comes first, since it works in the background and takes as long as all the rest of a DEL.
func (c *convergence) vacate() {
	// A few addresses the kernel can pick by itself. For more, one listing is quicker.
	const few = 4
	s := c.scope
	if len(s.vacated) == 0 {
		return
	}
	if len(s.open) == 0 && len(s.vacated) <= few {
		c.Kernel.ForgetAddresses(s.vacated)
		return
	}
	open := map[conntrack.Tuple]bool{}
	for _, connection := range s.open {
		open[conntrack.Tuple{Source: connection.Local, Destination: connection.Remote}] = true
	}
	c.Kernel.ForgetFlows(func(f conntrack.Flow) bool {
		return slices.ContainsFunc(s.vacated, f.Involves) && !open[f.Original] && !open[f.Reply]
	})
}

// dropQueuedPackets keeps from an address's new owner what its earlier flows have
// left waiting for a neighbour to answer.
func (c *convergence) dropQueuedPackets() {
	if c.scope.adding == nil {
		return
	}
	for _, addr := range c.scope.vacated {
		c.Kernel.AwaitFlows()
		c.Stack.ForgetNeighbour(addr)
	}
}

// endUntranslatedFlows is for a running container that was connected again. Its
// connections from before go on, if they have the source that they would get now.
func (c *convergence) endUntranslatedFlows() {
	if !c.scope.reconnects {
		return
	}
	r := c.scope.adding.Record
	owners := flows.Between(c.Revisions, []*records.Record{r}, []*records.Record{r})
	c.Kernel.ForgetFlows(func(f conntrack.Flow) bool {
		return owners.Has(f) || !f.Answered && slices.Contains(r.Addrs(), f.Original.Source.Addr())
	})
	c.Kernel.AwaitFlows()
}

// endWrongFlows ends those that began while rules were gone, and finds out anew which addresses have older ones.
func (c *convergence) endWrongFlows() {
	hadGap, all := c.mended || c.scope.tookOver || len(c.unstamped) > 0, c.scope.all
	isSync := all != nil && all.asked
	if c.readOnly || !hadGap && (!isSync || len(c.State.OlderFlows) == 0) {
		return
	}
	if !isSync {
		live, _ := c.Live()
		all = &review{before: live, after: live, older: c.State.OlderFlows}
	}
	// A state that was lost took its list of older flows with it.
	gap := flows.NewGap(c.Revisions, all.before, all.after, slices.Concat(all.older, c.unstamped))
	older := map[netip.Addr]bool{}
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
