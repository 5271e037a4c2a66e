// Package leases releases host-local's leases of addresses that nobody has.
package leases

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/rules/backend"
)

// grace is longer than any ADD, which may take its lease before it makes a veth.
const grace = 10 * time.Minute

// Report is what became of the leases that are not plainly in use.
type Report struct {
	Findings []sweep.Finding
	// Old and Young count those of vacant addresses. Young ones stay.
	Old, Young int
}

// Release follows a sweep in the same hold of the lock. A dry run only says what would go.
func Release(node *inventory.Inventory, swept sweep.Report, dryRun bool) (report Report, err error) {
	claims, read := gather(node, swept.Networks)
	if len(claims) == 0 {
		return report, nil
	}
	failed := map[hostlocal.Store]error{}
	for i, c := range swept.Decide(claims) {
		store := hostlocal.Store(c.Object)
		switch {
		case c.Reason == "":
			continue
		case c.Dead && time.Since(read[i].Written) < grace:
			c.Verdict = sweep.Verdict{Reason: c.Reason + ", but the lease is not ten minutes old"}
			report.Young++
		case c.Dead && !dryRun:
			c.Dead = false
			if failed[store] == nil {
				c.Dead, failed[store] = store.ReleaseUnchanged(c.Addr, read[i])
			}
			if !c.Dead {
				c.Reason += ", but the lease has changed or could not be released"
			}
		}
		if c.Dead {
			report.Old++
		}
		report.Findings = append(report.Findings, sweep.Finding{
			Removed: c.Dead, Plugin: c.Plugin, Network: c.Owner.Network, ContainerID: c.Owner.ContainerID,
			Object: c.Object + "/" + c.Addr.String(), Addresses: []netip.Addr{c.Addr}, Reason: c.Reason,
		})
	}
	return report, errors.Join(slices.Collect(maps.Values(failed))...)
}

// gather makes a claim of each lease in a certain store.
func gather(node *inventory.Inventory, networks []sweep.Network) (claims []backend.Claim, read []hostlocal.Lease) {
	isHere := func(addr netip.Addr) bool { return node.Stack.Direct(addr) != 0 }
	for _, n := range networks {
		for store, leases := range n.Stores {
			addrs := slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare)
			// From another namespace, every address would look vacant.
			if node.State.NetNS != node.Stack.Namespace() && !slices.ContainsFunc(addrs, isHere) {
				continue
			}
			for _, addr := range addrs {
				owner := names.Attachment{Network: n.Name, ContainerID: leases[addr].ContainerID}
				claims = append(claims, backend.Claim{Plugin: backend.HostLocal, Object: string(store), Owner: owner, Addr: addr})
				read = append(read, leases[addr])
			}
		}
	}
	return claims, read
}
